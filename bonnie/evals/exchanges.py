"""A run's records as exchanges: what was said, what the agent did about it, and how it replied.

A real conversation and a trial are both read this way, so that they can be compared.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from bonnie.store import attachments
from bonnie.store.records import (
    CallResult,
    CallStarted,
    HistoryCleared,
    MessagePrepared,
    ModelReply,
    Question,
    Record,
    StateChanged,
    TurnBegan,
    UserMessage,
    Verdict,
    read_records,
)
from bonnie.store.transaction import ReadTransaction
from bonnie.values import COST_DIGITS, File, Json, Usage


@dataclass
class Action:
    """A tool call, with its arguments as the model wrote them."""

    tool: str
    arguments: Json
    is_started: bool = False
    child_id: str = ""  # the subagent's run, for a delegation
    asked: str = ""  # `approval` or `question`, if a person was asked first
    verdict: Verdict | None = None
    result: CallResult | None = None
    files: list[File] = field(default_factory=list)  # of the result

    @property
    def is_refused(self) -> bool:
        """As for an unknown tool, bad arguments, or a rejection earlier in the step."""
        return self.result is not None and not (self.is_started or self.asked)

    def __str__(self) -> str:
        return show_call(self.tool, self.arguments)


@dataclass
class Exchange:
    """One message with its steers, and every turn that follows from it, answers and subagents included."""

    began: TurnBegan = field(default_factory=TurnBegan)
    follows_clear: bool = False
    texts: list[str] = field(default_factory=list)
    context: list[str] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    speaker: str = ""
    actions: list[Action] = field(default_factory=list)
    reply: str = ""  # the answer, or the question that is still open
    questions: list[str] = field(default_factory=list)  # in the model's words, answered or not
    state: str = ""
    error: str = ""
    steps: int = 0
    usage: Usage = field(default_factory=Usage)

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, self.texts))


def show_call(tool: str, arguments: Json) -> str:
    return f"{tool}({json.dumps(arguments, ensure_ascii=False)})" if arguments else tool


def cost_of(exchanges: Sequence[Exchange]) -> float | None:
    """No model call costs nothing. One whose tokens nobody counted has an unknown cost."""
    costs = [each.usage.cost for each in exchanges if each.steps or each.usage.total_tokens]
    return None if None in costs else round(sum(filter(None, costs), 0.0), COST_DIGITS)


def read_exchanges(db: ReadTransaction, run_id: str, after: int = 0) -> list[Exchange]:
    reader = _Reader(db, run_id)
    for record in read_records(db, run_id, after):
        reader.apply(record)
    for exchange in reader.exchanges:
        _add_subagents(db, exchange)
    return reader.exchanges


def _add_subagents(db: ReadTransaction, exchange: Exchange) -> None:
    own, exchange.actions = exchange.actions, []
    for action in own:
        exchange.actions.append(action)
        for child in read_exchanges(db, action.child_id) if action.child_id else ():
            exchange.actions += child.actions
            exchange.steps += child.steps
            exchange.usage += child.usage


class _Reader:
    def __init__(self, db: ReadTransaction, run_id: str) -> None:
        self.exchanges: list[Exchange] = []
        self._db, self._run_id = db, run_id
        self._open: dict[str, Action] = {}
        self._asking: Action | None = None
        self._is_cleared = False

    def apply(self, record: Record) -> None:
        match body := record.body:
            case HistoryCleared():
                self._is_cleared = True
            case TurnBegan() if body.cause not in ("answer", "recovery"):
                self.exchanges.append(Exchange(body, self._is_cleared))
                self._is_cleared = False
            case _ if self.exchanges:
                self._add(self.exchanges[-1], record)

    def _add(self, exchange: Exchange, record: Record) -> None:
        exchange.usage += Usage.from_json(record.data.get("usage"))
        match body := record.body:
            case UserMessage() if not body.repair:
                exchange.texts.append(body.text)
                exchange.context += body.context
                exchange.files += self._files(record)
                exchange.speaker = exchange.speaker or body.speaker
            case MessagePrepared():
                exchange.context += body.context
                exchange.files += self._files(record)
            case ModelReply():
                self._open = {call.id: Action(call.name, _object(call.arguments)) for call in body.tool_calls}
                exchange.actions += self._open.values()
                exchange.reply = "" if body.calls else body.text
                exchange.steps += 1
            case CallStarted():
                self._open[body.call].is_started, self._open[body.call].child_id = True, body.child
            case Question():
                exchange.reply, self._asking = body.prompt, None
                if body.kind == "question":
                    exchange.questions.append(body.prompt)
                # A subagent's question is read from its own run, and a trial has no crash to ask about.
                if not body.child and body.kind != "uncertain":
                    self._asking = self._open[body.call or next(iter(self._open))]
                    self._asking.asked = body.kind
            case Verdict() if self._asking:
                self._asking.verdict = body
            case CallResult():
                action = self._open.pop(body.call)
                action.result, action.files = body, self._files(record)
            case StateChanged() if body.state not in ("pending", "retired"):
                exchange.state, exchange.error = body.state, body.error

    def _files(self, record: Record) -> list[File]:
        references = record.data.get("files")
        return attachments.load(self._db, self._run_id, references) if references else []


def _object(arguments: str) -> Json:
    try:
        written = json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return written if isinstance(written, dict) else {}
