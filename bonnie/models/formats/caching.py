"""Where to put cache breakpoints, for the providers that cache a prompt only up to one.

A turn's `[context]` lines stand just before its first message, and are gone in the next turn. So two
turns share only what comes before those lines, and a breakpoint at the prompt's end does not help them.
"""

import re
from collections.abc import Callable, Sequence

from bonnie.values import Message


def turn_start(messages: Sequence[Message]) -> int:
    """The index of the first context line after saved history, or 0. Only saved messages have a `seq`."""
    return next((i for i in range(1, len(messages)) if messages[i - 1].seq and not messages[i].seq), 0)


def breakpoints(messages: Sequence[Message], can_mark: Callable[[Message], object]) -> set[int]:
    """The indexes of up to two messages: one for the next turn to read, and one to read the last request's.

    The second is needed because a provider looks only a short way back from a breakpoint, if at all.
    """
    start = turn_start(messages)
    replies = [i for i, message in enumerate(messages) if message.role == "assistant"]
    if replies and replies[-1] >= start:
        written_before = replies[-1]  # the last request was this turn's, and ended there
    else:
        turn_ends = (i + 1 for i in reversed(replies) if i + 1 < start and not messages[i].calls)
        written_before = next(turn_ends, 0)
    last_markable = (
        next((i for i in reversed(range(end)) if can_mark(messages[i])), None)
        for end in (start, written_before)
    )
    return {index for index in last_markable if index is not None}


def gpt_takes_breakpoints(model_id: str) -> bool | None:
    """GPT-5.6 and later do. Earlier ones cache any prefix by themselves. None if the name does not tell."""
    if found := re.search(r"gpt-(\d)(?:\.(\d+))?", model_id.lower()):
        return (int(found[1]), int(found[2] or 0)) >= (5, 6)
    return None
