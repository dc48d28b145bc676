"""Previews on Discord: edits of the deferred reply, or of a message in the channel where there is none."""

import time

from bonnie.platforms.base import Part
from bonnie.platforms.discord.api import ACK_SECONDS, NONCE_SECONDS, DiscordPlatform, message_of
from bonnie.platforms.errors import Refused, TryLater
from bonnie.platforms.payload import Payload
from bonnie.platforms.previews import PLACEHOLDER, Preview, Previews, Progress
from bonnie.values import Json


class DiscordPreviews(Previews):
    def __init__(self, discord: DiscordPlatform) -> None:
        self._discord = discord

    def begin(self, preview: Preview, progress: Progress) -> Json:
        if not (live := self._discord.live_tokens(preview.answering)):
            return self._discord.post(_part(preview, PLACEHOLDER))
        text = progress.rendered(self._discord)
        try:
            message = self._discord.resolve(live[-1], message_of(_part(preview, text)))
        except Refused as error:
            if error.http_status == 404 and time.time() < live[-1].created_at + ACK_SECONDS:
                raise TryLater(str(error)) from None
            raise
        preview.state["shown"] = text
        return {"id": Payload(message)["id"].id, "interaction": live[-1].id}

    def update(self, preview: Preview, progress: Progress) -> None:
        if (text := progress.rendered(self._discord)) != preview.state.get("shown"):
            self._edit(preview, _part(preview, text))
            preview.state["shown"] = text

    def replace(self, preview: Preview, part: Part) -> Json | None:
        if self._is_deferred_reply(preview, part) or self._discord.live_tokens(part.answering):
            return None  # the reply has a place of its own to fill
        return {"id": Payload(self._edit(preview, part))["id"].id}

    def remove(self, preview: Preview, part: Part) -> None:
        if self._is_deferred_reply(preview, part):
            return  # sending the part writes over it
        if (
            preview.receipt is None
            and not preview.answering
            and time.time() < preview.began_at + NONCE_SECONDS
        ):
            preview.receipt = self._discord.post(_part(preview, PLACEHOLDER))  # its nonce finds the first one
        if preview.receipt:
            self._discord.client.delete(f"/channels/{preview.target}/messages/{preview.receipt['id']}")

    def _is_deferred_reply(self, preview: Preview, part: Part) -> bool:
        live = {token.id for token in self._discord.live_tokens(part.answering)}
        return bool(preview.receipt and preview.receipt.get("interaction") in live)

    def _edit(self, preview: Preview, part: Part) -> object:
        assert preview.receipt is not None
        if "interaction" in preview.receipt and (live := self._discord.live_tokens([preview.receipt])):
            return self._discord.resolve(live[0], message_of(part))
        path = f"/channels/{preview.target}/messages/{preview.receipt['id']}"
        return self._discord.client.patch(path, json=message_of(part))


def _part(preview: Preview, text: str) -> Part:
    return Part(id=preview.id, destination=preview.destination, text=text)
