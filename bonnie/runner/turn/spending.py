"""Prices each model call, reports it to `on_usage`, and sees that it is saved even if its reply is not."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bonnie.redaction import safe_traceback, scrub
from bonnie.runner.state import children
from bonnie.runner.turn import guard_step
from bonnie.runner.turn.steps import Write
from bonnie.runner.turn.turn import Turn
from bonnie.store import model_calls
from bonnie.store.records import ReplyDiscarded
from bonnie.store.runs import RunRow
from bonnie.store.transaction import Transaction
from bonnie.values import Usage

log = logging.getLogger("bonnie")


def note_call(turn: Turn, usage: Usage, model: str = "") -> Usage:
    """The usage with its cost. It stays in `turn.unsaved_calls` until a step takes it to be saved."""
    config, model = turn.services.config, scrub(model or usage.model)
    usage = replace(usage, model=model, cost=config.prices.cost(model, usage))
    turn.unsaved_calls.append(usage)
    guard_step.note_spending(turn, usage)
    if config.on_usage:
        try:
            config.call_user_code(config.on_usage, turn.run.view(), turn.transcript.origin.principal, usage)
        except Exception as error:  # the reply is paid for, so a failure to count it must not lose it
            log.error("run=%s on_usage raised %s", turn.run.id, safe_traceback(error))
    return usage


def charge(tx: Transaction, run: RunRow, call: Usage) -> None:
    model_calls.add(tx, run.sender or run.owner, run.channel, call)
    children.spend(tx, run, call)


@dataclass(frozen=True)
class SaveDiscarded(Write):
    """Calls that were paid for and led to nothing, such as an empty reply, ahead of the step's outcome."""

    calls: Sequence[Usage]
    outcome: Write | None

    def save(self, tx: Transaction, run: RunRow) -> None:
        for call in self.calls:
            run.record(tx, ReplyDiscarded(call.to_json(), call.model))
            charge(tx, run, call)
        if self.outcome:
            self.outcome.save(tx, run)


def with_unsaved_calls(turn: Turn, outcome: Write | None) -> Write | None:
    calls, turn.unsaved_calls = turn.unsaved_calls, []
    return SaveDiscarded(calls, outcome) if calls else outcome
