"""The turn loop. It reads each move from the records, so recovery is the ordinary path."""

import logging
import time
from collections.abc import Callable
from functools import partial

from bonnie.errors import BonnieError, JournalUnavailable, TurnStopped
from bonnie.journal import Journal
from bonnie.redaction import describe, safe_traceback, scrub
from bonnie.runner.config import RunnerConfig
from bonnie.runner.events.bus import EventBus
from bonnie.runner.state import children, lifecycle, recovery
from bonnie.runner.state.transcript import Transcript
from bonnie.runner.turn import calls, output
from bonnie.runner.turn.moves import Moves, Save
from bonnie.store import inbox, runs
from bonnie.store.runs import RunRow
from bonnie.store.transaction import Transaction
from bonnie.values import Message, Usage

log = logging.getLogger("bonnie")

# Does the slow part of a move, outside any transaction, and returns what saves its outcome.
Move = Callable[[], Save | None]

LAST_TRIES_SECONDS = 3  # how long a stopping process goes on trying to save a step


class Turn:
    """One run's job on one thread: until the turn ends, parks, waits for children or is interrupted."""

    def __init__(self, journal: Journal, bus: EventBus, setup: RunnerConfig, transcript: Transcript) -> None:
        self.journal = journal
        self.moves = Moves(bus, setup, transcript)
        self.run_id = transcript.run_id
        self.deadline = float("inf")
        self._began = time.monotonic()
        self._cancelled_turns: set[str] = set()
        self._timed_out = False
        self._holds = False
        self._interrupted_at: float | None = None
        self._needs_recovery = False
        self._is_set_aside = False

    def cancel(self, turn_id: str) -> None:
        self._cancelled_turns.add(turn_id)
        if turn_id == self.moves.run.turn_id:
            self.moves.stop_all()

    def time_out(self) -> None:
        self._timed_out = True
        self.moves.stop_all()

    def interrupt(self, *, hold: bool = False) -> None:
        """A model call is dropped, and a tool may finish. With `hold`, it then waits for its broker."""
        self._holds |= hold
        self._interrupted_at = time.monotonic()
        self.moves.model_stop.set()

    def work(self, *, only_to_cancel: bool = False) -> None:
        move = self._first_move(only_to_cancel)
        while move is not None:
            move = self._commit(self._attempt(move))
        self._log()

    def _first_move(self, only_to_cancel: bool) -> Move | None:
        moves = self.moves
        with self.journal.read() as db:
            run = runs.find(db, self.run_id)
            if run is None or run.job not in runs.READY_JOBS or (only_to_cancel and not run.cancelling):
                return None
            self._transcript_of(run).catch_up(db, run.seq)
            is_steered = bool(inbox.steers(db, run))
        self._adopt(run)
        self._needs_recovery = bool(run.attempts) or (run.job == "turn" and run.state == "interrupted")
        if self._needs_recovery or run.cancelling:
            # The attempt is counted before any of the host's code runs.
            return self._commit(None)
        if (failure := self._attempt(self._equip)) or is_steered or run.job != "turn":
            return self._commit(failure)
        # A fresh turn has nothing to save before its first model call.
        transcript = moves.transcript
        if transcript.steps or transcript.open_calls or transcript.unprepared or self._exhausted(run):
            return self._commit(None)
        return moves.ask_model

    def _transcript_of(self, run: RunRow) -> Transcript:
        if self.moves.transcript.created_at != run.created_at:  # deleted, and begun again under its ID
            self.moves.transcript = Transcript(run.id)
        return self.moves.transcript

    def _adopt(self, run: RunRow) -> None:
        self.moves.run = run
        if run.job == "turn" and run.turn_id in self._cancelled_turns:
            self.moves.stop_all()

    def _equip(self) -> None:
        self.deadline = time.monotonic() + self.moves.equip().limits.seconds

    def _attempt(self, move: Move) -> Save | None:
        try:
            return move()
        except TurnStopped:
            return None
        except BonnieError as error:
            return partial(self._fail, scrub(str(error)))
        except BaseException as error:
            log.error("run=%s failed on %s", self.run_id, safe_traceback(error))
            return partial(self._fail, f"The agent's code raised {describe(error)}")

    def _fail(self, reason: str, tx: Transaction, run: RunRow) -> None:
        if run.job == "compact":
            lifecycle.end_compaction(tx, run, reason)
        elif not run.cancelling:
            lifecycle.fail(tx, run, reason)

    def _commit(self, save: Save | None) -> Move | None:
        """Save a move's outcome and choose the next, in one transaction. Outlasts a failing journal."""
        pause = 0.05
        while True:
            before = self.moves.run
            try:
                with self.journal.transaction() as tx:
                    move = self._step(tx, save)
                self._needs_recovery = False
                return move
            except JournalUnavailable as error:
                if pause == 0.05:
                    log.warning("run=%s waits for the journal: %s", self.run_id, error)
                if self._interrupted_at and time.monotonic() > self._interrupted_at + LAST_TRIES_SECONDS:
                    raise
            except Exception as error:
                if isinstance(save, partial) and save.func == self._fail:
                    raise
                log.error("run=%s could not save a step: %s", self.run_id, safe_traceback(error))
                save = partial(self._fail, f"A step could not be saved: {describe(error)}")
            self.moves.run, self.moves.transcript = before, Transcript(self.run_id)
            time.sleep(pause := min(pause * 2, 1))

    def _step(self, tx: Transaction, save: Save | None) -> Move | None:
        moves, job = self.moves, self.moves.run.job
        self._is_set_aside = False
        run = runs.find(tx, self.run_id)
        if run is None or (run.turn_id, run.job) != (moves.run.turn_id, job):
            return None  # it was reset or deleted meanwhile
        moves.transcript.catch_up(tx, run.seq)
        resumes = self._needs_recovery and not run.cancelling and not self._interrupted_at
        if resumes and (reason := recovery.begin_attempt(tx, run)):
            save = partial(self._fail, reason)
        self._adopt(run)
        turn_id, ready_at = run.turn_id, run.ready_at
        if save is not None:
            save(tx, run)
        while (run.turn_id, run.job, run.ready_at) == (turn_id, job, ready_at) and not self._is_set_aside:
            moves.transcript.catch_up(tx, run.seq)
            if move := self._next(tx, run):
                moves.transcript.catch_up(tx, run.seq)
                return move
        return None

    def _next(self, tx: Transaction, run: RunRow) -> Move | None:
        """The next slow move, or None after a change that calls for another look."""
        moves, transcript = self.moves, self.moves.transcript
        if run.cancelling:
            lifecycle.close_cancelled(tx, run)
        elif run.job == "turn" and moves.kit and not transcript.open_calls and transcript.final_reply:
            return self._finish(tx, run, transcript.final_reply)
        elif self._timed_out and moves.kit:
            self._fail(f"The turn reached its limit of {moves.kit.limits.seconds:g} seconds.", tx, run)
        elif self._interrupted_at:
            recovery.interrupt(tx, run, counted=not self._needs_recovery)
            if self._holds:
                recovery.hold(tx, run)
            self._is_set_aside = True
        elif moves.kit is None:
            return self._equip
        elif run.job == "compact" and moves.model_stop.is_set():
            # It was meant for the turn or compaction before, which had the same turn ID. Begin afresh.
            run.make_ready(tx, "compact")
            self._is_set_aside = True
        elif run.job == "compact":
            return moves.compact_on_request
        elif transcript.open_calls:
            head = transcript.open_calls[0]
            if (plan := moves.plans.get(head.call.id)) is None:
                return partial(moves.plan, head.call, head.asked)
            if execution := calls.Caller(tx, run, transcript, moves.kit, plan).advance():
                return partial(moves.run_tool, execution)
        elif reason := self._exhausted(run):
            lifecycle.fail(tx, run, reason)
        elif not self._take_steers(tx, run):
            return moves.prepare_message if transcript.unprepared else moves.ask_model
        return None

    def _finish(self, tx: Transaction, run: RunRow, reply: Message) -> Move | None:
        moves = self.moves
        assert moves.kit is not None
        # At a limit, a late steer is left to start the next turn, and this one keeps its answer.
        if not self._timed_out and not self._exhausted(run) and self._take_steers(tx, run):
            return None
        checked = output.Checked()
        if moves.transcript.origin.output_schema is not None:
            if reply.text not in moves.outputs:
                return partial(moves.check_output, reply.text)
            checked = moves.outputs[reply.text]
        awaited = [child for child in runs.children(tx, run) if child.awaited]
        if failed := next(filter(children.failure, awaited), None):
            lifecycle.fail(tx, run, f"The child run {failed.child_key} {children.failure(failed)}")
        elif checked.problem and moves.transcript.repairs >= moves.kit.limits.repairs:
            lifecycle.fail(tx, run, f"The reply does not fit output_schema: {checked.problem}")
        elif checked.problem:
            text = (
                f"[output_schema] That reply does not fit: {checked.problem}. Send only the corrected JSON."
            )
            run.record(tx, "message", {"text": text, "repair": 1})
        elif any(map(children.is_busy, awaited)):
            run.job, run.attempts = "children", 0
        else:
            lifecycle.complete(tx, run, reply.seq, reply.text, checked.value)
        return None

    def _take_steers(self, tx: Transaction, run: RunRow) -> bool:
        """One caller's words must not use another's tools or budget."""
        moves = self.moves
        only_from = moves.transcript.origin.principal if moves.setup.differs_by_caller else None
        return lifecycle.take_steers(tx, run, only_from)

    def _exhausted(self, run: RunRow) -> str:
        assert self.moves.kit is not None
        limits = self.moves.kit.limits
        if self.moves.transcript.steps >= limits.steps:
            return f"The turn reached its limit of {limits.steps} steps."
        for what, cap, usage in (
            ("turn", limits.turn_tokens, run.usage),
            ("run", limits.run_tokens, run.total_usage),
        ):
            if cap is not None and Usage(*usage or ()).total_tokens >= cap:
                return f"The {what} reached its limit of {cap} tokens."
        return ""

    def _log(self) -> None:
        if not log.isEnabledFor(logging.INFO) or not (ending := self.moves.run.last_ending):
            return
        usage = Usage(*ending.get("usage", ()))
        fields = {
            "run": self.run_id,
            "turn": ending["turn_id"],
            "channel": self.moves.run.channel,
            "state": ending["state"],
            "steps": self.moves.transcript.steps,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "seconds": round(time.monotonic() - self._began, 3),
        }
        log.info(" ".join(f"{name}={value}" for name, value in fields.items()), extra={"fields": fields})
