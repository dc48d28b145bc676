"""`Stop`, under the import path that models and channels know it by."""

from bonnie.threads import Stop

__all__ = ["Stop"]
