"""How many abandoned tool threads each process has, so that any other can report the total."""

from collections.abc import Collection

from bonnie.store.transaction import ReadTransaction, Transaction

_NAME = "abandoned_threads"  # a fact: the count by member


def _of_live(db: ReadTransaction, live_members: Collection[str]) -> dict[str, int]:
    return {member: count for member, count in (db.get_meta(_NAME) or {}).items() if member in live_members}


def save(tx: Transaction, member: str, count: int, live_members: Collection[str]) -> None:
    tx.set_meta(_NAME, _of_live(tx, live_members) | {member: count})


def total(db: ReadTransaction, live_members: Collection[str]) -> int:
    """A process's threads end with it."""
    return sum(_of_live(db, live_members).values())
