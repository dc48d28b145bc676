"""Tests of an agent's behaviour: written cases, and replays of real conversations. Provisional."""

from bonnie.evals.cases import Case
from bonnie.evals.checks import Outcome, run
from bonnie.evals.files import load

__all__ = ["Case", "Outcome", "load", "run"]
