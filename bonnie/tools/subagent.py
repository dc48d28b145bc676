"""Subagents, and the `delegate` tool that hands them work. The runner runs it as a child."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from bonnie.errors import ConfigError, ToolError
from bonnie.tools.function import from_function
from bonnie.tools.tool import Approval, Tool, as_approval
from bonnie.values import Json


@dataclass(frozen=True, eq=False)
class Subagent:
    """A named helper, passed in `tools=`. It has only its own tools; `model` defaults to its parent's.

    `approval` guards each delegation to it.
    """

    name: str
    _: KW_ONLY
    instructions: Any
    description: str = ""
    tools: Any = ()
    model: Any = None
    approval: bool | Approval = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w .-]{0,63}", self.name):
            raise ConfigError(
                f"The subagent name {self.name!r} is not usable. Use up to 64 letters, digits, _ and -."
            )
        if not (isinstance(self.instructions, str) or callable(self.instructions)):
            raise ConfigError(f"The subagent {self.name} needs instructions: text, or a function giving it.")
        as_approval(self.approval)


def delegate(agent: str, task: str) -> None:
    """Hand a task to a subagent and get its answer. It sees nothing of this conversation but the task."""


def delegate_tool(subagents: Sequence[Subagent]) -> Tool:
    plain = from_function(delegate)
    names = [subagent.name for subagent in subagents]

    def parse(arguments: Json) -> Json:
        parsed = plain.parse(arguments)
        if parsed["agent"] not in names:
            raise ToolError(f"There is no subagent {parsed['agent']!r}. Choose from: {', '.join(names)}.")
        if not parsed["task"].strip():
            raise ToolError("The task is blank.")
        return parsed

    roster = "".join(f"\n- {each.name}: {each.description}".removesuffix(": ") for each in subagents)
    properties = plain.spec.parameters["properties"] | {"agent": {"type": "string", "enum": names}}
    spec = replace(
        plain.spec,
        description=f"{plain.spec.description} Subagents:{roster}",
        parameters=plain.spec.parameters | {"properties": properties},
    )
    return replace(
        plain, spec=spec, parse=parse, approval=_joint_approval(subagents), parallel=True, kind="delegate"
    )


def _joint_approval(subagents: Sequence[Subagent]) -> Approval | None:
    """A tool has one approval, so this one asks according to the subagent that a call names."""
    guarded = {each.name: approval for each in subagents if (approval := as_approval(each.approval))}
    if not guarded:
        return None

    def when(arguments: Json) -> bool:
        approval = guarded.get(arguments["agent"])
        return approval is not None and (approval.when is None or approval.when(arguments))

    joint, *others = (
        replace(each, when=when)
        if each.admits_anyone or callable(each.approvers)
        else replace(each, approvers=sorted(each.approvers), when=when)
        for each in guarded.values()
    )
    if any(other != joint for other in others):
        raise ConfigError(
            f"The subagents {', '.join(guarded)} share the delegate tool, so their approvals may differ"
            " only in when=. Make them alike, or put the approvals on their own tools."
        )
    return joint
