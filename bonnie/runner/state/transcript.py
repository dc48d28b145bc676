"""A run's records, folded into its history and the place that its turn has reached."""

from collections import deque
from dataclasses import dataclass, field, replace

from bonnie.runner.state import questions
from bonnie.store import attachments
from bonnie.store.transaction import ReadTransaction, Record
from bonnie.values import File, Json, Message, Principal, ToolCall


@dataclass
class OpenCall:
    """A call without a result. Only the first of a step can have begun."""

    call: ToolCall
    reply_seq: int
    started: Json | None = None  # the `started` record, if it has one
    question: Json | None = None  # the last one asked about it
    decision: Json | None = None  # the `resume` record that answered it, until that is used
    questions_asked: int = 0
    notes: str = ""  # from its approvers; the model reads them after the result

    @property
    def asked(self) -> Json | None:
        """The arguments that a person was shown, if any were."""
        return self.question.get("arguments") if self.question and "child" not in self.question else None


@dataclass
class Origin:
    """What a message gives its turn, and what each answer's turn inherits."""

    principal: Principal
    channel: str = ""
    task_id: str = ""
    output_schema: Json | None = None
    speakers: set[str] = field(default_factory=set)  # everyone whose words have led here
    contexts: dict[int, list[Message]] = field(default_factory=dict)  # by their message's seq
    first_seq: int = 0
    delegations: int = 0


