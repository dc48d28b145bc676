"""When a cron expression comes due."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

MAX_EXPRESSION = 1000

_HOUR = timedelta(hours=1)
_FULL_NAMES = re.compile(
    r"\b(MONDAY|TUESDAY|WEDNESDAY|THURSDAY|FRIDAY|SATURDAY|SUNDAY|JANUARY|FEBRUARY|MARCH|APRIL|JUNE|JULY"
    r"|AUGUST|SEPTEMBER|OCTOBER|NOVEMBER|DECEMBER)\b"
)
# cronsim reads Sunday as 0, and would take SAT-SUN for a range that runs backwards.
_UP_TO_SUNDAY = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|[1-6])-SUN\b")


class Timetable:
    """An expression in a zone. Raises `ValueError`, with the cause and the remedy, if it cannot be used."""

    def __init__(self, cron: str, time_zone: str) -> None:
        from cronsim import CronSimError

        self.zone = _zone(time_zone)
        if len(cron) > MAX_EXPRESSION:
            raise ValueError(f"its cron expression is over {MAX_EXPRESSION} characters. Shorten it.")
        if (count := len(cron.split())) != 5:
            raise ValueError(
                f"{cron!r} has {count} field{'s' * (count != 1)}."
                " Give five: minute, hour, day of month, month and day of week."
            )
        abbreviated = _FULL_NAMES.sub(lambda name: name[0][:3], cron.upper())
        self._expression = _UP_TO_SUNDAY.sub(r"\1-7", abbreviated)
        self._is_interval = any(field.startswith("*") for field in cron.split()[:2])
        try:
            comes = self.upcoming(datetime.now(UTC), 1)
        except CronSimError as error:
            if not self._has_only_impossible_days():
                field = str(error).lower().removeprefix("bad ").replace("-", " ")
                raise ValueError(f"the {field} in {cron!r} is not valid. Correct that field.") from None
            comes = []
        if not comes:
            raise ValueError(f"{cron!r} names a date that never comes. Check the day and the month.")

    def _has_only_impossible_days(self) -> bool:
        """cronsim reports 30 February as it does a misspelt day, but takes that day in January."""
        from cronsim import CronSim, CronSimError

        minute, hour, day, month, weekday = self._expression.split()
        try:
            for expression in (f"{minute} {hour} {day} 1 {weekday}", f"* * * {month} *"):
                CronSim(expression, datetime.now(UTC))
        except CronSimError:
            return False
        return True

    def upcoming(self, moment: datetime, count: int) -> list[datetime]:
        """The next times after a moment, in the zone."""
        return [each.astimezone(self.zone) for each in islice(self._after(moment), count)]

    def next(self, moment: datetime) -> datetime:
        """The first time after a moment, in UTC."""
        return next(self._after(moment), datetime.max.replace(tzinfo=UTC))

    def latest(self, moment: datetime) -> datetime | None:
        """The last time that is not after a moment, in UTC."""
        earlier = next((each for each in self._walk(moment, self.zone, reverse=True) if each <= moment), None)
        if earlier is None:
            return None
        # Walking back from inside a repeated hour misses the times of its first pass.
        return max(takewhile(lambda each: each <= moment, self._after(earlier)), default=earlier)

    def _after(self, moment: datetime) -> Iterator[datetime]:
        # From inside a repeated hour, cronsim also gives the times of its first pass.
        while found := next((each for each in self._walk(moment, self.zone) if each > moment), None):
            offset = self._offset(found)
            shifts = (offset - self._offset(each) for each in (moment, moment - _HOUR))
            if self._is_interval and any(shift % _HOUR for shift in shifts):
                # cronsim steps by whole hours, so it passes times over where the clocks move by a half.
                steady = self._walk(moment, timezone(offset))
                found = next(each for each in steady if self._offset(each) == offset)
            yield (moment := found)

    def _offset(self, moment: datetime) -> timedelta:
        return moment.astimezone(self.zone).utcoffset() or timedelta()

    def _walk(self, moment: datetime, zone: tzinfo, *, reverse: bool = False) -> Iterator[datetime]:
        from cronsim import CronSim

        # In UTC, because Python compares two times of one zone by their wall clocks.
        return (each.astimezone(UTC) for each in CronSim(self._expression, moment.astimezone(zone), reverse))


def _zone(name: str) -> tzinfo:
    if name.upper() in ("", "UTC"):
        return UTC
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError, ImportError, TypeError):
        raise ValueError(
            f"the time zone {name!r} is unknown. Give an IANA name, such as Europe/London."
        ) from None
