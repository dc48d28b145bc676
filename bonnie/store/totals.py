"""Totals of turns, tokens and tool calls since the journal began. Erasing a run leaves them alone."""

import math
from typing import NamedTuple

from bonnie.store.transaction import ReadTransaction, Record, Transaction, loads

ENDINGS = ("completed", "waiting", "failed", "cancelled")
BOUNDS = (0.1, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, math.inf)  # in seconds


class Totals(NamedTuple):
    channel: str
    state: str  # how the turns ended; empty for what was spent outside any turn
    bound: float  # the least of BOUNDS that their time is within
    turns: int = 0
    seconds: float = 0
    input_tokens: int = 0
    output_tokens: int = 0
    tool_calls: int = 0
    tool_errors: int = 0


_COLUMNS = ", ".join(Totals._fields)
_ADD = (
    f"INSERT INTO turn_totals ({_COLUMNS}) VALUES ({', '.join('?' * len(Totals._fields))})"
    " ON CONFLICT (channel, state, bound) DO UPDATE SET "
    + ", ".join(f"{name} = turn_totals.{name} + excluded.{name}" for name in Totals._fields[3:])
)


def read(db: ReadTransaction) -> list[Totals]:
    return [Totals(*row) for row in db.all(f"SELECT {_COLUMNS} FROM turn_totals")]


def count(tx: Transaction, channel: str, run_id: str, record: Record) -> None:
    """Add to the totals if this new record ends a turn or a compaction."""
    if record.type == "state" and record.data["state"] in ENDINGS:
        tx.execute(_ADD, _of_turn(tx, channel, run_id, record))
    elif record.type == "compaction":
        tx.execute(_ADD, Totals(channel, "", math.inf, 0, 0, *_tokens([record])))


def _of_turn(db: ReadTransaction, channel: str, run_id: str, ending: Record) -> Totals:
    """Cancelling a parked run ends no turn: it has no `turn` record, so only its calls count."""
    records = db.records(run_id, _previous_rest(db, run_id, ending.seq), ending.seq)
    starts = [record.time for record in records if record.type == "turn"]
    results = [record for record in records if record.type == "result"]
    seconds = max(0.0, ending.time - min(starts, default=ending.time))
    return Totals(
        channel,
        ending.data["state"],
        next(bound for bound in BOUNDS if seconds <= bound),
        1 if starts else 0,
        seconds,
        *_tokens([record for record in records if record.type == "reply"]),
        len(results),
        sum(bool(record.data.get("error")) for record in results),
    )


def _previous_rest(db: ReadTransaction, run_id: str, seq: int) -> int:
    """The position of the last state record before `seq` that left the run outside a turn."""
    while row := db.one(
        "SELECT seq, data FROM records WHERE run_id = ? AND seq < ? AND type = 'state'"
        " ORDER BY seq DESC LIMIT 1",
        (run_id, seq),
    ):
        seq = int(row[0])
        if loads(row[1])["state"] not in ("running", "interrupted"):
            return seq
    return 0


def _tokens(records: list[Record]) -> tuple[int, int]:
    usages = [usage for record in records if (usage := record.data.get("usage"))]
    return sum(usage[0] for usage in usages), sum(usage[1] for usage in usages)
