"""Keeps up a sign of life on the platform for as long as a turn runs."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from bonnie.errors import JournalUnavailable
from bonnie.platforms.background import BestEffortTasks
from bonnie.platforms.base import Platform
from bonnie.runner.runtime import Runtime
from bonnie.runner.state import replies
from bonnie.store import jobs, runs
from bonnie.store.runs import Job
from bonnie.threads import spawn
from bonnie.values import Json

TICK_SECONDS = 0.2  # a turn that is over sooner shows nothing, and costs the platform no call
SIGNS_A_TICK = 2  # under load, replies matter more
IDLE_SECONDS = 5


@dataclass
class _Sign:
    platform: Platform
    place: Json
    due: float = 0
    is_calling: bool = False


class TypingIndicator:
    def __init__(self, runtime: Runtime, platforms: Mapping[str, Platform]) -> None:
        self._runtime, self._platforms = runtime, platforms

    def start(self) -> None:
        self._wake, self._stop = threading.Event(), threading.Event()
        self._signs: dict[tuple[str, str, str], _Sign] = {}  # by turn, channel and target
        self._errands = {name: BestEffortTasks(name) for name in self._platforms}
        self._forget = self._runtime.bus.listen(runs.WORK_TOPIC, self._notify)
        self._thread = spawn("activity", self._run)

    def stop(self) -> None:
        self._forget()
        self._stop.set()
        self._wake.set()
        self._thread.join()

    def _notify(self, run_id: str) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def _run(self) -> None:
        while not self._stop.wait(TICK_SECONDS):
            self._wake.clear()
            if not self._look() and not self._signs and not self._stop.is_set():
                self._wake.wait(IDLE_SECONDS)

    def _look(self) -> bool:
        """Returns whether any run has work to do."""
        try:
            with self._runtime.journal.read() as db:
                working = jobs.claimed(db)
        except JournalUnavailable:
            return True
        places = {
            (run.turn_id, place["channel"], place["target"]): place
            for run in working
            for place in run.reply_to or ()
            if run.job is Job.TURN and "/new-" not in place["target"]
        }
        for key, place in places.items():
            if (platform := self._platforms.get(key[1])) and platform.activity_seconds:
                self._signs.setdefault(key, _Sign(platform, place))
        shown = 0
        for key, sign in list(self._signs.items()):
            if sign.is_calling:
                continue
            if key not in places:
                if not sign.due or self._call(sign, False):
                    del self._signs[key]
            elif shown < SIGNS_A_TICK and sign.due <= time.monotonic() and self._call(sign, True):
                shown += 1
                sign.due = time.monotonic() + sign.platform.activity_seconds
        return bool(working)

    def _call(self, sign: _Sign, is_working: bool) -> bool:
        sign.is_calling = True
        if not self._errands[sign.platform.name].offer(partial(_show, sign, is_working)):
            sign.is_calling = False
            return not is_working  # a platform that hangs must not make the signs pile up
        return True


def _show(sign: _Sign, is_working: bool) -> None:
    try:
        sign.platform.show_activity(
            replies.destination(sign.place), sign.place.get("answering", ()), is_working
        )
    finally:
        sign.is_calling = False
