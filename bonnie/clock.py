"""The time of day, as the journal and its timers see it. A test can inject a clock that runs ahead."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """Real time, plus whatever it has been advanced by."""

    def __init__(self) -> None:
        self.offset = 0.0

    def advance(self, seconds: float) -> None:
        self.offset += seconds


MAX_SKEW_SECONDS = 0.25

_clock = Clock()
_skew = 0.0  # how far a PostgreSQL journal's clock is ahead of this machine's


def now() -> float:
    """Seconds since the epoch."""
    return time.time() + _skew + _clock.offset


def follow(database_time: float, asked_at: float) -> None:
    """Go by the database's clock, so that all replicas agree. `asked_at` is from `time.monotonic()`."""
    global _skew
    delay = time.monotonic() - asked_at
    skew = database_time + delay / 2 - time.time()
    if abs(skew - _skew) > MAX_SKEW_SECONDS + delay:
        _skew = skew


def offset() -> float:
    """What to add to a time that was read elsewhere, such as the database's. Zero outside tests."""
    return _clock.offset


@contextmanager
def injected(clock: Clock) -> Iterator[Clock]:
    """Use this clock throughout the process, for the length of the block."""
    global _clock
    earlier, _clock = _clock, clock
    try:
        yield clock
    finally:
        _clock = earlier
