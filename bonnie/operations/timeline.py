"""A run's records as a person reads them: what was said, each call with its result, and the timings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bonnie.store.transaction import ReadTransaction, Record
from bonnie.values import Json, Principal, Usage

_NOTED_STATES = ("failed", "cancelled", "interrupted", "retired")


@dataclass
class Call:
    name: str
    arguments: str  # JSON text, as the model wrote it; not always valid
    state: str = "pending"  # then waiting, running, done or failed
    result: str = ""
    started_at: float | None = None
    seconds: float | None = None
    child_id: str = ""
    verdicts: list[tuple[str, str]] = field(default_factory=list)  # each with who gave it, if anyone


@dataclass
class Item:
    """`kind` is message or reply; or for a note, failed, cancelled, interrupted, retired, recovery,
    clear or compaction."""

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
    records = db.records(run_id, max(until - size, 0), until)
    if until <= size:
        return items(records), 0
    # No call is parted from its result, nor a message from its sender.
    start = next((at for at, record in enumerate(records) if _begins_a_step(record)), 0)
    return items(records[start:]), until - size + start


def _begins_a_step(record: Record) -> bool:
    return record.type == "reply" or (record.type == "turn" and "cause" not in record.data)


def items(records: Sequence[Record]) -> list[Item]:
    found: list[Item] = []
    open_calls: list[Call] = []
    sender = ""
    for record in records:
        data, item = record.data, Item(record.seq, record.time, record.turn_id, record.type)
        if record.type == "turn" and "cause" not in data:
            sender = Principal.from_json(data.get("principal")).name
        elif record.type == "turn" and data["cause"] == "recovery":
            item.kind = "recovery"
            found.append(item)
        elif record.type == "message":
            item.text, item.context, item.files = data.get("text", ""), data.get("context", ()), _names(data)
            item.author = "output_schema" if "repair" in data else data.get("by", sender)
            found.append(item)
        elif record.type == "prepared":
            for message in (each for each in found if each.seq == data["message"]):
                message.context = [*message.context, *data.get("context", ()), *data.get("notes", ())]
                message.files = [*message.files, *_names(data)]
        elif record.type == "reply":
            item.text, item.reasoning = data.get("text", ""), data.get("reasoning", "")
            item.author, item.seconds = data.get("model", ""), data.get("ms", 0) / 1000
            item.usage = Usage(*data.get("usage", ()))
            item.calls = [Call(name, arguments) for _, name, arguments in data.get("calls", ())]
            open_calls = list(item.calls)
            found.append(item)
        elif record.type == "state" and data["state"] in _NOTED_STATES:
            item.kind, item.text = data["state"], data.get("error") or data.get("reason", "")
            found.append(item)
        elif record.type in ("clear", "compaction"):
            item.text = data.get("summary", "")
            found.append(item)
        elif open_calls:
            _advance(open_calls, record)
    return found


def _advance(open_calls: list[Call], record: Record) -> None:
    """Calls run in order, so a record is always about the first that has no result."""
    call, data = open_calls[0], record.data
    if record.type == "started":
        call.state, call.started_at, call.child_id = "running", record.time, data.get("child", "")
    elif record.type == "suspend":
        call.state = "waiting"
    elif record.type == "resume":
        call.state = "running" if call.child_id else "pending"
        call.verdicts.append((data["verdict"], Principal.from_json(data["by"]).name if "by" in data else ""))
    elif record.type == "result":
        call.state, call.result = "failed" if data.get("error") else "done", data.get("text", "")
        call.seconds = None if call.started_at is None else record.time - call.started_at
        del open_calls[0]


def _names(data: Json) -> list[str]:
    return [file["filename"] for file in data.get("files", ())]
