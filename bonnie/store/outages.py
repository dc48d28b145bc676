"""The models that turns are waiting for, and when each is next tried."""

from typing import NamedTuple

from bonnie.store.transaction import ReadTransaction, Transaction


class Outage(NamedTuple):
    model: str
    cause: str
    since: float
    probe_at: float  # when one waiting turn is next let through
    retry_at: float  # the provider's own Retry-After: no call is made before this


_COLUMNS = ", ".join(Outage._fields)


def find(db: ReadTransaction, model: str) -> Outage | None:
    row = db.one(f"SELECT {_COLUMNS} FROM outages WHERE model = ?", (model,))
    return Outage(*row) if row else None


def current(db: ReadTransaction) -> list[Outage]:
    return [Outage(*row) for row in db.all(f"SELECT {_COLUMNS} FROM outages ORDER BY since")]


def save(tx: Transaction, outage: Outage) -> None:
    tx.execute(
        f"INSERT INTO outages ({_COLUMNS}) VALUES (?,?,?,?,?) ON CONFLICT (model) DO UPDATE SET"
        " cause = excluded.cause, since = excluded.since, probe_at = excluded.probe_at,"
        " retry_at = excluded.retry_at",
        outage,
    )


def remove(tx: Transaction, model: str) -> None:
    tx.execute("DELETE FROM outages WHERE model = ?", (model,))
