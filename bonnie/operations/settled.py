"""What became of a question: its verdict, who gave it, and how the call then went."""

from collections.abc import Sequence
from dataclasses import dataclass

from bonnie.store.records import CallResult, CallTimedOut, Question, Verdict, Vote, last_of, read_records
from bonnie.store.transaction import ReadTransaction
from bonnie.values import Json

_RECORDS_AHEAD = 200
_SUMMARIES = {
    "happened": "Marked as done",
    "again": "Run again",
    "edited": "Changed, and asked again,",
    "stop": "Stopped",
    "unclear": "Not understood as an answer",
    "expired": "Expired: nobody answered in time",
}


@dataclass
class Settled:
    question: Question
    verdict: str = "withdrawn"
    by: str = ""
    text: str = ""
    outcome: str = ""  # of a call that was let run: running, timed out, done or failed
    result: str = ""
    voters: Sequence[str] = ()  # who had agreed before `by` did
    changed_to: Json | None = None  # the arguments, if `by` edited them

    @property
    def summary(self) -> str:
        said = _SUMMARIES.get(self.verdict, self.verdict.capitalize())
        return (
            f"{said} by {' and '.join([*self.voters, self.by])}."
            if self.by not in ("", "anonymous")
            else f"{said}."
        )


def settled(db: ReadTransaction, run_id: str, seq: int) -> Settled | None:
    """For a question that is no longer open, by the position of the record that asked it."""
    records = read_records(db, run_id, seq - 1, seq + _RECORDS_AHEAD)
    bodies = [record.body for record in records]
    if not bodies or not isinstance(question := bodies[0], Question):
        return None
    found = Settled(question)
    for body in bodies[1:]:
        # Parallel calls end in any order. Format 7 had none, and its questions name no call.
        if question.call and getattr(body, "call", question.call) != question.call:
            continue
        match body:
            case Verdict() if not found.outcome:
                found.verdict, found.text = body.verdict, body.text
                found.by = body.principal.name if body.by else ""
                found.voters = [Vote.from_json(vote).principal.name for vote in body.earlier_votes]
                found.changed_to = body.arguments
                if found.verdict not in ("approved", "again") or question.child or not question.tool:
                    break
                found.outcome = "running"
            case CallTimedOut() if found.outcome:
                found.outcome = "timed out"
                break
            case CallResult():
                if found.outcome:
                    found.outcome, found.result = "failed" if body.error else "done", body.text
                break
            case Question():
                found.outcome = ""
                break
    # A subagent's call has its result in the subagent's run.
    asked = last_of(db, question.child, Question.TYPE, records[0].time) if question.child else None
    if asked and (in_child := settled(db, question.child, asked.seq)):
        found.outcome, found.result = in_child.outcome, in_child.result
    return found
