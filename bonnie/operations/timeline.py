"""A run's records as a person reads them: what was said, each call with its result, and the timings."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bonnie.operations.wording import duration, excerpt
from bonnie.store.records import (
    Body,
    CallResult,
    CallStarted,
    CallTimedOut,
    HistoryCleared,
    HistoryCompacted,
    LateResult,
    MessagePrepared,
    ModelReply,
    Question,
    Record,
    ReplyCutOff,
    StateChanged,
    TurnBegan,
    TurnDeferred,
    UserMessage,
    Verdict,
    Vote,
    read_records,
)
from bonnie.store.transaction import ReadTransaction
from bonnie.values import Json, Principal, Usage

_NOTED_STATES = ("failed", "cancelled", "interrupted", "retired")


@dataclass
class Call:
    name: str
    arguments: str  # JSON text, as the model wrote it; not always valid
    state: str = "pending"  # then waiting, running, timed out, done or failed
    result: str = ""
    started_at: float | None = None
    seconds: float | None = None
    id: str = ""
    timeout_seconds: float | None = None  # if it has timed out
    loss: str = ""  # why a remote tool's answer never came, if that is what counts as the timeout
    late_result: str | None = None  # what it returned after it was given up
    late_error: bool = False
    is_abandoned: bool = False  # it timed out, and its thread has not reported back
    is_parallel: bool = False  # it ran side by side with another
    child_id: str = ""
    attached: Sequence[Json] = ()  # the files that it sent to the person
    edited_from: str = ""  # the model's arguments, if an approver changed them
    verdicts: list[tuple[str, str]] = field(default_factory=list)  # each with who gave it, if anyone
    answers: list[tuple[str, str, str]] = field(default_factory=list)  # the question, the answer, and by whom

    @property
    def was_approved(self) -> bool:
        return bool(self.verdicts) and self.verdicts[-1][0] in ("approved", "again")

    @property
    def overrun(self) -> str:
        """What became of a call that did not end in time, or nothing."""
        told = [f"It timed out after {duration(self.timeout_seconds)}."] if self.timeout_seconds else []
        if self.is_abandoned:
            told.append("Its thread was abandoned, and has not reported back.")
        elif self.late_result is not None:
            told.append(
                f"It {'failed' if self.late_error else 'returned'} later: {excerpt(self.late_result)}"
            )
        return " ".join(told)


@dataclass
class Item:
    """`kind` is message, reply or partial (a reply that was cut off); or for a note, failed, cancelled,
    interrupted, retired, recovery, deferred, clear or compaction."""

    seq: int
    time: float
    turn_id: str
    kind: str
    text: str = ""
    author: str = ""  # a principal's name, or a model's
    context: Sequence[str] = ()
    files: Sequence[str] = ()
    reasoning: str = ""
    calls: Sequence[Call] = ()
    usage: Usage | None = None
    seconds: float | None = None


def window(db: ReadTransaction, run_id: str, until: int, size: int) -> tuple[list[Item], int]:
    """The items of about `size` records that end at `until`, and the `until` of the window before."""
    records = read_records(db, run_id, max(until - size, 0), until)
    if until <= size:
        return items(records), 0
    # No call is parted from its result, nor a message from its sender.
    start = next((at for at, record in enumerate(records) if _begins_a_step(record)), 0)
    return items(records[start:]), until - size + start


def _begins_a_step(record: Record) -> bool:
    body = record.body
    return isinstance(body, ModelReply) or (isinstance(body, TurnBegan) and body.cause == "message")


def items(records: Sequence[Record]) -> list[Item]:
    found: list[Item] = []
    calls = _Calls()
    sender = ""
    for record in records:
        item = Item(record.seq, record.time, record.turn_id, record.type)
        match body := record.body:
            case TurnBegan(cause="message"):
                sender = Principal.from_json(body.principal).name
            case TurnBegan(cause="recovery"):
                found.append(replace(item, kind="recovery"))
            case UserMessage():
                item.text, item.context, item.files = body.text, body.context, _names(body.files)
                item.author = "output_schema" if body.repair else body.by or sender
                found.append(item)
            case MessagePrepared():
                for message in (earlier for earlier in found if earlier.seq == body.message):
                    message.context = [*message.context, *body.context, *body.notes]
                    message.files = [*message.files, *_names(body.files)]
            case ModelReply():
                item.text, item.reasoning, item.author = body.text, body.reasoning, body.model
                item.seconds, item.usage = body.ms / 1000, Usage(*body.usage)
                item.calls = [Call(call.name, call.arguments, id=call.id) for call in body.tool_calls]
                calls.by_id |= {call.id: call for call in item.calls}
                found.append(item)
            case StateChanged() if body.state in _NOTED_STATES:
                found.append(replace(item, kind=body.state, text=body.error or body.reason))
            case ReplyCutOff():
                found.append(replace(item, text=body.text))
            case TurnDeferred():
                found.append(replace(item, text=body.cause))
            case HistoryCleared():
                found.append(item)
            case HistoryCompacted():
                summary = "(withheld)" if body.is_hidden else body.summary
                found.append(replace(item, text=summary, author=body.model, usage=Usage(*body.usage)))
            case _:
                calls.apply(body, record.time)
    return found


class _Calls:
    """Follows each call through the records that are about it."""

    def __init__(self) -> None:
        self.by_id: dict[str, Call] = {}
        self._asking: Call | None = None
        self._ended_late: set[str] = set()  # since their last start
        self._prompt = ""

    def apply(self, body: Body | None, time: float) -> None:
        match body:
            case CallStarted() if call := self.by_id.get(body.call):
                self._ended_late.discard(body.call)
                call.state, call.started_at, call.child_id = "running", time, body.child
                together = [each for each in self.by_id.values() if each.state == "running"]
                for each in together:
                    each.is_parallel |= len(together) > 1
            case CallTimedOut() if call := self.by_id.get(body.call):
                call.state, call.timeout_seconds = "timed out", body.seconds
                call.loss = body.cause
                if body.call not in self._ended_late:  # a thread can end before its timeout is saved
                    call.is_abandoned, call.late_result = True, None
            case LateResult() if call := self.by_id.get(body.call):
                call.late_result, call.late_error, call.is_abandoned = body.text, body.error, False
                self._ended_late.add(body.call)
            case Question():
                unfinished = (call for call in self.by_id.values() if call.state not in ("done", "failed"))
                if call := self.by_id.get(body.call) or next(unfinished, None):
                    call.state = "waiting"
                self._asking, self._prompt = call, body.prompt
            case Vote() if call := self._asking:
                call.verdicts.append(("vote", body.principal.name))
            case Verdict() if call := self._asking:
                if body.changes and not call.child_id:
                    call.edited_from, call.arguments = (
                        call.edited_from or call.arguments,
                        json.dumps(body.arguments),
                    )
                call.state = "running" if call.child_id else "pending"
                call.verdicts.append((body.verdict, body.principal.name if body.by else ""))
                if body.verdict == "answered":
                    call.answers.append((self._prompt, body.text, body.principal.name))
            case CallResult() if call := self.by_id.get(body.call):
                call.state, call.result = "failed" if body.error else "done", body.text
                call.attached = body.attached
                call.seconds = None if call.started_at is None else time - call.started_at


def _names(files: Sequence[Json]) -> list[str]:
    return [file["filename"] for file in files]
