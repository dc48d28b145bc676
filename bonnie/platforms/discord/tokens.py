"""The tokens of deferred replies. Inputs and posts hold only the interaction's ID."""

import base64
import hashlib
from typing import NamedTuple

from cryptography.fernet import Fernet, InvalidToken

from bonnie.store import discord_tokens
from bonnie.store.transaction import ReadTransaction, Transaction

LIFE_SECONDS = 14 * 60  # Discord allows fifteen minutes; the last one is for saying that the reply is late


class Deferred(NamedTuple):
    id: str
    webhook: str  # the path that holds the token, or nothing if it cannot be read any more
    created_at: float


class Tokens:
    """Sealed with a key made from the bot's token, which the journal never holds."""

    def __init__(self, bot_token: str) -> None:
        key = hashlib.sha256(b"bonnie discord tokens\0" + bot_token.encode()).digest()
        self._seal = Fernet(base64.urlsafe_b64encode(key))

    def keep(self, tx: Transaction, interaction_id: str, webhook: str) -> None:
        discord_tokens.add(tx, interaction_id, self._seal.encrypt(webhook.encode()))

    def find(self, db: ReadTransaction, interaction_id: str) -> Deferred | None:
        row = discord_tokens.find(db, interaction_id)
        return self._open(*row) if row else None

    def older_than(self, db: ReadTransaction, time: float) -> list[Deferred]:
        return [self._open(*row) for row in discord_tokens.older_than(db, time)]

    def forget(self, tx: Transaction, interaction_id: str) -> None:
        discord_tokens.erase(tx, interaction_id)

    def _open(self, interaction_id: str, sealed: bytes, created_at: float) -> Deferred:
        try:
            return Deferred(interaction_id, self._seal.decrypt(sealed).decode(), created_at)
        except InvalidToken:  # the bot's token was changed meanwhile
            return Deferred(interaction_id, "", created_at)
