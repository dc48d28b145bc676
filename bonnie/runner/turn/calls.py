"""What to do about a tool call: refuse it, ask a person, delegate it or run it."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from bonnie.errors import BonnieError, ToolError
from bonnie.redaction import describe
from bonnie.runner.config import RunnerConfig, TurnConfig
from bonnie.runner.state import children, lifecycle, questions
from bonnie.runner.state.transcript import OpenCall, Transcript
from bonnie.store import attachments, runs
from bonnie.store.runs import RunRow
from bonnie.store.transaction import Transaction
from bonnie.tools.results import capped
from bonnie.tools.tool import Tool, ToolOutput
from bonnie.values import Input, Json, Principal, ToolCall, drop_empty

UNKNOWN_EFFECT = "The server stopped during this call. Whether it took effect is unknown."


@dataclass(frozen=True)
class Plan:
    """What the host's code says of a call. Made outside a transaction, and without any effect."""

    tool: Tool | None
    arguments: Json
    shown: Json  # the arguments as they will run, defaults included, in JSON's terms
    needs_approval: bool = False
    refusal: str = ""
    differs_from_asked: bool = False


@dataclass(frozen=True)
class Execution:
    """A call whose start is saved."""

    call: ToolCall
    plan: Plan
    approved_by: Principal | None
    idempotency_key: str


def plan(setup: RunnerConfig, kit: TurnConfig, call: ToolCall, asked: Json | None = None) -> Plan:
    """`asked` is what a person was shown. That is no input: a validator has run, and a secret is masked."""
    fresh = _plan(setup, kit, call)
    if asked is None or fresh.refusal or _is_same(fresh.shown, asked):
        return fresh
    arguments = _pinned(json.loads(call.arguments.strip() or "{}"), fresh.shown, asked)
    pinned = _plan(setup, kit, replace(call, arguments=json.dumps(arguments)))
    if not pinned.refusal and _is_same(pinned.shown, asked):
        return pinned
    return replace(fresh, differs_from_asked=True)


def _pinned(given: Any, now: Any, asked: Any) -> Any:
    """The model's value, with what was shown wherever it now differs, as a random default does."""
    if _is_same(now, asked):
        return given
    if all(isinstance(each, dict) for each in (given, now, asked)):
        moved = (key for key in asked if key in now and not _is_same(now[key], asked[key]))
        return given | {key: _pinned(given.get(key), now[key], asked[key]) for key in moved}
    if all(isinstance(each, list) for each in (given, now, asked)) and len(given) == len(now) == len(asked):
        return list(map(_pinned, given, now, asked))
    return asked


def _is_same(one: Any, other: Any) -> bool:
    """Order is left out, since a set's differs between processes."""

    def spelled(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(sorted(f"{key!r}:{spelled(each)}" for key, each in value.items())) + "}"
        return "[" + ",".join(sorted(map(spelled, value))) + "]" if isinstance(value, list) else repr(value)

    return spelled(one) == spelled(other)


def _plan(setup: RunnerConfig, kit: TurnConfig, call: ToolCall) -> Plan:
    if (tool := kit.tools.get(call.name)) is None:
        return Plan(None, {}, {}, refusal=f"There is no tool named {call.name}.")
    try:
        given = json.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError) as error:
        return Plan(tool, {}, {}, refusal=f"The arguments for {tool.name} are not valid JSON: {error}")
    if not isinstance(given, dict):
        return Plan(tool, {}, {}, refusal=f"The arguments for {tool.name} must be a JSON object.")
    try:
        arguments = setup.call_user_code(tool.parse, given)
        shown = questions.as_json(arguments)
    except Exception as error:
        return Plan(tool, {}, {}, refusal=str(error) if isinstance(error, ToolError) else describe(error))
    needs_approval = tool.approval is not None
    if tool.approval and tool.approval.when:
        try:
            needs_approval = bool(setup.call_user_code(tool.approval.when, dict(arguments)))
        except Exception:
            needs_approval = True  # a rule that cannot be read lets nothing through unasked
    return Plan(tool, arguments, shown, needs_approval)


def save_result(tx: Transaction, run: RunRow, call: ToolCall, output: ToolOutput) -> None:
    files = attachments.store(tx, run.id, output.files)
    run.record(tx, "result", drop_empty(call=call.id, text=output.text, error=output.is_error, files=files))


