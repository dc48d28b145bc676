"""The runs and their addresses."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from operator import add, attrgetter
from typing import Any, cast

from bonnie.errors import InvalidRunId, NotFound
from bonnie.runner.state.questions import as_suspend
from bonnie.store import nats_tasks, totals
from bonnie.store.transaction import ReadTransaction, Record, Transaction, contains, dumps, loads, searchable
from bonnie.values import Json, Run, Usage

STATES = ("pending", "running", "waiting", "interrupted", "completed", "failed", "cancelled", "retired")
READY_JOBS = ("turn", "compact")
WORK_TOPIC = "work"  # rung with the ID of a run that has become ready


@dataclass(slots=True)
class RunRow:
    """A run's row. In a transaction there is one object for it, and its changes are saved at the end.

    Give a JSON field a new value; a change in place is not noticed.
    """

    id: str
    channel: str
    address: str = ""
    title: str = ""
    kind: str = ""
    owner: str = ""
    created_at: float = 0
    updated_at: float = 0
    state: str = ""
    seq: int = 0
    turn_id: str = ""
    job: str | None = None
    ready_at: float | None = None
    cancelling: bool = False
    attempts: int = 0
    from_broker: bool = False
    expires_at: float | None = None
    parent_id: str | None = None
    child_key: str = ""
    background: bool = False
    awaited: bool = False
    has_children: bool = False
    subagent: str = ""
    barred: bool = False
    error: str = ""
    response: str = ""
    output: Any = None
    question: Json | None = None
    reply_to: list[Json] | None = None
    usage: list[int] | None = None
    total_usage: list[int] | None = None
    number: int = 0
    last_ending: Json | None = None  # the outcome of a turn that was closed through this object
    saved: tuple[Any, ...] | None = field(default=None, repr=False)

    @property
    def in_turn(self) -> bool:
        return self.state in ("running", "interrupted")

    def record(self, tx: Transaction, record_type: str, data: Json) -> int:
        self.seq += 1
        self.updated_at = tx.now
        record = Record(self.seq, record_type, self.turn_id, tx.now, data)
        tx.append(self.id, record)
        totals.count(tx, self.channel, self.id, record)
        if record_type == "state":
            nats_tasks.note_state(tx, self.id, self.seq)
        return self.seq

    def set_state(self, tx: Transaction, state: str, **data: Any) -> None:
        self.state = state
        self.record(tx, "state", {"state": state, **data})

    def make_ready(self, tx: Transaction, job: str = "turn") -> None:
        self.job, self.ready_at = job, tx.now
        tx.notify(WORK_TOPIC, self.id)

    def add_usage(self, usage: Usage) -> None:
        counts = usage.counts()
        self.usage = list(map(add, self.usage, counts)) if self.usage else counts
        self.total_usage = list(map(add, self.total_usage, counts)) if self.total_usage else counts

    def save(self, tx: Transaction) -> None:
        values = _values(self)
        if values == self.saved:
            return
        changed = [at for at, value in enumerate(values) if not self.saved or value != self.saved[at]]
        stored = [
            dumps(values[at]) if at >= _FIRST_JSON and values[at] is not None else values[at]
            for at in changed
        ]
        if self.saved is None:
            self.number = tx.one(_INSERT, stored)[0]
        else:
            assignments = ", ".join(f"{_COLUMNS[at]} = ?" for at in changed)
            tx.execute(f"UPDATE runs SET {assignments} WHERE number = ?", (*stored, self.number))
        self.saved = values
        tx.notify(self.id, str(self.seq))

    def view(self) -> Run:
        return Run(
            self.id,
            # A saved cancel is certain, so it shows before the turn has stopped.
            "cancelled" if self.cancelling else self.state,
            turn_id=self.turn_id,
            response=self.response,
            output=self.output,
            suspend=as_suspend(self.question) if self.question else None,
            error=self.error,
            usage=Usage(*self.usage or ()),
            total_usage=Usage(*self.total_usage or ()),
            channel=self.channel,
            address=self.address,
            title=self.title,
            kind=self.kind,
            owner=self.owner,
            parent_id=self.parent_id or "",
            created_at=datetime.fromtimestamp(self.created_at, UTC),
            updated_at=datetime.fromtimestamp(self.updated_at, UTC),
        )


_COLUMNS = [each.name for each in fields(RunRow)][:-3]
_FIRST_JSON = _COLUMNS.index("output")
_values = attrgetter(*_COLUMNS)
_INSERT = (
    f"INSERT INTO runs ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))}) RETURNING number"
)
_SELECT = f"SELECT {', '.join(_COLUMNS)}, number FROM runs WHERE "


def select(db: ReadTransaction, where: str, parameters: Sequence[Any] = ()) -> list[RunRow]:
    if isinstance(db, Transaction):
        db.flush()
    return [_load(db, row) for row in db.all(_SELECT + where, parameters)]


def _load(db: ReadTransaction, row: Sequence[Any]) -> RunRow:
    values = (*row[:_FIRST_JSON], *[text and loads(text) for text in row[_FIRST_JSON:-1]])
    run = RunRow(*values, number=row[-1], saved=values)  # type: ignore[misc]
    return cast(RunRow, db.rows.setdefault(run.id, run)) if isinstance(db, Transaction) else run


def find(db: ReadTransaction, run_id: str) -> RunRow | None:
    if isinstance(db, Transaction) and run_id in db.rows:
        return cast(RunRow, db.rows[run_id])
    row = db.one(_SELECT + "id = ?", (run_id,))
    return _load(db, row) if row else None


def get(db: ReadTransaction, run_id: str) -> RunRow:
    if not re.fullmatch(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,199}", run_id):
        raise InvalidRunId("A run ID is 1 to 200 of A-Z, a-z, 0-9, '-', '_' and '.', with no leading dot.")
    if (run := find(db, run_id)) is None:
        raise NotFound(f"There is no run {run_id}.")
    return run


def at(db: ReadTransaction, address: str) -> RunRow | None:
    """The run that serves the address now."""
    row = db.one(_SELECT + "id = (SELECT run_id FROM addresses WHERE address = ?)", (address,))
    return _load(db, row) if row else None


def create(tx: Transaction, run_id: str = "", **columns: Any) -> RunRow:
    run = RunRow(id=run_id or f"run-{os.urandom(8).hex()}", created_at=tx.now, **columns)
    tx.rows[run.id] = run
    run.set_state(tx, "pending")
    if run.address:
        tx.execute("INSERT INTO addresses VALUES (?, ?)", (run.address, run.id))
    return run


def unbind(tx: Transaction, run_id: str) -> None:
    tx.execute("DELETE FROM addresses WHERE run_id = ?", (run_id,))


def rebind(tx: Transaction, old_address: str, new_address: str) -> None:
    """Move a conversation to another address, unless a run has begun there already."""
    if (run := at(tx, old_address)) and not at(tx, new_address):
        tx.execute("UPDATE addresses SET address = ? WHERE address = ?", (new_address, old_address))
        run.address = new_address


def children(db: ReadTransaction, parent: RunRow) -> list[RunRow]:
    return select(db, "parent_id = ? ORDER BY number", (parent.id,)) if parent.has_children else []


def ready(db: ReadTransaction) -> list[tuple[str, str, bool]]:
    """ID, turn ID and `cancelling` of each run that has work to do, oldest first."""
    return db.all(
        "SELECT id, turn_id, cancelling FROM runs"
        " WHERE job IS NOT NULL AND job IN ('turn', 'compact') ORDER BY ready_at"
    )


def expired(db: ReadTransaction, now: float) -> list[RunRow]:
    return select(db, "expires_at <= ? ORDER BY expires_at LIMIT 100", (now,))


def every(db: ReadTransaction) -> list[RunRow]:
    return select(db, "number > 0 ORDER BY number")


def waiting(db: ReadTransaction) -> list[RunRow]:
    return select(db, "state = 'waiting' ORDER BY number")


def idle_roots(db: ReadTransaction, since: float, after: int, limit: int) -> list[RunRow]:
    """Runs with no parent and no change since a time, from the one after a number on."""
    where = "number > ? AND parent_id IS NULL AND updated_at < ? ORDER BY number LIMIT ?"
    return select(db, where, (after, since, limit))


def newest(
    db: ReadTransaction, *, limit: int, before: int = 0, visible_to: str = "", search: str = "", **equal: str
) -> list[RunRow]:
    """A page of runs. `visible_to` narrows to those that a principal owns or may be asked about.

    A negative `limit` is none.
    """
    limit = limit if limit >= 0 else 2**62
    before = before or 2**62
    conditions = [f"{column} = ?" for column, value in equal.items() if value]
    parameters: list[Any] = [value for value in equal.values() if value]
    if visible_to:
        conditions.append(f"(owner = ? OR {contains('question')})")
        parameters += [visible_to, dumps(visible_to)]
    if search:
        in_run = contains("lower(id || ' ' || address || ' ' || title || ' ' || response)", "lower(?)")
        in_message = contains("lower(text)", "lower(?)")
        conditions.append(
            f"({in_run} OR EXISTS (SELECT 1 FROM inputs WHERE run_id = runs.id AND {in_message}))"
        )
        parameters += [searchable(search)] * 2
    where = " AND ".join([*conditions, "number < ?"])
    return select(db, f"{where} ORDER BY number DESC LIMIT ?", (*parameters, before, limit))


def count_by_state(db: ReadTransaction) -> dict[str, int]:
    return dict(db.all("SELECT state, count(*) FROM runs GROUP BY state"))


def erase(tx: Transaction, run: RunRow) -> None:
    tx.erase_records(run.id)
    unbind(tx, run.id)
    tx.execute("DELETE FROM runs WHERE number = ?", (run.number,))
    del tx.rows[run.id]
