"""Puts an input before the guards, ahead of the transaction that admits it."""

import json
from collections.abc import Sequence
from dataclasses import replace

from bonnie.journal import Journal
from bonnie.runner.guards import GuardDeclined, Guards, require_room
from bonnie.runner.state import questions
from bonnie.store import inbox, quotas, rejections, runs
from bonnie.store.quotas import Meter
from bonnie.store.records import Question
from bonnie.values import Input, Principal, Run, new_id

FORGET_EVERY_SECONDS = 60


class InputGuards:
    def __init__(self, journal: Journal, guards: Guards) -> None:
        self._journal, self._guards = journal, guards

    def check(self, given: Input) -> Input:
        """The input as it may be saved, or `Declined`. Repeats and bare choices are not checked."""
        if (
            not self._guards.all
            or given.is_checked
            or given.kind not in ("message", "chat", "answer", "compact")
        ):
            return given
        with self._journal.read() as db:
            if given.key and inbox.seen(db, given.key):
                return given
            row = runs.get(db, given.run_id) if given.run_id else runs.at(db, given.address)
        run, question = (row.view(), row.question) if row else (None, None)
        is_answer = given.kind == "answer"
        texts = [answer.text for answer in given.answers] if is_answer else [given.text]
        if is_answer and all(_is_only_a_choice(text, question) for text in texts):
            return given
        try:
            texts = self._checked(given, run, texts)
        except GuardDeclined as declined:
            self._note(declined, given, run)
            raise
        if is_answer:
            answers = [replace(was, text=text) for was, text in zip(given.answers, texts, strict=True)]
            return replace(given, answers=answers, is_checked=True)
        title, *context = self._guards.check_context(run, given.principal, [given.title, *given.context])
        return replace(given, text=texts[0], title=title, context=context, is_checked=True)

    def check_signal(self, channel: str, sender: Principal, data: str) -> str:
        """A signal's data, as JSON. It is no message, so no limit counts it."""
        try:
            checked = self._guards.check_message(None, sender, data)
        except GuardDeclined as declined:
            self._note(declined, Input(channel=channel, principal=sender), None)
            raise
        if checked == data:
            return data
        try:
            return json.dumps(json.loads(checked), ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return json.dumps(checked, ensure_ascii=False)

    def forget_expired(self) -> None:
        with self._journal.read() as db:  # a read first, so that an idle leader takes no write lock
            if not quotas.any_expired(db):
                return
        with self._journal.transaction() as tx:
            quotas.erase_expired(tx)

    def _checked(self, given: Input, run: Run | None, texts: list[str]) -> list[str]:
        guards, sender = self._guards, given.principal
        # A message that is delivered again after a crash has the same key, and counts once.
        entry = quotas.digest(given.key) if given.key else new_id()
        limits = guards.budgets if given.kind == "compact" else guards.quotas  # it costs, and says nothing
        meters = {id(quota): guards.meters(quota, run, sender) for quota in limits}
        # All are looked at first, so that a message which one limit declines uses up no other.
        with self._journal.read() as db:
            for meter in (meter for found in meters.values() for meter in found):
                if not quotas.has_entry(db, meter, entry):
                    require_room(db, meter)
        for guard in guards.all:
            # A file with no words is checked too, or it would pass a guard that bars its sender.
            texts = [
                guards.check_message(run, sender, text, only=guard) if text or given.files else text
                for text in texts
            ]
            self._count(meters.get(id(guard), ()), entry)
        return texts

    def _count(self, meters: Sequence[Meter], entry: str) -> None:
        for meter in (meter for meter in meters if meter.unit == "messages"):
            with self._journal.transaction(urgent=True, concurrent=True) as tx:
                tx.lock(f"meter {meter.id}")
                if not quotas.has_entry(tx, meter, entry):
                    require_room(tx, meter)
                    quotas.add(tx, meter, entry, 1)

    def _note(self, declined: GuardDeclined, given: Input, run: Run | None) -> None:
        """For the trace. The guard's own words are left out, since they may quote the message."""
        reason, address = f"The guard {declined.guard} declined it.", run.address if run else given.address
        with self._journal.transaction(urgent=True, concurrent=True) as tx:
            rejections.note(
                tx, given.channel, "declined", reason, address=address, sender=given.principal.name
            )


def _is_only_a_choice(text: str, question: Question | None) -> bool:
    """Pressing a button, or typing its word, says nothing of the sender's own."""
    return not text.strip() or (question is not None and questions.is_choice(question, text))
