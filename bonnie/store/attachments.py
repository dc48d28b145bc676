"""The bytes of attachments, kept apart so that records stay small."""

import hashlib
from collections.abc import Sequence

from bonnie.redaction import scrub
from bonnie.store.transaction import ReadTransaction, Transaction
from bonnie.values import File, Json


def store(tx: Transaction, run_id: str, files: Sequence[File]) -> list[Json]:
    """Save the files and return the references that a record holds."""
    references = []
    for file in files:
        digest = hashlib.sha256(file.data).hexdigest()
        tx.execute("INSERT INTO files VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (run_id, digest, file.data))
        references.append(
            {"filename": scrub(file.filename), "media_type": scrub(file.media_type), "digest": digest}
        )
    return references


def load(db: ReadTransaction, run_id: str, references: Sequence[Json]) -> list[File]:
    query = "SELECT data FROM files WHERE run_id = ? AND digest = ?"
    return [
        File(each["filename"], each["media_type"], db.one(query, (run_id, each["digest"]))[0])
        for each in references
    ]


def erase(tx: Transaction, run_id: str) -> None:
    tx.execute("DELETE FROM files WHERE run_id = ?", (run_id,))
