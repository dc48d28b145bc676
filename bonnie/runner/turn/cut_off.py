"""Keeps what people had read of a reply when its turn was stopped or failed."""

from dataclasses import dataclass

from bonnie.redaction import scrub
from bonnie.runner.turn.steps import Fail, Write
from bonnie.runner.turn.turn import Turn
from bonnie.store.records import ReplyCutOff
from bonnie.store.runs import RunRow
from bonnie.store.transaction import Transaction


@dataclass(frozen=True)
class SaveCutOff(Write):
    text: str
    then: Write | None

    def save(self, tx: Transaction, run: RunRow) -> None:
        run.record(tx, ReplyCutOff(self.text))
        if self.then:
            self.then.save(tx, run)


def with_cut_off(turn: Turn, outcome: Write | None) -> Write | None:
    """A reply that a shutdown or an outage broke off is not kept, since it will be written again."""
    text, turn.draft = "".join(turn.draft), []
    if text.strip() and (turn.aborted_at or isinstance(outcome, Fail)):
        return SaveCutOff(scrub(text), outcome)
    return outcome
