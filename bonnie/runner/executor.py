"""The thread pool that executes turns. A run is on at most one thread, which claims it in the journal."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from bonnie.errors import JournalUnavailable
from bonnie.journal import Journal, Member
from bonnie.redaction import safe_traceback
from bonnie.runner.config import RunnerConfig
from bonnie.runner.events.bus import EventBus
from bonnie.runner.run_queue import RunQueue
from bonnie.runner.state import children, lifecycle
from bonnie.runner.state.transcript import Transcript
from bonnie.runner.turn.loop import run_turn
from bonnie.runner.turn.tool_threads import ToolThreads
from bonnie.runner.turn.turn import Services, Turn
from bonnie.store import jobs, runs
from bonnie.store.runs import ReadyRun, RunState
from bonnie.threads import NoThread, Workers

log = logging.getLogger("bonnie")

# Idle runs' transcripts are kept, so that a long history is not read again for each turn. Records
# are only ever appended, so a kept transcript can be behind the journal but never wrong.
MAX_CACHED_BYTES = 16 * 1024 * 1024
MAX_CACHED_RUNS = 256
LAST_TRIES_SECONDS = 3  # how long a stopping process goes on trying to save a step


class Executor:
    def __init__(self, journal: Journal, member: Member, bus: EventBus, config: RunnerConfig) -> None:
        self.tool_threads = ToolThreads(journal, member)
        self.restricted_to: frozenset[str] | None = frozenset()  # if set, only these and their children run
        self._services = Services(journal, member, bus, config, self.tool_threads)
        self._workers = Workers("turn")
        self._changed = threading.Condition()
        self._queue = RunQueue()
        self._active: dict[str, ReadyRun] = {}  # an entry is the run's lock within this process
        self._turns: dict[str, Turn] = {}
        self._transcripts: OrderedDict[str, Transcript] = OrderedDict()
        self._cached_bytes = 0
        self.is_stopping = False
        self._unsubscribe = [
            bus.listen(runs.WORK_TOPIC, lambda value: self._offer([ReadyRun.parse(value)])),
            bus.listen(lifecycle.CANCEL_TOPIC, partial(self._signal, Turn.abort)),
            bus.listen(lifecycle.INTERRUPT_TOPIC, partial(self._signal, Turn.interrupt)),
        ]

    def poll(self) -> None:
        """Enforce the turns' time limits, and make up for any notification that was lost."""
        turns = {run_id: turn for run_id, turn in self._turns.copy().items() if turn.commits}
        for turn in turns.values():
            if turn.config and turn.spent_seconds() > turn.config.limits.seconds:
                turn.time_out()
        with self._services.journal.read() as db:
            claims = {claim.run_id: claim for claim in jobs.claims_of(db, self._services.member.id)}
            ready = [] if self.is_stopping else jobs.ready(db)
        for run_id, turn in turns.items():
            if (claim := claims.get(run_id)) is None or claim.cancelling:
                turn.abort()
            elif claim.hold_requested:
                turn.interrupt()
        # A claim with no thread is left by a turn that raised. Claiming it again resumes it.
        orphans = [ReadyRun(run_id, 0, "") for run_id in claims.keys() - turns.keys() - self._active.keys()]
        self._offer([*orphans, *ready])
        self.tool_threads.report()

    def is_executing(self, run_id: str) -> bool:
        return run_id in self._active

    def stop_claiming(self) -> None:
        """Start nothing more. Turns that are under way give up their runs at the next step."""
        with self._changed:
            self.is_stopping = True
            turns = list(self._turns.values())
        for turn in turns:
            turn.interrupt()

    def interrupt(self) -> None:
        """As `stop_claiming`, for a process that is ending, and so cannot wait long for a failing journal."""
        self.stop_claiming()
        for turn in self._turns.copy().values():
            turn.give_up_at = min(turn.give_up_at, time.monotonic() + LAST_TRIES_SECONDS)

    def join(self, seconds: float) -> bool:
        """Wait for the turns to end, and return whether they have."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._active, seconds):
                return False
        while self._unsubscribe:
            self._unsubscribe.pop()()
        return True

    def _signal(self, action: Callable[[Turn], None], value: str) -> None:
        run_id, _, claim = value.partition(" ")
        if (turn := self._turns.get(run_id)) and str(turn.claim) == claim:
            action(turn)

    def _offer(self, ready: list[ReadyRun]) -> None:
        allowed = [run for run in ready if self._may_execute(run.id)]
        with self._changed:
            for run in allowed:
                self._queue.add(run)
            self._dispatch()

    def _may_execute(self, run_id: str) -> bool:
        if (allowed := self.restricted_to) is None or run_id in allowed:
            return True
        if not allowed:
            return False
        try:
            with self._services.journal.read() as db:
                run = runs.find(db, run_id)
                return run is not None and not allowed.isdisjoint(children.ancestors(db, run))
        except JournalUnavailable:
            return False

    def _dispatch(self) -> None:
        limit = self._services.config.limits.turns
        while not self.is_stopping and len(self._active) < limit and (run := self._queue.take(self._active)):
            if transcript := self._transcripts.pop(run.id, None):
                self._cached_bytes -= transcript.size
            turn = Turn(self._services, transcript or Transcript(run.id))
            self._active[run.id], self._turns[run.id] = run, turn
            try:
                self._workers.run(partial(self._execute, run.id, turn))
            except NoThread:
                del self._active[run.id], self._turns[run.id]  # the poll offers it again
                return

    def _execute(self, run_id: str, turn: Turn) -> None:
        is_reusable = False
        try:
            run_turn(turn)
            is_reusable = turn.run.state is RunState.COMPLETED or turn.run.is_ready
        except JournalUnavailable:
            pass  # this process is leaving, and the leader frees its claim
        except Exception as error:
            log.error("run=%s stopped on %s", run_id, safe_traceback(error))
        finally:
            with self._changed:
                del self._active[run_id], self._turns[run_id]
                if is_reusable:
                    self._keep(turn.transcript)
                self._dispatch()
                self._changed.notify_all()

    def _keep(self, transcript: Transcript) -> None:
        cache = self._transcripts
        cache[transcript.run_id] = transcript
        self._cached_bytes += transcript.size
        while len(cache) > MAX_CACHED_RUNS or (self._cached_bytes > MAX_CACHED_BYTES and len(cache) > 1):
            self._cached_bytes -= cache.popitem(last=False)[1].size