class Transcript:
    """Brought up to date record by record, so that a step never reads the history again."""

    def __init__(self, run_id: str, *, compacted: bool = True) -> None:
        self.run_id = run_id
        self.seq = 0
        self.created_at = 0.0
        self.size = 0
        self.history: list[Message] = []  # what the model is sent, without the turn's context
        self.open_calls: deque[OpenCall] = deque()
        self.call_ids: set[str] = set()
        self.unprepared: dict[int, Json] = {}  # messages whose files and context are yet to be fetched
        self.origin = Origin(Principal.from_json(None))
        self.steps = 0
        self.repairs = 0
        self.prompt_tokens = 0
        self._compacted = compacted  # if not, it keeps what people said, as a snapshot shows it

    def catch_up(self, db: ReadTransaction, seq: int) -> None:
        if seq > self.seq:
            for record in db.records(self.run_id, self.seq):
                references = record.data.get("files")
                self._apply(record, attachments.load(db, self.run_id, references) if references else [])

    def _apply(self, record: Record, files: list[File]) -> None:
        self.seq, self.created_at = record.seq, self.created_at or record.time
        if apply := getattr(self, f"_on_{record.type}", None):
            apply(record, files)

    @property
    def final_reply(self) -> Message | None:
        """The assistant's answer, if that is where the history ends."""
        last = self.history[-1] if self.history else None
        return last if last and last.role == "assistant" and not last.calls else None

    def messages_for_model(self, preface: Message) -> list[Message]:
        """The history with the turn's context, each piece just ahead of the message that it came with."""
        start = len(self.history)
        while start and self.history[start - 1].seq >= self.origin.first_seq:
            start -= 1
        messages = [*self.history[:start], preface]
        waiting = deque(self.origin.contexts.items())
        for message in self.history[start:]:
            while waiting and waiting[0][0] <= message.seq:
                messages += waiting.popleft()[1]
            messages.append(message)
        for _, context in waiting:  # its message has been compacted away
            messages += context
        return messages

    def _add(self, message: Message) -> None:
        self.history.append(message)
        self.size += 200 + len(message.text) + sum(len(file.data) for file in message.files)

    def _on_turn(self, record: Record, files: list[File]) -> None:
        cause = record.data.get("cause", "message")
        if cause == "message":
            self.origin = Origin(
                Principal.from_json(record.data.get("principal")),
                record.data.get("channel", ""),
                record.data.get("task_id", ""),
                record.data.get("output_schema"),
                first_seq=record.seq,
            )
            self.origin.speakers.update([self.origin.principal.name, *record.data.get("requesters", ())])
        if cause != "recovery":
            self.steps = self.repairs = 0

    def _on_message(self, record: Record, files: list[File]) -> None:
        data = record.data
        if self._compacted and "speaker" in data:
            self._add(Message("user", f"[speaker] {data['speaker']}", seq=record.seq))
        self._add(Message("user", data.get("text", ""), files=files, seq=record.seq))
        self._add_context(record.seq, data)
        if "by" in data:
            self.origin.speakers.add(data["by"])
        if files or "fetch" in data:
            self.unprepared[record.seq] = data
        self.repairs += data.get("repair", 0)

    def _add_context(self, seq: int, data: Json) -> None:
        lines = [Message("user", f"[context] {text}") for text in data.get("context", ()) if text.strip()]
        if seq >= self.origin.first_seq:
            self.origin.contexts.setdefault(seq, []).extend(lines)

    def _on_prepared(self, record: Record, files: list[File]) -> None:
        seq = record.data["message"]
        self.unprepared.pop(seq, None)
        self._add_context(seq, record.data)
        for at in reversed(range(len(self.history))):
            if (message := self.history[at]).seq == seq:
                notes = [f"[attachment] {note}" for note in record.data.get("notes", ())]
                text = "\n\n".join(filter(None, [message.text, *notes]))
                self.history[at] = replace(message, text=text, files=[*message.files, *files], encoded={})
                self.size += sum(len(file.data) for file in files)
                return

    def _on_reply(self, record: Record, files: list[File]) -> None:
        data = record.data
        calls = [ToolCall(*call) for call in data.get("calls", ())]
        self._add(
            Message(
                "assistant",
                data.get("text", ""),
                calls,
                reasoning=data.get("reasoning", ""),
                opaque=data.get("opaque"),
                seq=record.seq,
            )
        )
        self.open_calls = deque(OpenCall(call, record.seq) for call in calls)
        self.call_ids.update(call.id for call in calls)
        self.steps += 1
        self.prompt_tokens = sum(data.get("usage", ())[:2])

    def _on_started(self, record: Record, files: list[File]) -> None:
        head = self.open_calls[0]
        head.started, head.decision = record.data, None
        self.origin.delegations += "child" in record.data

    def _on_suspend(self, record: Record, files: list[File]) -> None:
        head = self.open_calls[0]
        head.question, head.decision = record.data, None
        head.questions_asked += 1

    def _on_resume(self, record: Record, files: list[File]) -> None:
        head = self.open_calls[0]
        head.decision = record.data
        if "tool" in (head.question or {}):
            head.notes += questions.note(record.data)
        if record.data["verdict"] == "answered":  # free text, which can carry a request as a steer can
            self.origin.speakers.add(Principal.from_json(record.data.get("by")).name)

    def _on_result(self, record: Record, files: list[File]) -> None:
        data = record.data
        notes = self.open_calls.popleft().notes
        self._add(
            Message(
                "tool",
                data.get("text", "") + notes,
                call_id=data["call"],
                is_error=data.get("error", False),
                files=files,
                seq=record.seq,
            )
        )

    def _on_clear(self, record: Record, files: list[File]) -> None:
        self.history, self.unprepared, self.size, self.prompt_tokens = [], {}, 0, 0

    def _on_compaction(self, record: Record, files: list[File]) -> None:
        if not self._compacted:
            return
        kept = [message for message in self.history if message.seq > record.data["through"]]
        self.history, self.size, self.prompt_tokens = [], 0, 0
        for message in [Message("user", f"[summary] {record.data['summary']}"), *kept]:
            self._add(message)


def open_calls(db: ReadTransaction, run_id: str, seq: int) -> deque[OpenCall]:
    """The run's calls without a result, from its last step alone."""
    last_step = Transcript(run_id, compacted=False)
    last_step.seq = (db.last_seq(run_id, "reply") or seq + 1) - 1
    last_step.catch_up(db, seq)
    return last_step.open_calls
