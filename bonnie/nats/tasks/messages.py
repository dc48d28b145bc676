"""The task protocol's messages: what comes in, with its checks, and the results that go out."""

import re
from typing import Any, Self

import pydantic
from nats.aio.msg import Msg

from bonnie import wire
from bonnie.nats.envelopes import Envelope, Integer, encode
from bonnie.redaction import scrub
from bonnie.values import Answer, Input, Json, Run, Suspend, drop_empty

CHANNEL = "nats"
MAX_MESSAGE = 1 << 20
HEADER_ROOM = 512  # a broker's limits count a message's headers too
INTERNAL_ERROR = "internal error"

_SUSPEND_KEYS = ("turn_id", "kind", "prompt", "options", "tool_call_id")


class TaskRejected(Exception):
    """An input that can never succeed. Its text is the result's `error`."""

    def __init__(self, error: str, run: Run | None = None) -> None:
        super().__init__(error)
        self.run = run


def is_id(text: object) -> bool:
    return (
        isinstance(text, str)
        and scrub(text) == text  # an ID is saved and shown as it is
        and 0 < len(text.encode()) <= 256
        and text == text.strip()
        and not re.search(r"^nats/|[\x00-\x1f\x7f-\x9f]", text)
    )


class Incoming(Envelope):
    version: Integer = 0
    task_id: str = ""

    @classmethod
    def read(cls, raw: bytes) -> Self:
        if len(raw) > MAX_MESSAGE:
            raise TaskRejected("message too large")
        if (message := cls.decode(raw)) is None:
            raise TaskRejected("invalid JSON message")
        return message

    @property
    def echoed_id(self) -> str:
        return self.task_id if is_id(self.task_id) else ""

    def check(self, agent_id: str = "") -> None:
        """Only JetStream has an `agent_id`."""
        if not agent_id and self.version not in (0, 1):
            raise TaskRejected("unsupported version")
        if not is_id(self.task_id):
            raise TaskRejected("invalid task_id")
        if agent_id and self.version != 1:
            raise TaskRejected("JetStream requires version 1")


def trace_of(message: Msg) -> dict[str, Any]:
    headers = {name.lower(): value for name, value in (message.headers or {}).items()}
    return drop_empty(**{name: scrub(headers.get(name, "")) for name in ("traceparent", "tracestate")})


class Task(Incoming):
    text: str = ""
    context: list[str] = pydantic.Field(default_factory=list)

    def check(self, agent_id: str = "") -> None:
        super().check(agent_id)
        if not self.text.strip():
            raise TaskRejected("text is required")

    def as_input(self, message: Msg, **routing: Any) -> Input:
        return Input(
            channel=CHANNEL,
            conversation_kind="task",
            text=self.text,
            context=self.context,
            task_id=self.task_id,
            trace=trace_of(message),
            **routing,
        )


class Response(Envelope):
    text: str = ""
    turn_id: str = ""
    approved: bool | None = None
    arguments: dict[str, Any] | None = None


class TaskAnswer(Incoming):
    message_id: str = ""
    run_id: str = ""
    agent_id: str = ""
    tool_call_id: str = ""
    responses: list[Response] = pydantic.Field(default_factory=list)

    def check(self, agent_id: str = "") -> None:
        super().check(agent_id)
        is_whole = self.tool_call_id and self.responses
        if not agent_id and not is_whole:
            raise TaskRejected("tool_call_id and responses are required")
        if agent_id and not (
            is_whole and is_id(self.message_id) and is_id(self.run_id) and self.agent_id == agent_id
        ):
            raise TaskRejected("invalid answer route or identity")

    def as_input(self, **routing: Any) -> Input:
        """It names no principal: a payload proves no identity."""
        answers = [Answer(each.text, each.approved, each.turn_id, each.arguments) for each in self.responses]
        return Input(
            channel=CHANNEL, kind="answer", answers=answers, question_id=self.tool_call_id, **routing
        )


class StatusRequest(Envelope):
    version: Integer = 0
    task_id: str = ""
    attempt_id: str = ""
    run_id: str = ""
    agent_id: str = ""
    turn_id: str = ""


def suspend(asked: Suspend | None) -> Json:
    return {key: value for key, value in wire.suspend(asked).items() if key in _SUSPEND_KEYS} if asked else {}


def result(task_id: str, run: Run | None, error: str = "") -> Json:
    """A result as Core has it. JetStream puts four keys before these."""
    if run is None:
        return {"task_id": task_id, "error": error}
    return {"task_id": task_id} | drop_empty(
        run_id=run.id,
        state=run.state,
        response=run.response,
        files=wire.files(run),
        suspend=suspend(run.suspend),
        error=error or run.error,
    )


def fitted(outcome: Json, broker_limit: int) -> bytes:
    """The result's bytes; or, if a broker or stream with this limit would refuse them, a failure's."""
    whole = encode(outcome)
    if len(whole) <= min(MAX_MESSAGE, broker_limit - HEADER_ROOM):
        return whole
    kept = {
        key: value
        for key, value in outcome.items()
        if key not in ("state", "response", "files", "suspend", "error")
    }
    return encode(kept | {"state": "failed", "error": "result too large"})
