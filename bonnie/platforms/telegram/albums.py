"""Joins the files of an album in a group.

Each file is a message of its own, and only the one with the caption addresses the bot. They come in any
order and to any process, so the recent ones are kept in the journal.
"""

from dataclasses import replace

from bonnie.platforms.base import Heard
from bonnie.store.transaction import Transaction

KEY = "telegram_albums"
KEEP_SECONDS = 600
MAX_ITEMS = 200


def join(tx: Transaction, album: str, heard: Heard) -> Heard:
    """The message that addresses the bot gains the earlier files. Later ones count as addressed."""
    items = [item for item in tx.get_meta(KEY) or () if item["at"] > tx.now - KEEP_SECONDS]
    album = f"{heard.target}:{heard.sender}:{album}"
    if not any(item["id"] == heard.id for item in items):
        item = {"id": heard.id, "album": album, "files": heard.files, "is_addressed": heard.is_addressed}
        items.append(item | {"at": tx.now})
        tx.set_meta(KEY, items[-MAX_ITEMS:])
    earlier = [item for item in items if item["album"] == album]
    earlier = earlier[: [item["id"] for item in earlier].index(heard.id)]
    if any(item["is_addressed"] for item in earlier):
        return replace(heard, is_addressed=True)
    return replace(heard, files=[*(file for item in earlier for file in item["files"]), *heard.files])


def erase(tx: Transaction, principal: str) -> None:
    """Forget the albums of one sender, named as `telegram:<ID>`."""
    items = tx.get_meta(KEY) or []
    kept = [item for item in items if f"telegram:{item['album'].split(':')[1]}" != principal]
    if kept != items:
        tx.set_meta(KEY, kept)
