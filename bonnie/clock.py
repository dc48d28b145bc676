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


_clock = Clock()


def now() -> float:
    """Seconds since the epoch."""
    return time.time() + _clock.offset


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
