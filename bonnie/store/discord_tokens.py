"""The sealed tokens of Discord's deferred replies."""

from bonnie.store.transaction import ReadTransaction, Transaction

Sealed = tuple[str, bytes, float]  # the interaction's ID, its token, and when it was saved

_SELECT = "SELECT interaction_id, sealed, created_at FROM discord_tokens"


def add(tx: Transaction, interaction_id: str, sealed: bytes) -> None:
    tx.execute(
        "INSERT INTO discord_tokens VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (interaction_id, sealed, tx.now)
    )


def find(db: ReadTransaction, interaction_id: str) -> Sealed | None:
    row: Sealed | None = db.one(f"{_SELECT} WHERE interaction_id = ?", (interaction_id,))
    return row


def older_than(db: ReadTransaction, time: float) -> list[Sealed]:
    return db.all(f"{_SELECT} WHERE created_at < ?", (time,))


def erase(tx: Transaction, interaction_id: str) -> None:
    tx.execute("DELETE FROM discord_tokens WHERE interaction_id = ?", (interaction_id,))
