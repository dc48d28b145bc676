"""Keeps an open question's approvers the same as those that the agent's code names now.

A question saves its approvers when it is asked, and may wait through many deployments.
"""

import logging

from bonnie.redaction import safe_traceback
from bonnie.runner.runtime import Runtime
from bonnie.runner.state import questions
from bonnie.runner.state.transcript import Transcript
from bonnie.store import runs
from bonnie.store.runs import RunRow
from bonnie.store.transaction import ReadTransaction
from bonnie.threads import Stop, spawn

log = logging.getLogger("bonnie")

PAGE = 200


def refresh(runtime: Runtime, run_id: str) -> None:
    """Call it before an answer is judged. It runs the host's code, so never inside a transaction.

    If the tool is gone, or no longer has an approval, the saved approvers stand.
    """
    with runtime.journal.read() as db:
        asker = _asker(db, runs.find(db, run_id))
        if asker is None or (asked := asker.question) is None or not asked.tool:
            return
        transcript = Transcript(asker.id)
        transcript.catch_up(db, asker.seq)
    origin = transcript.origin
    try:
        approval = runtime.config.approval_of(asked.tool, asker.subagent, asker.view(), origin.principal)
    except Exception as error:  # the turn checks the answer again before the call runs
        log.error("run=%s could not read its approvers: %s", asker.id, safe_traceback(error))
        return
    rule = questions.approver_rule(approval, origin.speakers)
    if approval is None or questions.with_rule(asked, rule) == asked:
        return
    with runtime.journal.transaction(urgent=True) as tx:
        run = runs.find(tx, asker.id)
        if run is None or run.turn_id != asker.turn_id:
            return
        while run and run.question:  # each run above a subagent shows the same question
            run.question = questions.with_rule(run.question, rule)
            parent = runs.find(tx, run.parent_id) if run.parent_id else None
            run = parent if parent and parent.question and parent.question.child == run.id else None


def _asker(db: ReadTransaction, run: RunRow | None) -> RunRow | None:
    """The run whose call the question is about."""
    while run and run.question and run.question.child:
        run = runs.find(db, run.question.child)
    return run


class Refresher:
    """A service that refreshes every open question once, so that lists show it to its new approvers."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def start(self) -> None:
        self._stop = Stop()
        self._thread = spawn("approvers", self._run)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        before = 0
        try:
            while True:
                with self._runtime.journal.read() as db:
                    waiting = runs.newest(db, limit=PAGE, before=before, state="waiting")
                for run in waiting:
                    if self._stop.is_set():
                        return
                    refresh(self._runtime, run.id)
                if len(waiting) < PAGE:
                    return
                before = waiting[-1].number
        except Exception as error:  # each answer still refreshes its own question
            log.warning("The approvers of open questions were not refreshed: %s", safe_traceback(error))
