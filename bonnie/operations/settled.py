"""What became of a question: its verdict, who gave it, and how the call then went."""

from dataclasses import dataclass

from bonnie.store.records import read_records
from bonnie.store.transaction import ReadTransaction
from bonnie.values import Json, Principal

_RECORDS_AHEAD = 50


@dataclass
class Settled:
    question: Json
    verdict: str = "withdrawn"
    by: str = ""
    text: str = ""
    outcome: str = ""  # of a call that was let run: running, done or failed
    result: str = ""


def settled(db: ReadTransaction, run_id: str, seq: int) -> Settled | None:
    """For a question that is no longer open, by the position of the record that asked it."""
    records = read_records(db, run_id, seq - 1, seq + _RECORDS_AHEAD)
    if not records or records[0].type != "suspend":
        return None
    found = Settled(records[0].data)
    for record in records[1:]:
        data = record.data
        if record.type == "resume":
            found.verdict, found.text = data["verdict"], data.get("text", "")
            found.by = Principal.from_json(data["by"]).name if "by" in data else ""
            # A subagent's call has its result in the subagent's run.
            if found.verdict not in ("approved", "again") or "child" in found.question:
                break
            found.outcome = "running" if "tool" in found.question else ""
        elif record.type == "result":
            if found.outcome:
                found.outcome, found.result = "failed" if data.get("error") else "done", data.get("text", "")
            break
        elif record.type == "suspend":
            found.outcome = ""
            break
    return found
