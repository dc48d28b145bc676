"""What came in and was not admitted, kept within bounds so that the trace can say why."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from bonnie.errors import BonnieError
from bonnie.journal import Journal
from bonnie.redaction import scrub
from bonnie.store.transaction import ReadTransaction, Scan, Transaction

KEPT = 5000
SAVE_SECONDS = 1

# By the HTTP status that the caller got.
API_REFUSALS = {
    401: "The API token was missing or wrong. Check BONNIE_API_TOKEN, or the authenticator.",
    403: "The caller was known but not allowed. Check authorize, and the tool's approvers.",
}


@dataclass(frozen=True)
class Rejection:
    """One authentic event, or (with `number` 0) a count of like requests since `first_time`."""

    number: int
    time: float
    channel: str
    outcome: str
    reason: str
    address: str = ""
    sender: str = ""
    count: int = 1
    first_time: float = 0


def note(
    tx: Transaction,
    channel: str,
    outcome: Literal["refused", "ignored"],
    reason: str,
    *,
    address: str = "",
    sender: str = "",
) -> None:
    """For an authentic event. `reason` is Bonnie's own wording, never the message's text."""
    described = [scrub(text)[:300] for text in (reason, address, sender)]
    (number,) = tx.one(
        "INSERT INTO turned_away (time, channel, outcome, reason, address, sender) VALUES (?,?,?,?,?,?)"
        " RETURNING number",
        (tx.now, channel, outcome, *described),
    )
    tx.execute("DELETE FROM turned_away WHERE number <= ?", (number - KEPT,))


def scan(db: ReadTransaction, wanted: Scan) -> list[Rejection]:
    if wanted.run_id:
        return []
    where, parameters = wanted.clause("time", Scan.matches("address"))
    query = f"SELECT number, time, channel, outcome, reason, address, sender FROM turned_away WHERE {where}"
    return [Rejection(*row) for row in db.all(query, parameters)]


def add_count(tx: Transaction, channel: str, reason: str, count: int) -> None:
    tx.execute(
        "INSERT INTO strangers VALUES (?,?,?,?,?) ON CONFLICT (channel, reason)"
        " DO UPDATE SET count = strangers.count + excluded.count, time = excluded.time",
        (channel, reason, count, tx.now, tx.now),
    )


def counted(db: ReadTransaction) -> list[Rejection]:
    """The counts of requests that proved nothing, the latest first."""
    rows = db.all("SELECT time, channel, reason, count, first_time FROM strangers ORDER BY time DESC")
    return [
        Rejection(0, time, channel, "refused", reason, count=count, first_time=first_time)
        for time, channel, reason, count, first_time in rows
    ]


def erase(tx: Transaction, addresses: Sequence[str]) -> None:
    for address in addresses:
        tx.execute("DELETE FROM turned_away WHERE address = ?", (address,))


class AuthFailureCounter:
    """Counts requests with a bad signature. However many come, they cost one commit a second."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lock = threading.Lock()
        self._unsaved: Counter[tuple[str, str]] = Counter()
        self._is_resting = False

    def count(self, channel: str, reason: str) -> None:
        """`reason` must come from a fixed few, since each is a row for good."""
        with self._lock:
            self._unsaved[channel, reason] += 1
            if self._is_resting:
                return
            self._is_resting = True
        self._save()

    def _save(self) -> None:
        with self._lock:
            counts, self._unsaved = self._unsaved, Counter()
            self._is_resting = bool(counts)
        if not counts:
            return
        timer = threading.Timer(SAVE_SECONDS, self._save)
        timer.daemon = True
        timer.start()
        with suppress(BonnieError), self._journal.transaction() as tx:
            for (channel, reason), count in counts.items():
                add_count(tx, channel, reason, count)
