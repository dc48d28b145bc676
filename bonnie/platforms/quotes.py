"""Tells a sender's own words from those of others.

Every platform's reader writes quoted, forwarded and shared text as a Markdown quote.
"""

import html
import re
from typing import NamedTuple


class Words(NamedTuple):
    own: str
    quoted: str


def quote(text: str) -> str:
    return "\n".join(f"> {line}".rstrip() for line in text.strip().splitlines())


def is_quoted(line: str) -> bool:
    return line.lstrip().startswith(">")


def separate(text: str) -> Words:
    """On Slack and Discord, a line that begins with `>>> ` quotes all that follows it."""
    before, *rest = re.split(r"(?m)^>>> ", text, maxsplit=1)
    lines = before.split("\n")
    own = [line for line in lines if not is_quoted(line)]
    return Words("\n".join(own).strip(), "\n".join([*filter(is_quoted, lines), *rest]).strip())


def unformatted(text: str) -> str:
    """Without the bold, italic or code marks around a short answer. Struck-out text stays struck out."""
    head, colon, reason = text.partition(":")
    if marks := re.match(r"[*_`]+", head):
        reason = reason.removesuffix(marks[0][::-1])
    return re.sub(r"[*_`]", "", head).strip() + colon + reason


def is_part_of(quoted: str, posted: str) -> bool:
    """Whether a quote was taken from a post, whatever markup each of them is in."""
    return _bare(quoted) in _bare(posted)


def _bare(text: str) -> str:
    text = html.unescape(re.sub(r"<!--[^<>]*-->|</?(?:b|i|s|a|code|pre|blockquote)\b[^<>]*>", "", text))
    return re.sub(r"[\s>*_`\\\u200b\u2060]", "", text)
