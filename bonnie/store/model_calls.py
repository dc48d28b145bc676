"""What each model call used and cost.

A row names no run and holds no text. It outlives its run, so that deleting a conversation changes neither
a bill nor a budget.
"""

from datetime import UTC, datetime
from typing import NamedTuple

from bonnie.store.transaction import ReadTransaction, Transaction, searchable
from bonnie.values import COST_DIGITS, Usage

GROUPS = ("principal", "model", "day", "channel")
ERASED = "erased"  # stands for each principal who has been erased

_SUMS = (
    "count(*), count(*) - count(cost), sum(input_tokens), sum(output_tokens),"
    " sum(cache_read_tokens), sum(cache_write_tokens), sum(cost)"
)


class Spending(NamedTuple):
    calls: int = 0
    unpriced_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    known_cost: float = 0  # of the calls that had a price

    @property
    def cost(self) -> float | None:
        return None if self.unpriced_calls else self.known_cost


def add(tx: Transaction, principal: str, channel: str, call: Usage) -> None:
    day = datetime.fromtimestamp(tx.now, UTC).date().isoformat()
    tx.execute(
        "INSERT INTO model_calls (time, day, principal, channel, model, input_tokens, output_tokens,"
        " cache_read_tokens, cache_write_tokens, cost) VALUES (?,?,?,?,?,?,?,?,?,?)",
        (tx.now, day, searchable(principal), channel, searchable(call.model), *call.counts(), call.cost),
    )


def total(db: ReadTransaction, *, since: float = 0, principal: str | None = None) -> Spending:
    query = f"SELECT {_SUMS} FROM model_calls WHERE time >= ?"
    if principal is None:
        return _spending(*db.one(query, (since,)))
    return _spending(*db.one(f"{query} AND principal = ?", (since, searchable(principal))))


def grouped(db: ReadTransaction, by: str, *, since: float = 0) -> dict[str, Spending]:
    """`by` is one of `GROUPS`."""
    column = GROUPS[GROUPS.index(by)]
    rows = db.all(f"SELECT {column}, {_SUMS} FROM model_calls WHERE time >= ? GROUP BY {column}", (since,))
    return {key: _spending(*sums) for key, *sums in rows}


def anonymise(tx: Transaction, principal: str) -> None:
    tx.execute("UPDATE model_calls SET principal = ? WHERE principal = ?", (ERASED, searchable(principal)))


def _spending(*sums: float | None) -> Spending:
    calls, unpriced, fed, output, read, written = (int(each or 0) for each in sums[:-1])
    return Spending(calls, unpriced, fed, output, read, written, round(float(sums[-1] or 0), COST_DIGITS))
