"""The previews that may be showing in a chat. A row is saved before its message is made."""

from bonnie.store.transaction import ReadTransaction, Transaction, dumps, loads
from bonnie.values import Json


def add(tx: Transaction, preview: Json) -> None:
    tx.execute("INSERT INTO previews VALUES (?, ?, ?)", (preview["id"], preview["run_id"], dumps(preview)))


def update(tx: Transaction, preview: Json) -> bool:
    """False if the preview has been ended meanwhile."""
    return bool(
        tx.execute("UPDATE previews SET body = ? WHERE id = ?", (dumps(preview), preview["id"])).rowcount
    )


def every(db: ReadTransaction) -> list[Json]:
    return [loads(body) for (body,) in db.all("SELECT body FROM previews")]


def of_run(db: ReadTransaction, run_id: str) -> list[Json]:
    return [loads(body) for (body,) in db.all("SELECT body FROM previews WHERE run_id = ?", (run_id,))]


def erase(tx: Transaction, preview_id: str) -> None:
    tx.execute("DELETE FROM previews WHERE id = ?", (preview_id,))
