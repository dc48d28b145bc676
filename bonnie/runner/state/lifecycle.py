"""How a run moves between states. Each function is part of a transaction, in any process."""

from typing import Any

from bonnie.runner.state import replies, transcript
from bonnie.runner.state.questions import Decision
from bonnie.store import inbox, outbox, runs
from bonnie.store.inbox import InputRow
from bonnie.store.runs import RunRow
from bonnie.store.transaction import Transaction
from bonnie.values import Cancellation, Json, Principal, drop_empty, new_id

CANCEL_TOPIC = "cancel"  # rung with "<run ID> <turn ID>"
ENDED_TOPIC = "ended"  # rung with the ID of a run whose turn has ended or parked

_INPUT_STATES = {"completed": "done", "waiting": "done", "failed": "failed", "cancelled": "aborted"}


def start_or_queue(tx: Transaction, run: RunRow, row: InputRow) -> None:
    """Save a new input: as work begun if the run is free, else in its queue."""
    if run.job is None and run.state != "waiting":
        start_input(tx, run, row)
    else:
        inbox.set_state(tx, row, "queued")
        if run.state == "waiting" and row.kind == "clear":
            _withdraw(tx, run)


def start_input(tx: Transaction, run: RunRow, row: InputRow) -> None:
    if row.kind == "clear":
        run.record(tx, "clear", {})
        run.response, run.output = "", None
        inbox.set_state(tx, row, "done", {"state": run.state})
        replies.queue_notice(tx, row, replies.CLEARED)
    elif row.kind == "compact":
        inbox.set_state(tx, row, "running")
        run.make_ready(tx, "compact")
    else:
        if row.body.get("submission") and run.state != "pending":
            run.set_state(tx, "pending")
        run.reply_to = None
        run.from_broker = row.body.get("from_broker", False)
        inherited = ("principal", "task_id", "output_schema", "requesters")
        origin = {key: row.body[key] for key in inherited if key in row.body}
        begin_turn(tx, run, origin | drop_empty(channel=row.channel != run.channel and row.channel))
        add_message(tx, run, row, row.body.get("text", ""))


def start_next_queued(tx: Transaction, run: RunRow) -> None:
    """Take up queued input, if the run is free."""
    while run.job is None and run.state != "waiting" and (row := inbox.next_queued(tx, run.id)):
        start_input(tx, run, row)


def begin_turn(tx: Transaction, run: RunRow, cause: Json) -> None:
    run.turn_id = new_id()
    run.error, run.output, run.usage, run.question, run.expires_at = "", None, None, None, None
    run.record(tx, "turn", cause)
    run.set_state(tx, "running")
    run.make_ready(tx)


def add_message(tx: Transaction, run: RunRow, row: InputRow, text: str, **extra: Any) -> None:
    """Put an input's words into the history. The turn now owes its sender the reply."""
    carried: Json = {
        key: row.body[key] for key in ("context", "speaker", "files", "fetch") if key in row.body
    }
    if "fetch" in carried:
        carried["channel"] = row.channel
    run.record(tx, "message", {"text": text, **carried, **extra})
    replies.add_reply_target(run, row)
    inbox.set_state(tx, row, "running")


def take_steers(tx: Transaction, run: RunRow, only_from: Principal | None) -> bool:
    """With `only_from`, another caller's steer waits for a turn of its own."""
    seq = run.seq
    for row in inbox.steers(tx, run):
        label = f"[bonnie submission {row.id}]\n" if row.body.get("submission") else ""
        sender = Principal.from_json(row.body.get("principal"))
        if only_from is None or sender.name == only_from.name:
            add_message(tx, run, row, label + row.body.get("text", ""), by=sender.name)
    return run.seq > seq


def complete(tx: Transaction, run: RunRow, reply_seq: int, text: str, output: Any = None) -> None:
    run.record(tx, "response", {"reply": reply_seq})
    run.output = output
    replies.send(tx, run, "reply", text)
    _close(tx, run, "completed", drop_empty(response=text) | ({} if output is None else {"output": output}))


def park(tx: Transaction, run: RunRow, question: Json, preamble: str = "") -> None:
    run.question = question = question | {"turn_id": run.turn_id, "asked_at": tx.now}
    run.expires_at = None if "child" in question else question.get("expires_at")
    run.record(tx, "suspend", question)
    replies.ask(tx, run, question, preamble)
    _close(tx, run, "waiting", drop_empty(question=question, response=preamble))
    if inbox.queued_clears(tx, run.id):
        _withdraw(tx, run)


def fail(tx: Transaction, run: RunRow, error: str) -> None:
    run.error = error
    _answer_open_calls(tx, run, "the turn failed")
    replies.send(tx, run, "failure", error)
    _close(tx, run, "failed", {"error": error})


def close_cancelled(tx: Transaction, run: RunRow) -> None:
    _answer_open_calls(tx, run, "the turn was cancelled")
    replies.queue_verdict(tx, run, "withdrawn")
    replies.send(tx, run, "notice", replies.CANCELLED)
    run.question = run.expires_at = None
    _close(tx, run, "cancelled", {})


