"""The sets of runs that stand behind the overview's figures, as conditions on the table `runs`."""

from dataclasses import dataclass
from typing import Any

from bonnie.store.transaction import ReadTransaction

_UNCLAIMED = "job IN ('turn', 'compact') AND claimed_by IS NULL"
# Each repeats the condition of a partial index, so that idle runs cost nothing.
_NOW = {
    "working": f"job IS NOT NULL AND job != 'thread' AND delayed_since IS NULL AND NOT ({_UNCLAIMED})",
    "queued": f"job IS NOT NULL AND delayed_since IS NULL AND {_UNCLAIMED}",
    "outage": "job IS NOT NULL AND job != 'thread' AND delayed_since IS NOT NULL",
    "thread": "job IS NOT NULL AND job = 'thread'",
    "undelivered": (
        "id IN (SELECT run_id FROM posts WHERE state = 'failed'"
        " UNION SELECT run_id FROM posts WHERE state = 'pending' AND error != '')"
    ),
}
_ENDED = (
    "EXISTS (SELECT 1 FROM records WHERE run_id = runs.id AND type = 'state'"
    " AND time >= ? AND time < ? AND ({}))"
)
_STATES = {"ended": ("completed", "waiting", "failed", "cancelled"), "failed": ("failed",)}
CURRENT = tuple(_NOW)
NAMES = (*CURRENT, *_STATES, "slow", "executing")


@dataclass(frozen=True)
class Subset:
    """`ended`, `failed` and `slow` are the runs that had such a turn in the period."""

    name: str
    since: float = 0
    until: float = 1e18
    seconds: float = 0  # for `slow`
    member: str = ""  # for `executing`

    def condition(self) -> tuple[str, list[Any]]:
        if self.name in _NOW:
            return _NOW[self.name], []
        if self.name == "executing":
            return "claimed_by IS NOT NULL AND claimed_by = ?", [self.member]
        period = [self.since, self.until]
        was_alive = "updated_at >= ? AND created_at < ?"  # spares most runs the look at their records
        if self.name == "slow":
            slow = (
                "id IN (SELECT run_id FROM inputs WHERE ended_at >= ? AND ended_at < ?"
                " AND state = 'done' AND ended_at - created_at >= ?)"
            )
            return slow, [*period, self.seconds]
        states = _STATES[self.name]
        ended = _ENDED.format(" OR ".join(["data LIKE ?"] * len(states)))
        return f"{was_alive} AND {ended}", [*period, *period, *(f'{{"state":"{state}"%' for state in states)]


def count(db: ReadTransaction, subset: Subset) -> int:
    where, parameters = subset.condition()
    return int(db.one(f"SELECT count(*) FROM runs WHERE {where}", parameters)[0])
