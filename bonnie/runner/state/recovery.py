"""What a new owner does with unfinished turns, and what a stopping one leaves behind."""

import time

from bonnie.runner.state import lifecycle
from bonnie.store import runs
from bonnie.store.runs import RunRow
from bonnie.store.transaction import ReadTransaction, Transaction
from bonnie.values import new_id

MAX_ATTEMPTS = 3
_OWNED = "owned"  # a fact that stays true if its owner dies


def take_over(tx: Transaction, pool_size: int) -> None:
    """Mark the turns that the last owner may have died of, and hold those that a broker redelivers."""
    ready = "job IS NOT NULL AND job IN ('turn', 'compact')"
    died_alone = runs.select(tx, f"{ready} AND attempts >= ?", (MAX_ATTEMPTS,))
    if (width := tx.get_meta(_OWNED)) and not died_alone:
        # Apart from earlier suspects, turns start oldest first: only a poolful can have been running.
        for run in runs.select(tx, f"{ready} AND attempts = 0 ORDER BY ready_at LIMIT ?", (width,)):
            if run.state != "interrupted":
                run.attempts = 1
    for run in runs.select(tx, "job IS NOT NULL AND from_broker"):
        for each in with_awaited(tx, run):
            hold(tx, each)
    tx.set_meta(_OWNED, pool_size)


def hand_over(tx: Transaction) -> None:
    tx.set_meta(_OWNED, 0)


def hold(tx: Transaction, run: RunRow) -> None:
    """Set a broker's turn aside, since another agent may have its task by now."""
    root = run
    while root.awaited and root.parent_id and (parent := runs.find(tx, root.parent_id)):
        root = parent
    if run.job in ("turn", "children") and root.from_broker and not run.cancelling:
        run.job, run.ready_at = "broker", tx.now


def with_awaited(db: ReadTransaction, run: RunRow) -> list[RunRow]:
    """The run, and then the children below it that are part of its turn."""
    below = (each for child in runs.children(db, run) if child.awaited for each in with_awaited(db, child))
    return [run, *below]


def release(tx: Transaction, run: RunRow) -> None:
    """Let a held turn go on, now that its broker has delivered it here again."""
    for each in with_awaited(tx, run):
        if each.job == "broker":
            each.make_ready(tx)


def unreleased(db: ReadTransaction, seconds: float) -> list[RunRow]:
    return runs.select(db, "job IS NOT NULL AND job = 'broker' AND ready_at <= ?", (time.time() - seconds,))


def fail_unreleased(tx: Transaction, seconds: float) -> None:
    # Parents first: a failure cancels the children.
    for run in sorted(unreleased(tx, seconds), key=lambda run: run.number):
        reason = f"The task was not redelivered to this agent within {seconds:g} seconds."
        if run.job == "broker":
            lifecycle.fail(tx, run, reason)


def begin_attempt(tx: Transaction, run: RunRow) -> str:
    """Count and begin the resumed turn, or say why it must fail."""
    if run.attempts >= MAX_ATTEMPTS:
        return f"The server died {MAX_ATTEMPTS} times while running this turn, so it is not tried again."
    if run.attempts:
        run.attempts += 1
    if run.job == "turn":
        run.turn_id = new_id()
        run.record(tx, "turn", {"cause": "recovery"})
        run.set_state(tx, "running")
    return ""


def interrupt(tx: Transaction, run: RunRow, *, counted: bool) -> None:
    """Leave the job to the next owner. A clean stop is not held against it."""
    if counted and run.attempts > 1:
        run.attempts -= 1
    if run.state == "running":
        run.set_state(tx, "interrupted")
    tx.notify(run.id, "0")
