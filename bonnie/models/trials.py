"""Finds what a provider refuses when its error does not say, by trying smaller requests.

A list of known errors always lags behind the providers. But if a request is refused and its last turn
alone is accepted, then the history is at fault, and compaction will mend it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from bonnie.models.errors import ProviderError
from bonnie.models.formats import caching, schemas
from bonnie.protocols import Prompt, ToolSpec
from bonnie.values import Message

MIN_SUSPECT_CHARS = 1000  # a shorter prompt is not too long for any model

Accepts = Callable[[Prompt], bool]


def shortened(prompt: Prompt) -> Prompt:
    """The prompt with only the messages that open its turn. If it has no others, with a few of its words."""
    turn = prompt.messages[caching.turn_start(prompt.messages) :]
    opening = list(takewhile(lambda message: message.role == "user", turn))
    if 0 < len(opening) < len(prompt.messages):
        return replace(prompt, messages=opening)
    if size(prompt) < MIN_SUSPECT_CHARS:
        return prompt
    return replace(prompt, messages=[Message("user", prompt.messages[-1].text[:200])])


def size(prompt: Prompt) -> int:
    return sum(len(message.text) + sum(len(f.data) for f in message.files) for message in prompt.messages)


def refused_schemas(prompt: Prompt, error: ProviderError, accepts: Accepts) -> list[str]:
    """The tools whose schemas the provider refuses. None, if it takes no tools at all."""
    if not (prompt.tools and re.search("tool|function|schema|grammar", error.body)):
        return []
    if not accepts(replace(prompt, tools=[schemas.in_words(spec) for spec in prompt.tools])):
        return []

    def search(specs: Sequence[ToolSpec]) -> list[str]:
        if accepts(replace(prompt, tools=specs)):
            return []
        half = len(specs) // 2
        return search(specs[:half]) + search(specs[half:]) if half else [specs[0].name]

    return search(prompt.tools)
