"""What a server's tools were seen to do. It is kept outside the server, and so outlives each kill."""

from dataclasses import dataclass
from typing import Any

from bonnie.values import Json


@dataclass(kw_only=True)
class Execution:
    """One time that a tool was run."""

    run_id: str
    call_id: str
    tool: str
    arguments: Json
    idempotency_key: str
    on_crash: str
    needs_approval: bool
    approvers: list[str]  # empty unless the approval lists only people
    count: int
    has_ended: bool = False


@dataclass(frozen=True)
class Effect:
    name: str
    key: str
    run_id: str = ""
    call_id: str = ""


class Observations:
    def __init__(self) -> None:
        self.executions: list[Execution] = []
        self.effects: list[Effect] = []

    def hear(self, event: str, **facts: Any) -> None:
        if event == "began":
            self.executions.append(Execution(**facts))
        elif event == "ended":
            self._of_call(**facts)[-1].has_ended = True
        elif not facts["key"] or all((e.name, e.key) != (facts["name"], facts["key"]) for e in self.effects):
            self.effects.append(Effect(**facts))

    def verdict(self, run_id: str, call_id: str) -> str:
        """What a person who checked would say of a call that was cut off."""
        has_ended = any(each.has_ended for each in self._of_call(run_id, call_id))
        has_effect = any((each.run_id, each.call_id) == (run_id, call_id) for each in self.effects)
        return "it happened" if has_ended or has_effect else "run it again"

    def _of_call(self, run_id: str, call_id: str) -> list[Execution]:
        return [each for each in self.executions if (each.run_id, each.call_id) == (run_id, call_id)]
