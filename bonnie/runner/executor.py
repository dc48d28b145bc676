"""The owner's thread pool: which runs execute now. A run is on at most one thread."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from bonnie.errors import JournalUnavailable
from bonnie.journal import Journal
from bonnie.redaction import safe_traceback
from bonnie.runner.config import RunnerConfig
from bonnie.runner.events.bus import EventBus
from bonnie.runner.state import admission, children, lifecycle, recovery
from bonnie.runner.state.transcript import Transcript
from bonnie.runner.turn.loop import Turn
from bonnie.store import runs
from bonnie.threads import NoThread, Workers

log = logging.getLogger("bonnie")

CACHED_BYTES = 16 * 1024 * 1024  # of idle runs' histories; a parked run's is never kept
CACHED_RUNS = 256


class Executor:
    def __init__(self, journal: Journal, bus: EventBus, setup: RunnerConfig) -> None:
        self._journal, self._bus, self._setup = journal, bus, setup
        self._workers = Workers("turn")
        self._changed = threading.Condition()
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._active: dict[str, Turn] = {}  # an entry is the run's lock
        self._suspects: dict[str, int] = {}  # attempts so far of the runs that a process died under
        self._cache: OrderedDict[str, Transcript] = OrderedDict()
        self._cached_bytes = 0
        self.is_stopping = False
        self._forget: list[Callable[[], None]] = []
        self.only: frozenset[str] | None = None  # if set, only these runs and their children execute

    def start(self) -> None:
        with self._journal.transaction() as tx:
            recovery.take_over(tx, self._setup.limits.turns)
            held = runs.select(tx, "job IS NOT NULL AND attempts > 0 ORDER BY attempts, ready_at")
        self._suspects = {run.id: run.attempts for run in held}
        self._forget = [
            self._bus.listen(runs.WORK_TOPIC, self._offer),
            self._bus.listen(lifecycle.CANCEL_TOPIC, lambda ids: self._cancel(*ids.split(" "))),
        ]

    def poll(self) -> None:
        """Find work that no ring told of, and approvals that have expired."""
        hold_seconds = self._setup.redelivery_seconds
        with self._journal.read() as db:
            ready = runs.ready(db)
            has_expired = bool(runs.expired(db, time.time()) or recovery.unreleased(db, hold_seconds))
        for run_id, turn_id, cancelling in ready:
            if cancelling:
                self._cancel(run_id, turn_id)
            elif run_id not in self._active and run_id not in self._waiting:
                self._offer(run_id)
        with self._changed:
            self._dispatch()
        if has_expired:
            with self._journal.transaction() as tx:
                admission.reject_expired(tx)
                recovery.fail_unreleased(tx, hold_seconds)

    def enforce_deadlines(self) -> None:
        now = time.monotonic()
        for turn in list(self._active.values()):
            if turn.deadline < now:
                turn.time_out()

    def is_executing(self, run_id: str) -> bool:
        return run_id in self._active

    def executing(self) -> list[runs.RunRow]:
        """The runs that are on a thread, each as its last step left it."""
        return [turn.moves.run for turn in list(self._active.values())]

    def hold(self, run_id: str) -> None:
        """Stop a broker's turn and its subagents at their next steps, until they are released."""
        with self._journal.transaction() as tx:
            tree = recovery.with_awaited(tx, run) if (run := runs.find(tx, run_id)) else []
            for each in tree:
                if each.job == "children":
                    recovery.hold(tx, each)
        for each in tree:
            self._hold_turn(each.id)

    def _hold_turn(self, run_id: str) -> None:
        with self._changed:
            if (turn := self._active.get(run_id)) is None and not self.is_stopping:
                turn = self._turn_for(run_id)
                turn.interrupt(hold=True)
                return self._launch(turn)
        if turn is not None:
            turn.interrupt(hold=True)
        return None

    def interrupt(self) -> None:
        """Start nothing more, and have each turn stop at its next step."""
        with self._changed:
            self.is_stopping = True
            turns = list(self._active.values())
        for turn in turns:
            turn.interrupt()

    def join(self) -> None:
        """Wait for the tools that are running, then record a clean end."""
        with self._changed:
            self._changed.wait_for(lambda: not self._active)
        for forget in self._forget:
            forget()
        with self._journal.transaction() as tx:
            recovery.hand_over(tx)

    def _offer(self, run_id: str) -> None:
        if self._is_mine(run_id):
            with self._changed:
                self._waiting[run_id] = None
                self._dispatch()

    def _is_mine(self, run_id: str) -> bool:
        if (only := self.only) is None or run_id in only:
            return True
        try:
            with self._journal.read() as db:
                run = runs.find(db, run_id)
                return run is not None and not only.isdisjoint(children.ancestors(db, run))
        except JournalUnavailable:
            return False

    def _cancel(self, run_id: str, turn_id: str) -> None:
        if not self._is_mine(run_id):
            return
        with self._changed:
            turn = self._active.get(run_id)
            if turn is None and not self.is_stopping:
                # Closing it is quick, so it does not queue for a place.
                self._launch(self._turn_for(run_id), only_to_cancel=True)
                return
        if turn is not None:
            turn.cancel(turn_id)

    def _dispatch(self) -> None:
        while not self.is_stopping and len(self._active) < self._setup.limits.turns:
            if (run_id := self._next()) is None:
                return
            del self._waiting[run_id]
            self._launch(self._turn_for(run_id))
            if run_id not in self._active:
                return

    def _next(self) -> str | None:
        """Suspects go one at a time, and a last attempt goes alone, so that blame falls rightly."""
        if self._suspects:
            running = [run_id for run_id in self._active if run_id in self._suspects]
            suspect = next(iter(running or (each for each in self._suspects if each in self._waiting)), None)
            if suspect is not None and self._suspects[suspect] == recovery.MAX_ATTEMPTS - 1:
                return None if self._active else suspect
            if suspect is not None and not running:
                return suspect
        free = (each for each in self._waiting if each not in self._active and each not in self._suspects)
        return next(free, None)

    def _turn_for(self, run_id: str) -> Turn:
        if (transcript := self._cache.pop(run_id, None)) is not None:
            self._cached_bytes -= transcript.size
        return Turn(self._journal, self._bus, self._setup, transcript or Transcript(run_id))

    def _launch(self, turn: Turn, *, only_to_cancel: bool = False) -> None:
        self._active[turn.run_id] = turn
        try:
            self._workers.run(partial(self._work, turn, only_to_cancel))
        except NoThread:
            del self._active[turn.run_id]  # the poll offers it again

    def _work(self, turn: Turn, only_to_cancel: bool) -> None:
        has_ended = False
        try:
            turn.work(only_to_cancel=only_to_cancel)
            has_ended = True
        except JournalUnavailable:
            time.sleep(0.1)  # the poll offers it again
        except Exception as error:
            log.error("run=%s stopped on %s", turn.run_id, safe_traceback(error))
        finally:
            with self._changed:
                del self._active[turn.run_id]
                if has_ended and turn.moves.run.job != "broker":
                    self._suspects.pop(turn.run_id, None)
                    self._keep(turn)
                self._dispatch()
                self._changed.notify_all()

    def _keep(self, turn: Turn) -> None:
        transcript = turn.moves.transcript
        if turn.moves.run.state not in ("completed", "running") or turn.moves.run.job == "children":
            return
        self._cache[turn.run_id] = transcript
        self._cached_bytes += transcript.size
        while len(self._cache) > CACHED_RUNS or (self._cached_bytes > CACHED_BYTES and len(self._cache) > 1):
            self._cached_bytes -= self._cache.popitem(last=False)[1].size
