"""The inbox: every admitted input, from `queued` through `running` to `done`, `failed` or `aborted`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bonnie.errors import Overloaded
from bonnie.runner import attachments
from bonnie.runner.questions import as_suspend
from bonnie.runner.runs import RunRow
from bonnie.transactions import Reader, Transaction, dumps, loads
from bonnie.values import ANONYMOUS, Input, Json, Run, Submission, Usage, new_id, present


@dataclass(slots=True)
class InputRow:
    id: str
    run_id: str
    channel: str
    kind: str  # message, answer, clear or compact
    policy: str
    state: str
    created_at: float
    ended_at: float | None
    body: Json
    # The closing `state` and `turn_id`, and any `response`, `output`, `question`, `error` and `usage`.
    outcome: Json | None = None
    number: int = 0  # 0 until it is saved

    def result(self) -> Run:
        """The run as this input's turn left it."""
        return as_run(self.run_id, self.outcome or {})

    def submission(self) -> Submission:
        return Submission(
            self.id,
            self.run_id,
            self.state,
            self.body.get("text", ""),
            context=self.body.get("context", ()),
            request_id=self.body.get("request_id", ""),
            policy=self.body.get("submission_policy", ""),
            error=(self.outcome or {}).get("error", "") if self.state == "failed" else "",
            trace=self.body.get("trace"),
        )


def as_run(run_id: str, outcome: Json) -> Run:
    return Run(
        run_id,
        outcome.get("state", "running"),
        turn_id=outcome.get("turn_id", ""),
        response=outcome.get("response", ""),
        output=outcome.get("output"),
        suspend=as_suspend(outcome["question"]) if "question" in outcome else None,
        error=outcome.get("error", ""),
        usage=Usage(*outcome.get("usage", ())),
    )


def prepare(
    tx: Transaction, run: RunRow, given: Input, kind: str, policy: str, input_id: str = ""
) -> InputRow:
    """The row for an input, not yet saved: `set_state` saves it."""
    body = present(
        text=given.text,
        context=list(given.context),
        speaker=given.speaker,
        files=attachments.store(tx, run.id, given.files),
        fetch=given.fetch,
        principal=given.principal != ANONYMOUS and given.principal.to_json(),
        reply_to=given.reply_to and given.reply_to.to_json(),
        receipt=given.receipt,
        submission=given.submission,
        submission_policy=given.submission and given.policy,
        request_id=given.request_id,
        trace=given.trace,
        task_id=given.task_id,
        from_broker=given.redelivered_by_broker,
    )
    if given.output_schema is not None:
        body["output_schema"] = given.output_schema
    return InputRow(input_id or new_id(), run.id, given.channel, kind, policy, "queued", tx.now, None, body)


def set_state(tx: Transaction, row: InputRow, state: str, outcome: Json | None = None) -> None:
    row.state, row.outcome = state, outcome
    row.ended_at = None if state in ("queued", "running") else tx.now
    ending = (state, row.ended_at, outcome and dumps(outcome))
    if row.number:
        tx.execute(
            "UPDATE inputs SET state = ?, ended_at = ?, outcome = ? WHERE number = ?", (*ending, row.number)
        )
        tx.ring(row.run_id, "0")
        return
    cursor = tx.execute(
        "INSERT INTO inputs (id, run_id, channel, kind, policy, created_at, body, state, ended_at, outcome)"
        " VALUES (?,?,?,?,?,?,?,?,?,?)",
        (row.id, row.run_id, row.channel, row.kind, row.policy, row.created_at, dumps(row.body), *ending),
    )
    row.number = cursor.lastrowid or 0


def select(db: Reader, where: str, parameters: Sequence[Any] = (), index: str = "") -> list[InputRow]:
    rows = db.all(
        "SELECT id, run_id, channel, kind, policy, state, created_at, ended_at, body, outcome, number"
        f" FROM inputs {index and 'INDEXED BY ' + index} WHERE {where}",
        parameters,
    )
    return [InputRow(*row[:8], loads(row[8]), row[9] and loads(row[9]), row[10]) for row in rows]  # type: ignore[call-arg]


def find(db: Reader, run_id: str, input_id: str) -> InputRow | None:
    return next(iter(select(db, "run_id = ? AND id = ?", (run_id, input_id))), None)


def unfinished(db: Reader, run_id: str, condition: str = "1", limit: int = -1) -> list[InputRow]:
    """The run's queued and running inputs, oldest first."""
    where = f"run_id = ? AND ended_at IS NULL AND {condition} ORDER BY number LIMIT {limit}"
    return select(db, where, (run_id,), "inputs_open")


def running(db: Reader, run_id: str) -> list[InputRow]:
    return unfinished(db, run_id, "state = 'running'")


def next_queued(db: Reader, run_id: str) -> InputRow | None:
    return next(iter(unfinished(db, run_id, "state = 'queued'", 1)), None)


def steers(db: Reader, run: RunRow) -> list[InputRow]:
    return unfinished(db, run.id, "state = 'queued' AND policy = 'steer'")


def queued_clears(db: Reader, run_id: str) -> list[InputRow]:
    return unfinished(db, run_id, "state = 'queued' AND kind = 'clear'")


def submissions(db: Reader, run_id: str) -> list[InputRow]:
    return select(db, "run_id = ? AND json_extract(body, '$.submission') ORDER BY number", (run_id,))


def require_room(db: Reader, limit: int) -> None:
    """Input held behind a question is not counted: nobody's silence may shut the inbox."""
    backlog = "SELECT 1 FROM inputs INDEXED BY inputs_open WHERE ended_at IS NULL {} LIMIT 1 OFFSET ?"
    moving = "AND (SELECT state FROM runs WHERE id = run_id) IS NOT 'waiting'"
    if all(db.one(backlog.format(condition), (limit - 1,)) for condition in ("", moving)):
        raise Overloaded(f"The inbox is full: {limit} inputs are waiting. Try again soon.")


def backlog(db: Reader) -> dict[str, tuple[int, float]]:
    """How many inputs are `queued`, `running`, or `held` behind a question, and when the oldest came."""
    rows = db.all(
        "SELECT iif((SELECT state FROM runs WHERE id = run_id) = 'waiting', 'held', state), count(*),"
        " min(created_at) FROM inputs INDEXED BY inputs_open WHERE ended_at IS NULL GROUP BY 1"
    )
    return {state: (count, oldest) for state, count, oldest in rows}


def seen(db: Reader, key: str) -> tuple[str, str] | None:
    """The run and input IDs under which the key was admitted, if it was."""
    row: tuple[str, str] | None = db.one("SELECT run_id, input_id FROM input_keys WHERE key = ?", (key,))
    return row


def remember(tx: Transaction, key: str, run_id: str, input_id: str) -> None:
    tx.execute("INSERT INTO input_keys VALUES (?, ?, ?)", (key, run_id, input_id))


def erase(tx: Transaction, run_id: str) -> None:
    tx.execute("DELETE FROM inputs WHERE run_id = ?", (run_id,))
