"""The slow parts of a turn: model calls, tools and downloads. None runs in a transaction."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from bonnie.errors import BonnieError, ContextOverflow, ModelError
from bonnie.protocols import Fetched, Progress, Prompt, Reply
from bonnie.redaction import describe, safe_traceback, scrub
from bonnie.runner.config import RunnerConfig, TurnConfig
from bonnie.runner.events.bus import EventBus
from bonnie.runner.state import children, lifecycle, replies
from bonnie.runner.state.transcript import Transcript
from bonnie.runner.turn import calls, compaction, output
from bonnie.stopping import Stop
from bonnie.store import attachments
from bonnie.store.runs import RunRow
from bonnie.store.transaction import Transaction
from bonnie.tools.results import capped, run_tool
from bonnie.tools.tool import ChannelName, ToolContext
from bonnie.values import Json, Message, ToolCall, Usage, drop_empty, new_id

log = logging.getLogger("bonnie")

# Saves a move's outcome. It is called again after a failed commit, which may have reached the disk.
Save = Callable[[Transaction, RunRow], None]

COMPACT_AT = 0.8  # of the model's context, where that is known
_TOOL_KINDS = {
    "read_file": "read",
    "read_skill_file": "read",
    "list_files": "read",
    "write_file": "edit",
    "edit": "edit",
    "find": "search",
    "grep": "search",
    "delegate": "agent",
}


class Moves:
    def __init__(self, bus: EventBus, setup: RunnerConfig, transcript: Transcript) -> None:
        self.bus, self.setup, self.transcript = bus, setup, transcript
        self.run = RunRow(id=transcript.run_id, channel="")  # as last read
        self.kit: TurnConfig | None = None
        self.plans: dict[str, calls.Plan] = {}
        self.outputs: dict[str, output.Checked] = {}
        self.model_stop, self.tool_stop = Stop(), Stop()

    def stop_all(self) -> None:
        self.model_stop.set()
        self.tool_stop.set()

    def equip(self) -> TurnConfig:
        self.kit = self.setup.resolve_for_turn(
            self.run.subagent, self.run.view(), self.transcript.origin.principal
        )
        return self.kit

    @property
    def _kit(self) -> TurnConfig:
        assert self.kit is not None
        return self.kit

    @property
    def _channel(self) -> str:
        return self.transcript.origin.channel or self.run.channel

    def plan(self, call: ToolCall, asked: Json | None = None) -> None:
        plan = self.plans[call.id] = calls.plan(self.setup, self._kit, call, asked)
        self._emit("tool_call_start", _about(call))
        self._emit("tool_call", _about(call) | {"ToolArgs": call.arguments, "ParsedArgs": plan.shown})

    def check_output(self, text: str) -> None:
        self.outputs[text] = output.check_reply(self.transcript.origin.output_schema or {}, text)

    def ask_model(self) -> Save:
        kit, transcript = self._kit, self.transcript
        schema = transcript.origin.output_schema
        messages = transcript.messages_for_model(_preface(self._channel, self.run.kind))
        system = kit.system if schema is None else f"{kit.system}\n\n{output.instruction(schema)}".strip()
        if self._is_nearly_full(messages) and (older := compaction.older_part(transcript)):
            return self._compact(older)
        began = time.monotonic()
        try:
            reply = self._complete(Prompt(system, messages, kit.specs, self.run.id), self._progress())
        except ContextOverflow:
            if older := compaction.older_part(transcript):
                return self._compact(older)
            raise
        message = reply.message
        text, named_calls = scrub(message.text), self._named(message.calls)
        record = drop_empty(
            text=text,
            calls=[[call.id, call.name, call.arguments] for call in named_calls],
            reasoning=scrub(message.reasoning),
            opaque=message.opaque,
            usage=reply.usage.total_tokens and reply.usage.counts(),
            model=reply.model,
            ms=round((time.monotonic() - began) * 1000),
        )
        if message.reasoning:
            self._emit("reasoning_complete", {})
        self._emit("message_end", {"Content": text})
        if named_calls:
            self.plan(named_calls[0])
        elif schema is not None:
            self.check_output(text)
        last_seq = transcript.history[-1].seq

        def save(tx: Transaction, run: RunRow) -> None:
            if self.transcript.history[-1].seq == last_seq:
                run.record(tx, "reply", record)
                children.spend(tx, run, reply.usage)
                run.response = text or run.response

        return save

    def _is_nearly_full(self, messages: Sequence[Message]) -> bool:
        """Some servers drop what does not fit without a word, so an overflow cannot be waited for."""
        if not (window := self._kit.model.context_tokens):
            return False
        counted = tokens = self.transcript.prompt_tokens
        for message in reversed(messages):
            if counted and message.role == "assistant":
                break
            tokens += len(message.text) // 4
        return tokens > window * COMPACT_AT

    def _complete(self, prompt: Prompt, progress: Progress) -> Reply:
        setup, principal = self.setup, self.transcript.origin.principal
        self.model_stop.check()
        if setup.before_model:
            reason = setup.call_user_code(setup.before_model, self.run.view(), principal)
            if reason is False or (reason and isinstance(reason, str)):
                raise ModelError(reason or "before_model refused the model call.")
        reply = self._kit.model.complete(prompt, progress, self.model_stop)
        if setup.on_usage:
            try:
                setup.call_user_code(setup.on_usage, self.run.view(), principal, reply.usage)
            except Exception as error:  # the reply is paid for, and is worth more than its bill
                log.error("run=%s on_usage raised %s", self.run.id, safe_traceback(error))
        return reply

    def _progress(self) -> Progress:
        retries = 0

        def report(kind: str, text: str) -> None:
            nonlocal retries
            if kind == "text":
                self._emit("message_update", {"Chunk": scrub(text)})
            elif kind == "reasoning":
                self._emit("reasoning_delta", {"Delta": scrub(text)})
            else:
                retries += 1
                self._emit("retry", {"Attempt": retries, "Error": {"message": scrub(text)}})

        return report

    def _named(self, given: Sequence[ToolCall]) -> list[ToolCall]:
        """The calls, with IDs that any provider accepts and that no other call of the run has."""
        named: list[ToolCall] = []
        for call in given:
            is_taken = call.id in self.transcript.call_ids or any(call.id == each.id for each in named)
            is_usable = re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call.id) and not is_taken
            call_id = call.id if is_usable else f"call_{new_id()}"
            named.append(ToolCall(call_id, scrub(call.name), scrub(call.arguments)))
        return named

    def run_tool(self, execution: calls.Execution) -> Save:
        call, origin = execution.call, self.transcript.origin
        assert execution.plan.tool is not None
        channel = ChannelName(self._channel)
        channel.source = self.setup.sources.get(channel)
        channel.destination = replies.destination(self.run.reply_to[0]) if self.run.reply_to else None
        context = ToolContext(
            run_id=self.run.id,
            address=self.run.address,
            channel=channel,
            principal=origin.principal,
            approved_by=execution.approved_by,
            task_id=origin.task_id,
            idempotency_key=execution.idempotency_key,
            _stop=self.tool_stop,
        )
        about = _about(call) | {"ToolArgs": call.arguments}
        self._emit("tool_execution_start", about)
        result = run_tool(execution.plan.tool, context, execution.plan.arguments, self.setup.app_context)
        result = capped(result, self._kit.limits.result_bytes)
        self._emit(
            "tool_result", about | {"Result": result.text, "IsError": result.is_error, "Metadata": None}
        )
        if len(self.transcript.open_calls) > 1:
            self.plan(self.transcript.open_calls[1].call)

        def save(tx: Transaction, run: RunRow) -> None:
            if self.transcript.open_calls and self.transcript.open_calls[0].call.id == call.id:
                calls.save_result(tx, run, call, result)

        return save

    def prepare_message(self) -> Save:
        """Fetch what a channel left until after its acknowledgement, and fill the workspace."""
        seq, data = next(iter(self.transcript.unprepared.items()))
        fetched = Fetched()
        if "fetch" in data and (source := self.setup.sources.get(data["channel"])):
            try:
                fetched = source.fetch(data["fetch"], self.model_stop)
            except Exception as error:
                log.warning("run=%s could not fetch for a message: %s", self.run.id, describe(error))
                fetched = Fetched(notes=["What came with this message could not be fetched."])
        notes = list(fetched.notes)
        sent = [file for message in self.transcript.history if message.seq == seq for file in message.files]
        if workspaces := self.setup.workspaces:
            for file in [*sent, *fetched.files]:
                try:
                    notes.append(f"Saved in the workspace as {workspaces.receive(self.run.id, file)}")
                except (OSError, BonnieError) as error:
                    notes.append(f"{file.filename} could not be put in the workspace: {describe(error)}")

        def save(tx: Transaction, run: RunRow) -> None:
            if seq in self.transcript.unprepared:
                files = attachments.store(tx, run.id, fetched.files)
                context, scrubbed = list(map(scrub, fetched.context)), list(map(scrub, notes))
                run.record(
                    tx, "prepared", drop_empty(message=seq, context=context, files=files, notes=scrubbed)
                )

        return save

    def compact_on_request(self) -> Save:
        history = self.transcript.history
        save_summary = self._compact(history) if any(message.seq for message in history) else None

        def save(tx: Transaction, run: RunRow) -> None:
            if save_summary:
                save_summary(tx, run)
            lifecycle.end_compaction(tx, run)

        return save

    def _compact(self, older: Sequence[Message]) -> Save:
        spent = Usage()

        def ask(text: str) -> str:
            nonlocal spent
            prompt = Prompt(compaction.INSTRUCTIONS, [Message("user", text)], run_id=self.run.id)
            reply = self._complete(prompt, lambda kind, text: None)
            spent += reply.usage
            return scrub(reply.message.text)

        summary = compaction.summarise(older, ask)
        record = {"summary": summary, "through": older[-1].seq, "usage": spent.counts()}
        self._emit(
            "compaction",
            {
                "Summary": summary,
                "OriginalTokens": sum(len(message.text) for message in older) // 4,
                "CompactedTokens": len(summary) // 4,
                "MessagesRemoved": len(older),
                "ReadFiles": [],
                "ModifiedFiles": [],
            },
        )

        def save(tx: Transaction, run: RunRow) -> None:
            run.record(tx, "compaction", record)
            children.spend(tx, run, spent)

        return save

    def _emit(self, event_type: str, data: Json) -> None:
        self.bus.emit(self.run.id, self.run.turn_id, self.run.seq, event_type, data)


@lru_cache(maxsize=256)
def _preface(channel: str, kind: str) -> Message:
    of_kind = f", in a conversation of kind {kind}" if kind else ""
    return Message("user", f"[context] This conversation is on the {channel} channel{of_kind}.")


def _about(call: ToolCall) -> Json:
    return {"ToolCallID": call.id, "ToolName": call.name, "ToolKind": _TOOL_KINDS.get(call.name, "execute")}