class Caller:
    """Moves the first open call on by one step, inside a transaction."""

    def __init__(
        self, tx: Transaction, run: RunRow, transcript: Transcript, kit: TurnConfig, plan: Plan
    ) -> None:
        self.tx, self.run, self.transcript, self.kit, self.plan = tx, run, transcript, kit, plan
        self.head: OpenCall = transcript.open_calls[0]

    def advance(self) -> Execution | None:
        """Saves a result, a question or a start. Only a start leaves something to run."""
        head, plan = self.head, self.plan
        if head.started and "child" in head.started:
            self._follow_child(runs.find(self.tx, head.started["child"]))
        elif head.decision:
            return self._obey(head.decision)
        elif head.started:
            return self._recover(head.started)
        elif plan.tool is None or plan.refusal:
            self._result(plan.refusal, is_error=True)
        elif plan.tool.kind == "question":
            options = plan.arguments["options"]
            self._park(
                drop_empty(options=options) | {"kind": "question", "prompt": plan.arguments["question"]}
            )
        elif plan.tool.kind == "approval":
            options = questions.APPROVAL_OPTIONS
            self._park({"kind": "approval", "prompt": plan.arguments["action"], "options": options})
        elif plan.needs_approval:
            self._ask_approval()
        else:
            return self._start(None)
        return None

    def _ask_approval(self) -> None:
        approval = self.plan.tool and self.plan.tool.approval
        expiry = drop_empty(expires_at=approval and approval.seconds and self.tx.now + approval.seconds)
        self._park(questions.ask_approval(self.head.call.name, self.plan.shown) | self._guard() | expiry)

    def _obey(self, decision: Json) -> Execution | None:
        verdict, text = decision["verdict"], decision.get("text", "")
        by = Principal.from_json(decision.get("by"))
        question = self.head.question or {}
        if verdict == "again" or (verdict == "approved" and "tool" in question):
            if not self.plan.refusal and (self.plan.differs_from_asked or self._guard_has_tightened(by)):
                self._ask_uncertain() if self.head.started else self._ask_approval()
                return None
            return self._start(by if self.plan.tool and self.plan.tool.approval else None)
        if verdict in ("answered", "approved"):
            self._result(text)
        elif verdict in ("rejected", "expired"):
            self._result(text, is_error="tool" in question)
            for later in list(self.transcript.open_calls)[1:]:
                skipped = ToolOutput("Not run, because an earlier call in this step was rejected.", True)
                save_result(self.tx, self.run, later.call, skipped)
        elif verdict == "happened":
            self._result("The server stopped during this call. A person confirms that it took effect.")
        elif verdict == "stop":
            lifecycle.close_cancelled(self.tx, self.run)
        else:
            self._ask_uncertain()
        return None

    def _guard_has_tightened(self, by: Principal) -> bool:
        """A deployment may have changed the approvers while the question was open."""
        return bool(questions.refusal(self._guard(), by))

    def _recover(self, started: Json) -> Execution | None:
        """The call was cut off. It repeats only if the tool allowed that then and allows it now."""
        rules = {started.get("on_crash", "ask"), self.plan.tool.on_crash if self.plan.tool else "report"}
        needs_person = "approved_by" in started or self.plan.needs_approval
        if rules == {"retry"} and not needs_person:
            return self._start(None)
        if "ask" in rules or rules == {"retry"}:  # an approval covers one execution
            self._ask_uncertain()
        else:
            self._result(UNKNOWN_EFFECT, is_error=True)
        return None

    def _ask_uncertain(self) -> None:
        shown = json.loads(self.head.call.arguments or "{}") if self.plan.refusal else self.plan.shown
        saved_guard = (self.head.started or {}).get("guard", {})
        self._park(
            questions.ask_uncertain(self.head.call.name, questions.as_json(shown))
            | saved_guard
            | self._guard()
        )

    def _guard(self) -> Json:
        approval = self.plan.tool.approval if self.plan.tool else None
        return questions.approver_rule(approval, self.transcript.origin.speakers)

    def _start(self, approved_by: Principal | None) -> Execution | None:
        tool, call = self.plan.tool, self.head.call
        if tool is None or self.plan.refusal:
            self._result(self.plan.refusal, is_error=True)
            return None
        if tool.kind == "delegate":
            self._delegate()
            return None
        started = drop_empty(call=call.id, on_crash=tool.on_crash, guard=self._guard())
        if approved_by is not None:
            started["approved_by"] = approved_by.name
        self.run.record(self.tx, "started", started)
        key = hashlib.sha256(f"{self.run.id}\0{self.head.reply_seq}\0{call.id}".encode()).hexdigest()[:32]
        return Execution(call, self.plan, approved_by, key)

    def _delegate(self) -> None:
        limits, origin, run = self.kit.limits, self.transcript.origin, self.run
        if children.depth(self.tx, run) >= limits.depth:
            return self._result(f"Delegation is limited to a depth of {limits.depth}.", is_error=True)
        if origin.delegations >= limits.fan_out:
            return self._result(f"A turn may delegate {limits.fan_out} times.", is_error=True)
        task = Input(
            channel=origin.channel or run.channel,
            text=self.plan.arguments["task"] + self.head.notes,
            policy="",
            principal=origin.principal,
            task_id=origin.task_id,
        )
        path = f"{run.subagent}/{self.plan.arguments['agent']}".lstrip("/")
        key = f"delegate-{self.head.reply_seq}-{self.head.call.id}"
        try:
            requesters = {"requesters": sorted(origin.speakers)}
            child = children.start(self.tx, run, key, task, subagent=path, inherited=requesters)
        except BonnieError as error:
            return self._result(str(error), is_error=True)
        run.record(self.tx, "started", {"call": self.head.call.id, "child": child.id})
        return None

    def _follow_child(self, child: RunRow | None) -> None:
        if child is None:
            self._result("The subagent's run was deleted.", is_error=True)
        elif child.question:
            # The child has notified whomever it should; the parent asks in its own conversation.
            surfaced = {key: value for key, value in child.question.items() if key != "notify"}
            self._park(surfaced | {"child": child.id})
        elif children.is_busy(child):
            self.run.job, self.run.attempts = "children", 0
        else:
            child.awaited = False
            failure = children.failure(child)
            self._result(f"The subagent {failure}" if failure else child.response, is_error=bool(failure))

    def _park(self, question: Json) -> None:
        # Each question has its own ID, so that a stale button or redelivery cannot answer the next.
        asked = self.head.questions_asked
        question_id = self.head.call.id + (f"-{asked + 1}" if asked else "")
        last = self.transcript.history[-1]
        preamble = last.text if last.role == "assistant" and not asked else ""
        lifecycle.park(self.tx, self.run, question | {"id": question_id}, preamble)

    def _result(self, text: str, *, is_error: bool = False) -> None:
        # What a person answered is never cut.
        output = ToolOutput(text, is_error)
        if not self.head.decision or self.head.started:
            output = capped(output, self.kit.limits.result_bytes)
        save_result(self.tx, self.run, self.head.call, output)
