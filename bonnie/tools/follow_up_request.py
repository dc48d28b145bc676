"""A follow-up as a tool asks for it, checked before anything is saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Protocol

from bonnie.errors import BadRequest
from bonnie.signals import check_key
from bonnie.values import FollowUp

MAX_TEXT_CHARACTERS = 16_000
MAX_YEARS = 100
_YEAR_SECONDS = 366 * 86400


@dataclass(frozen=True)
class FollowUpRequest:
    text: str
    after: float | timedelta | datetime | None = None
    on: str | None = None
    by_model: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip() or len(self.text) > MAX_TEXT_CHARACTERS:
            raise BadRequest(f"A follow-up needs text, of at most {MAX_TEXT_CHARACTERS:,} characters.")
        if self.after is None and self.on is None:
            raise BadRequest("A follow-up needs after=, on=, or both.")
        if self.on is not None:
            check_key(self.on)
        if isinstance(self.after, datetime):
            if self.after.utcoffset() is None:
                raise BadRequest("A follow-up's time needs a time zone or a UTC offset.")
        elif isinstance(self.after, bool) or not isinstance(self.after, int | float | timedelta | None):
            raise BadRequest(
                f"after= takes seconds, a timedelta or a datetime, not {type(self.after).__name__}."
            )
        elif self.after is not None and not 0 <= _seconds(self.after) <= MAX_YEARS * _YEAR_SECONDS:
            raise BadRequest(f"A follow-up's delay must be from 0 seconds to {MAX_YEARS} years.")

    def due_at(self, now: float) -> float | None:
        """A time that has passed is due now, except that a model has probably mistaken the date."""
        if not isinstance(self.after, datetime):
            return None if self.after is None else now + _seconds(self.after)
        if (moment := self.after.timestamp()) > now + MAX_YEARS * _YEAR_SECONDS:
            raise BadRequest(f"A follow-up's time must be within {MAX_YEARS} years.")
        if moment < now and self.by_model:
            raise BadRequest("That time has passed.")
        return max(moment, now)


class FollowUps(Protocol):
    """One tool call's access to the follow-ups of its conversation. The runner provides it."""

    def add(self, request: FollowUpRequest) -> str: ...
    def set_by_model(self) -> Sequence[FollowUp]: ...
    def cancel(self, follow_up_id: str) -> bool: ...


def _seconds(delay: float | timedelta) -> float:
    return delay.total_seconds() if isinstance(delay, timedelta) else delay
