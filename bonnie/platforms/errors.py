"""The ways in which a call to a platform fails. No message holds a credential."""

from bonnie.errors import BonnieError
from bonnie.redaction import scrub


class PlatformError(BonnieError):
    """`cause` is the platform's own error code, where it gave one."""

    code = "platform_failed"

    def __init__(self, message: str, *, http_status: int = 0, cause: str = "") -> None:
        super().__init__(scrub(message)[:500])
        self.http_status, self.cause = http_status, cause


class Refused(PlatformError):
    """The same call would be refused again."""


class TryLater(PlatformError):
    """A passing fault. `seconds` is the wait that the platform asked for."""

    def __init__(
        self, message: str, *, seconds: float = 0, may_have_landed: bool = False, http_status: int = 0
    ) -> None:
        super().__init__(message, http_status=http_status)
        self.seconds, self.may_have_landed = seconds, may_have_landed


class Moved(PlatformError):
    """The conversation has another target now."""

    def __init__(self, target: str) -> None:
        super().__init__(f"The conversation has moved to {target}.")
        self.target = target


class CannotTell(PlatformError):
    """There is no way to learn whether a post has landed."""
