"""Who approved or rejected what, and when, from the runs' records."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime

from bonnie import wire
from bonnie.journal import Journal
from bonnie.store import runs
from bonnie.store.records import Question, TurnBegan, Verdict, Vote, read_records, runs_with_verdicts
from bonnie.store.runs import RunRow
from bonnie.store.transaction import ReadTransaction
from bonnie.values import Json, Principal


@dataclass(frozen=True, kw_only=True)
class Ruling:
    """One person's say. `verdict` is `voted` where that did not settle the question."""

    time: datetime
    verdict: str
    by: str  # empty for an expiry
    tool: str  # empty if the model itself chose to ask
    arguments: Json | None  # those that were ruled on, after any edit
    action: str  # what the model asked for, if it is no call
    edited_from: Json | None = None
    note: str
    requester: str
    run_id: str
    address: str

    def to_json(self) -> Json:
        return asdict(self) | {"time": wire.timestamp(self.time)}


def rulings(journal: Journal, since: datetime) -> list[Ruling]:
    """Oldest first. Each run is read by itself, so that a server's log can be emptied meanwhile."""
    with journal.read() as db:
        run_ids = runs_with_verdicts(db, since.timestamp())
    found: list[Ruling] = []
    for run_id in run_ids:
        with journal.read() as db:
            if run := runs.find(db, run_id):
                found += (each for each in _of_run(db, run) if each.time >= since)
    return sorted(found, key=lambda each: each.time)


def _of_run(db: ReadTransaction, run: RunRow) -> Iterator[Ruling]:
    question, requester, root = None, "", run
    while root.parent_id and (parent := runs.find(db, root.parent_id)):
        root = parent
    for record in read_records(db, run.id):
        match body := record.body:
            case TurnBegan(cause="message"):
                requester = Principal.from_json(body.principal).name
            case Question():  # a subagent's is listed with the subagent's own run
                question = None if body.child or body.kind == "question" else body
            case Vote() | Verdict() if question:
                ruling = Ruling(
                    time=datetime.fromtimestamp(record.time, UTC),
                    verdict=body.verdict if isinstance(body, Verdict) else "voted",
                    by=body.principal.name if body.by is not None else "",
                    tool=question.tool,
                    arguments=question.arguments,
                    action="" if question.tool else question.prompt,
                    note=body.text.partition(": ")[2] if body.by is not None else "",
                    requester=requester,
                    run_id=run.id,
                    address=root.address,
                )
                if isinstance(body, Verdict) and body.changes:
                    ruling = replace(ruling, arguments=body.arguments, edited_from=question.arguments)
                if ruling.verdict != "unclear":
                    yield ruling
