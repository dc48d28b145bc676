"""The locks that let unrelated conversations commit side by side.

Every transaction takes the journal's lock. An ordinary one takes it alone, and so runs as under SQLite.
A concurrent one shares it, and locks what it reads before it reads it: an input's key, an address, and a
run's whole tree. Locking single runs would deadlock, since the rules walk a tree both up and down.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from bonnie.store.postgres.connections import Connection, Result
from bonnie.store.transaction import Transaction

NOW = "extract(epoch FROM clock_timestamp())::float8"

# A run that does not exist yet is its own root.
_LOCK_TREE = """
WITH RECURSIVE line (id, depth) AS (
    SELECT ?::text, 0
    UNION ALL
    SELECT parent_id, depth + 1 FROM line JOIN runs USING (id) WHERE parent_id IS NOT NULL
)
SELECT pg_advisory_xact_lock(hashtextextended('run ' || id, ?))
FROM (SELECT id FROM line ORDER BY depth DESC LIMIT 1) AS root
"""


def journal_lock(schema: str) -> int:
    """The key of the journal's advisory lock, and the seed of its other keys."""
    return int.from_bytes(hashlib.sha256(f"bonnie {schema}".encode()).digest()[:7])


class Statements:
    """A connection, as the store's modules use it."""

    def __init__(self, connection: Connection) -> None:
        self.raw = connection
        self.has_changed_rows = False

    def execute(self, sql: str, parameters: Sequence[Any], /) -> Result:
        result = self.raw.run(sql, parameters)
        if result.rowcount != 0 and not sql.lstrip().startswith("SELECT") and sql is not _LOCK_TREE:
            self.has_changed_rows = True
        return result


class ConcurrentTransaction(Transaction):
    def __init__(self, statements: Statements, now: float, seed: int) -> None:
        super().__init__(statements, now)
        self._seed = seed
        self._locked_names: set[str] = set()
        self._locked_runs: set[str] = set()
        self._last: list[tuple[str, Sequence[Any]]] = []

    def lock(self, name: str) -> None:
        if name not in self._locked_names:
            self._locked_names.add(name)
            self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, ?))", (name, self._seed))

    def lock_tree(self, run_id: str, parent_id: str | None = None) -> bool:
        is_new = run_id not in self._locked_runs and run_id not in self.rows
        is_new = is_new and parent_id not in self._locked_runs
        self._locked_runs.add(run_id)
        if is_new:
            self.execute(_LOCK_TREE, (run_id, self._seed))
        return is_new

    def execute_last(self, sql: str, parameters: Sequence[Any]) -> None:
        self._last.append((sql, parameters))

    def finish(self) -> None:
        super().finish()
        for sql, parameters in sorted(self._last):  # one order for all, so that no two deadlock
            self.execute(sql, parameters)
