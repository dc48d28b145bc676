"""A Markdown parser whose work is bounded by the length of the text.

Some texts, such as thousands of open brackets, take markdown-it seconds. Steps are counted rather than
timed, so a text is rendered the same way on every machine and at every attempt.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

FREE_STEPS = 1500
CHARACTERS_PER_STEP = 2  # prose takes one step for about ten characters, and a dense table one for three
_STEPS_LEFT = "steps_left"


class TooComplex(Exception):
    """The text should be shown as it was written."""


class BoundedMarkdown(MarkdownIt):
    """`parse` and `render` raise `TooComplex`."""

    def __init__(self, preset: str, options: Mapping[str, Any]) -> None:
        super().__init__(preset, options)
        # A rule's `alt` names the blocks that consult it at each line, to learn whether they end there.
        blocks = ["paragraph", "reference", "blockquote", "list"]
        self.block.ruler.before("table", "count", _count_line, {"alt": blocks})
        self.inline.ruler.before("text", "count", _count_inline)
        skip = self.inline.skipToken

        def counted_skip(state: StateInline) -> None:
            """The search for a link's closing bracket, which mostly passes by the rules."""
            _spend(state.env, 0.25)
            skip(state)

        self.inline.skipToken = counted_skip  # type: ignore[method-assign]

    def parse(self, src: str, env: MutableMapping[str, Any] | None = None) -> list[Token]:
        env = {} if env is None else env
        env[_STEPS_LEFT] = FREE_STEPS + len(src) / CHARACTERS_PER_STEP
        tokens = super().parse(src, env)
        # One long link definition can be used thousands of times.
        attributes = (
            value for token in tokens for each in token.children or () for value in each.attrs.values()
        )
        _spend(env, sum(len(str(value)) for value in attributes) / 50)
        return tokens


def _count_line(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    # New tokens count too, since a table fills each short row up with empty cells.
    made = len(state.tokens) - state.env.get("tokens_counted", 0)
    state.env["tokens_counted"] = len(state.tokens)
    _spend(state.env, 0.5 + made / 4)
    return False


def _count_inline(state: StateInline, silent: bool) -> bool:
    _spend(state.env, 0.75)
    return False


def _spend(env: MutableMapping[str, Any], steps: float) -> None:
    env[_STEPS_LEFT] -= steps
    if env[_STEPS_LEFT] < 0:
        raise TooComplex
