"""Totals of turns for each five minutes, so that a chart's cost does not grow with the number of runs.

Like `turn_totals`, they name no run and outlive erasure.
"""

from typing import NamedTuple

from bonnie.store.transaction import ReadTransaction, Transaction

SLOT_SECONDS = 300
KEEP_SECONDS = 32 * 86400


class Sums(NamedTuple):
    start: int
    state: str  # this and the rest are as in `Totals`
    bound: float
    turns: int
    seconds: float
    cost: float
    unpriced_calls: int


_ADD = (
    f"INSERT INTO turn_history ({', '.join(Sums._fields)}) VALUES (?,?,?,?,?,?,?)"
    " ON CONFLICT (start, state, bound) DO UPDATE SET "
    + ", ".join(f"{name} = turn_history.{name} + excluded.{name}" for name in Sums._fields[3:])
)


def add(tx: Transaction, sums: Sums) -> None:
    tx.execute_last(_ADD, sums._replace(start=sums.start - sums.start % SLOT_SECONDS))


def between(db: ReadTransaction, since: int, until: int) -> list[Sums]:
    """One row for each state and bound, over the slots that begin in the period."""
    rows = db.all(
        "SELECT state, bound, sum(turns), sum(seconds), sum(cost), sum(unpriced_calls) FROM turn_history"
        " WHERE start >= ? AND start < ? GROUP BY state, bound",
        (since, until),
    )
    return [
        Sums(since, state, bound, int(turns), seconds, cost, int(unpriced))
        for state, bound, turns, seconds, cost, unpriced in rows
    ]


def erase_old(tx: Transaction) -> None:
    tx.execute("DELETE FROM turn_history WHERE start < ?", (int(tx.now - KEEP_SECONDS),))
