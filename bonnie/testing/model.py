"""A model that follows a script, and is as strict about its history as a real provider."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

from bonnie.errors import ModelError
from bonnie.protocols import Progress, Prompt, Reply
from bonnie.threads import Stop
from bonnie.values import Message, ToolCall, Usage, new_id

_NOT_SAID = ("[context] ", "[speaker] ")


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A tool call, for a script."""
    return ToolCall(f"call_{new_id()}", name, json.dumps(arguments))


def last_said(prompt: Prompt) -> str:
    """The newest thing that a person said, passing over context lines."""
    said = (each.text for each in reversed(prompt.messages) if each.role == "user")
    return next((text for text in said if not text.startswith(_NOT_SAID)), "")


def check_history(messages: Sequence[Message], *, may_end_open: bool = False) -> None:
    """Raise `ModelError` unless each call is directly followed by exactly one result."""
    expected: list[str] = []
    seen: set[str] = set()
    for message in messages:
        if message.role == "tool":
            if not expected or expected.pop(0) != message.call_id:
                raise ModelError(f"The result for {message.call_id} has no call before it.")
            continue
        if expected:
            raise ModelError(f"The call {expected[0]} has no result.")
        expected = [each.id for each in message.calls]
        if seen & set(expected):
            raise ModelError("A call ID is used twice.")
        seen.update(expected)
    if expected and not may_end_open:
        raise ModelError(f"The call {expected[0]} has no result.")


class ScriptedModel:
    """Gives its steps in order, one for each model call.

    A step is text, a `call(...)`, a list of those, an exception to raise, a `threading.Event` to wait
    for before the next step, or a function of the prompt that returns any of them. A last step that
    is a function serves all later calls too; only that kind of script survives a restart.
    """

    name = "scripted"

    def __init__(self, *steps: Any, context_tokens: int | None = None) -> None:
        self.context_tokens = context_tokens
        self.prompts: list[Prompt] = []
        self._steps = list(steps)
        self._lock = threading.Lock()

    def complete(self, prompt: Prompt, progress: Progress, stop: Stop) -> Reply:
        check_history(prompt.messages)
        if prompt.messages[-1].role == "assistant":
            raise ModelError("The history ends with the assistant's message.")
        self.prompts.append(prompt)
        while isinstance(step := self._next(prompt), threading.Event):
            while not step.wait(0.005):
                stop.check()
        if isinstance(step, BaseException):
            raise step
        parts = step if isinstance(step, list | tuple) else [step]
        text = "".join(part for part in parts if isinstance(part, str))
        if text:
            progress("text", text)
        calls = [part for part in parts if isinstance(part, ToolCall)]
        return Reply(Message("assistant", text, calls), Usage(10, 5), self.name)

    def _next(self, prompt: Prompt) -> Any:
        with self._lock:
            if not self._steps:
                raise ModelError("The script has no step left.")
            repeats = len(self._steps) == 1 and callable(self._steps[0])
            step: Callable[[Prompt], Any] | Any = self._steps[0] if repeats else self._steps.pop(0)
        return step(prompt) if callable(step) else step
