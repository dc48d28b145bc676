"""Takes one part of a post to its platform, without repeating it where that can be helped."""

import re
import time

from bonnie.platforms import base, wording
from bonnie.platforms.base import Part, Platform
from bonnie.platforms.errors import CannotTell, Refused, TryLater
from bonnie.platforms.splitting import split
from bonnie.redaction import scrub
from bonnie.store.outbox import Post
from bonnie.values import Json

SPARE = 200  # of each message, for the mark on a repeat and the line that says who decided
LOOK_UPS = 6  # failed tries after which a look-up is no longer waited for


def render(post: Post, platform: Platform) -> list[str]:
    if post.kind == "settled":
        return [wording.verdict(post.question or {}, platform)]
    room = max(platform.max_length - SPARE, platform.max_length // 2)
    pieces = [
        piece
        for section in wording.markdown(post, platform)
        for piece in split(scrub(section), platform.render, lambda text: platform.measure(text) / room, room)
    ]
    return pieces or [platform.render(wording.NOTHING)]


def may_still_land(post: Post) -> bool:
    """Whether the platform may still be working on a try that a stop or a crash cut off."""
    return abs(time.time() - post.sending_since) < base.LANDING_SECONDS * base.SLOWEST_LANDING


def deliver(post: Post, platform: Platform, asked: Post | None) -> Json:
    """Send the post's next part and return its receipt. `asked` is the question that it settles."""
    assert post.parts is not None
    target = post.destination.target
    if not re.fullmatch(platform.target_pattern, target):
        raise Refused(f"{target!r} is not a target on {platform.name}. Give {platform.target_example}.")
    index = len(post.receipts)
    is_last = index == len(post.parts) - 1
    part = Part(
        id=f"{post.id}-{index}",
        destination=post.destination,
        text=post.parts[index],
        is_first=index == 0,
        buttons=wording.buttons(post) if is_last and platform.has_buttons else (),
        answering=post.answering,
        unsure_since=post.unsure,
    )
    if post.kind == "settled":
        if asked is None or asked.state != "sent":
            return {}
        if platform.can_edit:
            return _show_verdict(asked, part, platform)
        if (post.question or {}).get("verdict") == "answered":
            return {}
    if post.unsure and not platform.drops_repeats:
        try:
            if (receipt := platform.find(part)) is not None:
                return receipt
        except (CannotTell, Refused, TryLater) as error:
            if isinstance(error, TryLater) and post.attempts < LOOK_UPS:
                raise
            return (platform.send(part.marked()) or {}) | {"is_marked": True}
        if post.sending_since:
            raise TryLater("An earlier try was cut off, and may still land.", seconds=base.LANDING_SECONDS)
    return platform.send(part) or {}


def _show_verdict(asked: Post, verdict: Part, platform: Platform) -> Json:
    assert asked.parts is not None
    receipt, text = asked.receipts[-1], f"{asked.parts[-1]}\n\n{verdict.text}"
    edited = Part(id=f"{asked.id}-{len(asked.parts) - 1}", destination=verdict.destination, text=text)
    platform.edit(edited.marked() if receipt.get("is_marked") else edited, receipt)
    return receipt
