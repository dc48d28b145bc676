"""What a parked run asks, who may answer, and what an answer means."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from bonnie.store.records import Question, Verdict
from bonnie.tools.tool import Approval
from bonnie.values import Answer, Json, Principal, drop_empty

APPROVAL_OPTIONS = ["approve", "reject"]
APPROVING_WORDS = ("approve", "approved", "yes", "y")
UNCERTAIN_OPTIONS = {"it happened": "happened", "run it again": "again", "stop": "stop"}
NOBODY = "Nobody may answer this, because its list of approvers is empty."


class Decision(NamedTuple):
    """`verdict` is answered, approved, rejected, happened, again, stop or unclear."""

    verdict: str
    text: str


def approver_rule(approval: Approval | None, requesters: Iterable[str]) -> Json:
    """The fields of a `Question` that say who may settle it."""
    if approval is None:
        return {}
    named = {} if approval.admits_anyone else {"approvers": list(approval.approvers)}
    return named | drop_empty(
        barred=[] if approval.allow_self else sorted({*requesters, "anonymous"}),
        notify=approval.notify and approval.notify.to_json(),
    )


def with_rule(question: Question, rule: Json) -> Question:
    """The question under another approver rule. Where it was posted cannot change."""
    return replace(question, approvers=rule.get("approvers"), barred=rule.get("barred", ()))


def as_json(value: Any) -> Any:
    """Arguments as a question saves and shows them. What JSON cannot hold is spelled out as text."""
    if isinstance(value, dict):
        return {_key(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [as_json(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, str) and type(value) is str:
        return value.encode(errors="backslashreplace").decode()
    if value is None or type(value) in (bool, int, float):
        return value
    return as_json(to_jsonable_python(value, fallback=str))


def _key(key: Any) -> str:
    return spelled if isinstance(spelled := as_json(key), str) else json.dumps(spelled)


def ask_approval(tool: str, arguments: Json) -> Question:
    prompt = f"Approve this call?\n{tool}({_shown(arguments)})"
    return Question(kind="approval", prompt=prompt, options=APPROVAL_OPTIONS, tool=tool, arguments=arguments)


def ask_uncertain(tool: str, arguments: Json, interruption: str) -> Question:
    prompt = f"{interruption} Did it take effect?\n{tool}({_shown(arguments)})"
    options = list(UNCERTAIN_OPTIONS)
    return Question(kind="uncertain", prompt=prompt, options=options, tool=tool, arguments=arguments)


def _shown(arguments: Json) -> str:
    """JSON in which invisible and direction-changing characters are spelled out."""
    text = json.dumps(arguments, ensure_ascii=False)
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def refusal(question: Question, principal: Principal) -> str:
    """Why this principal may not settle the question, or nothing if they may."""
    approvers = question.approvers
    if approvers == []:
        return NOBODY
    if approvers and not (principal.verified and principal.name in approvers):
        return "Only a listed approver may answer this, with a verified identity."
    if principal.name in question.barred:
        return "Someone other than the requester must answer this, with a verified identity."
    return ""


def decide(question: Question, answers: Sequence[Answer]) -> Decision:
    text = "\n".join(map(_rendered, answers))
    if question.kind == "uncertain":
        return Decision(UNCERTAIN_OPTIONS.get(_word(text), "unclear"), text)
    if question.kind != "approval":
        return Decision("answered", text)
    if all(_approves(answer) for answer in answers):
        notes = "\n".join(answer.text for answer in answers if answer.approved and answer.text.strip())
        return Decision("approved", f"approved: {notes}" if notes else "approved")
    if len(answers) == 1 and answers[0].approved is False:
        return Decision("rejected", text)
    return Decision("rejected", "rejected" if _word(text) == "reject" else f"rejected: {text}")


def note(resume: Verdict) -> str:
    """What an approver wrote beside their verdict, to follow the call's result."""
    verdict, _, words = resume.text.partition(": ")
    if not (resume.verdict == verdict == "approved" and words):
        return ""
    return f"\n\n[note from the approver, {resume.principal.name}] {words}"


def _approves(answer: Answer) -> bool:
    return _word(answer.text) in APPROVING_WORDS if answer.approved is None else answer.approved


def _word(text: str) -> str:
    """A whole answer, without what a phone's keyboard adds: a capital, a full stop, spaces."""
    return " ".join(text.lower().split()).rstrip(".!")


def _rendered(answer: Answer) -> str:
    if answer.approved is None:
        return answer.text
    verdict = "approved" if answer.approved else "rejected"
    return f"{verdict}: {answer.text}" if answer.text.strip() else verdict
