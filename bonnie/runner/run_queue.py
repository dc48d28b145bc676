"""The order in which ready runs get a thread. It is only a hint: the claim in the journal decides."""

from collections import Counter, OrderedDict
from collections.abc import Mapping

from bonnie.runner.state.recovery import MAX_CRASHES
from bonnie.store.runs import ReadyRun

LAST_ATTEMPT = MAX_CRASHES - 1


class RunQueue:
    """Senders are served in rotation, and each sender's runs oldest first. Not thread-safe."""

    def __init__(self) -> None:
        self._by_sender: OrderedDict[str, OrderedDict[str, ReadyRun]] = OrderedDict()
        self._crashed: dict[str, ReadyRun] = {}  # those that were executing when a process died

    def add(self, run: ReadyRun) -> None:
        if run.attempts:
            self._crashed[run.id] = run
        else:
            self._by_sender.setdefault(run.sender, OrderedDict())[run.id] = run

    def take(self, active: Mapping[str, ReadyRun]) -> ReadyRun | None:
        """The next run to execute, given those that have a thread now."""
        return self._take_crashed(active) or self._take_in_rotation(active)

    def _take_crashed(self, active: Mapping[str, ReadyRun]) -> ReadyRun | None:
        """After one crash, runs resume side by side.

        After two, one of them is probably the cause. They then resume one at a time, beside new work,
        so that the next crash shows which.
        """
        waiting = [run for run in self._crashed.values() if run.id not in active]
        run = min(waiting, key=lambda run: run.attempts, default=None)
        has_suspect = any(other.attempts >= LAST_ATTEMPT for other in active.values())
        if run is None or (run.attempts >= LAST_ATTEMPT and has_suspect):
            return None
        return self._crashed.pop(run.id)

    def _take_in_rotation(self, active: Mapping[str, ReadyRun]) -> ReadyRun | None:
        """A sender with no thread goes before any that has some."""
        if not self._by_sender:
            return None
        threads = Counter(run.sender for run in active.values())
        chosen: ReadyRun | None = None
        for sender, queued in self._by_sender.items():
            if chosen is None or threads[sender] < threads[chosen.sender]:
                chosen = next((run for run in queued.values() if run.id not in active), chosen)
            if chosen and not threads[chosen.sender]:
                break
        if chosen:
            queued = self._by_sender.pop(chosen.sender)
            del queued[chosen.id]
            if queued:
                self._by_sender[chosen.sender] = queued  # at the back
        return chosen