def _close(tx: Transaction, run: RunRow, state: str, outcome: Json) -> None:
    run.set_state(tx, state, **drop_empty(error=outcome.get("error")))
    run.job, run.ready_at, run.cancelling, run.attempts, run.from_broker = None, None, False, 0, False
    run.last_ending = outcome = outcome | drop_empty(state=state, turn_id=run.turn_id, usage=run.usage)
    tx.notify(run.id, "0")
    for row in inbox.running(tx, run.id):
        inbox.set_state(tx, row, _INPUT_STATES[state], outcome)
    tx.notify(ENDED_TOPIC, run.id)
    if state != "waiting":
        for child in runs.children(tx, run):
            if child.awaited:
                child.awaited = False
                if state != "completed":
                    cancel(tx, child)
    start_next_queued(tx, run)
    _wake_parent(tx, run)


def end_compaction(tx: Transaction, run: RunRow, error: str = "") -> None:
    """Finish a compaction that was asked for. It is no turn, and leaves the run's state alone."""
    for row in inbox.running(tx, run.id):
        inbox.set_state(
            tx,
            row,
            "failed" if error else "done",
            drop_empty(state="failed" if error else run.state, error=error),
        )
        replies.queue_notice(
            tx, row, "The conversation could not be compacted." if error else replies.COMPACTED
        )
    run.job, run.ready_at, run.attempts = None, None, 0
    start_next_queued(tx, run)
    _wake_parent(tx, run)


def _answer_open_calls(tx: Transaction, run: RunRow, reason: str) -> None:
    """Every call gets a result, so that the saved history is valid for any provider."""
    for each in transcript.open_calls(tx, run.id, run.seq):
        text = f"No result, because {reason}. The call had begun, so its effect is unknown."
        if not each.started:
            text = f"Not run, because {reason}."
        run.record(tx, "result", {"call": each.call.id, "text": text, "error": True})


def resume(
    tx: Transaction, run: RunRow, decision: Decision, by: Principal | None, row: InputRow | None
) -> None:
    """Settle the open question. A child's question is settled in the child and in each run above it."""
    assert run.question is not None
    child_id = run.question.get("child")
    _leave_question(tx, run, decision, by)
    if row is not None:
        run.from_broker = row.body.get("from_broker", False)
        replies.add_reply_target(run, row, only_known=True)
        inbox.set_state(tx, row, "running")
    if child_id:
        resume(tx, runs.get(tx, child_id), decision, by, None)
    _wake_parent(tx, run, decision, by)


def _leave_question(tx: Transaction, run: RunRow, decision: Decision, by: Principal | None) -> None:
    replies.queue_verdict(tx, run, decision.verdict, by)
    run.record(tx, "resume", drop_empty(verdict=decision.verdict, text=decision.text, by=by and by.to_json()))
    begin_turn(tx, run, {"cause": "answer"})


def _wake_parent(
    tx: Transaction, child: RunRow, decision: Decision | None = None, by: Principal | None = None
) -> None:
    """Have the parent look at its children again, if it is waiting on this one."""
    if not child.awaited or not child.parent_id or not (parent := runs.find(tx, child.parent_id)):
        return
    if parent.question and parent.question.get("child") == child.id:
        _leave_question(tx, parent, decision or Decision("withdrawn", ""), by)
        _wake_parent(tx, parent, decision, by)
    elif parent.job == "children" and child.job is None:
        parent.make_ready(tx)


def cancel(tx: Transaction, run: RunRow, turn_id: str = "") -> Cancellation:
    """Ask the turn to stop. Queued input is kept."""
    if not run.in_turn and run.state != "waiting":
        return Cancellation("not_active", run.id, run.turn_id)
    if turn_id and turn_id != run.turn_id:
        return Cancellation("stale", run.id, run.turn_id)
    requested = Cancellation("requested", run.id, run.turn_id)
    if run.state != "running" or run.job != "turn":
        _withdraw(tx, run)
    elif not run.cancelling:
        # Its thread closes it, so that a tool that is running now still gets its result saved.
        run.record(tx, "cancel", {})
        run.cancelling = True
        tx.notify(CANCEL_TOPIC, f"{run.id} {run.turn_id}")
    return requested


def _withdraw(tx: Transaction, run: RunRow) -> None:
    run.record(tx, "cancel", {})
    close_cancelled(tx, run)


def abort(tx: Transaction, row: InputRow, reason: str) -> None:
    inbox.set_state(tx, row, "aborted", {"state": "cancelled", "error": reason})
    replies.queue_notice(tx, row, reason)
    tx.notify(ENDED_TOPIC, row.run_id)


def abort_queued(tx: Transaction, run: RunRow, reason: str) -> None:
    for row in inbox.unfinished(tx, run.id):
        if row.state == "queued" or row.kind == "compact":
            abort(tx, row, reason)
    if run.job == "compact":
        run.job = run.ready_at = None
        tx.notify(CANCEL_TOPIC, f"{run.id} {run.turn_id}")
        _wake_parent(tx, run)


def retire(tx: Transaction, run: RunRow, reason: str = "") -> None:
    """Close the run for good and free its address."""
    if run.state == "retired":
        return
    abort_queued(tx, run, replies.RESET)
    if run.in_turn or run.state == "waiting":
        tx.notify(CANCEL_TOPIC, f"{run.id} {run.turn_id}")
        _withdraw(tx, run)
    run.set_state(tx, "retired", **drop_empty(reason=reason))
    runs.unbind(tx, run.id)
    tx.notify(ENDED_TOPIC, run.id)
    _wake_parent(tx, run)


def move(tx: Transaction, channel: str, old_target: str, new_target: str) -> None:
    """Follow a conversation to its new place on a platform."""
    outbox.move(tx, channel, old_target, new_target)
    runs.rebind(tx, f"{channel}/{old_target}", f"{channel}/{new_target}")
