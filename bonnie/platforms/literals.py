"""Finds the backslashes, stars and underscores that are part of what a text says, and not Markdown.

By the standard, `C:\\work\\.config` loses a backslash, `pkg/__init__.py` turns bold and `2*3*4` becomes 234.
In doubt a mark is kept: a stray star does less harm than a changed path or sum.
"""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_inline import StateInline

CJK = "\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\ufe30-\ufe4f\uff00-\uffef\U00020000-\U0003ffff"
# CJK prose follows an address with no space, so it counts as part of one only where a name begins.
URL = rf"https?://(?:[^\s<>()\[\]`{CJK}]|(?<=[/_=#-])(?:(?=\w)[{CJK}])+)+(?<![*~.,:;!?])"

_WORD = re.compile(rf"[^\s`{CJK}]+")
_PATH_OR_NAME = re.compile(r"[/\\][\w.]|\w/|\w\.\w|(?<!\w)__\w{1,80}__(?!\w)")
_KEEPS_BACKSLASHES = re.compile(r"\\[A-Za-z0-9\\]|\\\.\w|[A-Za-z]:\\")
# A folder's name may hold spaces or CJK, so the path is taken to run to its line's end.
_WINDOWS_PATH = re.compile(r"(?:(?<![A-Za-z0-9])[A-Za-z]:\\|(?<!\S)\\\\\w)[^\n`]*")
# As in `handlers[name](event)`, which is no link.
INDEX = r"(?<=[A-Za-z0-9_\]])\[[\w'\"+ -]{1,40}\](?=\((?!https?:|mailto:))"
_STARS = re.compile(
    r"(?:(?<=[^\W_])|(?<=[)\]]))\*(?=[^\W_]|[(\[])"  # a product
    r"|(?<=[A-Za-z0-9)\]])\*\*(?=[A-Za-z0-9])|(?<=\))\*\*(?=\()"  # a power
    r"|(?<=[/\\])\*{1,2}(?=[\w/\\]|\.\w)|(?<![^\W_])(?<!\*)\*(?=\.\w)|(?<=\.)\*(?=[A-Za-z0-9])"  # a pattern
    r"|(?<=\s)\*(?=/)"  # the end of a comment
)
# LaTeX, as in `\(x^2\)` and `\[ x^2 \]`.
FORMULA = r"\\\((?:(?!\\[()])[^\n`])*\\\)|\\\[(?:(?!\\[\[\]])[^\n`])*\\\]"
_ESCAPED_BRACKET = r"\\[()\[\]]"
_FORMULA_ENDS = {"\\[": "\\]", "$$": "$$"}
_MAX_FORMULA_LINES = 60
_TERM = re.compile(rf"(?:{FORMULA}|{_ESCAPED_BRACKET}|[A-Za-z0-9_/.:*^+=()-]|\\[._]*(?:(?=\w)[{CJK}])*)+")
_READ_AS_MARKUP = re.compile(r"\\(?=[^\w\s]|_)|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|\*")
_HAS_CJK = re.compile(f"[{CJK}]")


def positions(text: str) -> set[int]:
    """The indexes of the marks that must be shown as they are."""
    found = {at for match in _STARS.finditer(text) for at in range(*match.span())}
    spans = [(url, "\\*_~") for url in re.finditer(URL, text)]
    spans += [(path, "\\") for path in _WINDOWS_PATH.finditer(text)]
    spans += [(formula, "\\*_~[") for formula in re.finditer(f"{FORMULA}|{_ESCAPED_BRACKET}", text)]
    found |= {index.start() for index in re.finditer(INDEX, text)}
    for word in _WORD.finditer(text):
        if "_" in word[0] and _PATH_OR_NAME.search(word[0]):
            spans.append((word, "_"))
        if _KEEPS_BACKSLASHES.search(word[0]):
            spans.append((word, "\\"))
    return found | {at for span, marks in spans for at in range(*span.span()) if text[at] in marks}


def as_code(prose: str) -> str:
    """For a platform that reads Markdown itself: each term with such a mark becomes code."""
    marks = positions(prose)
    at_risk = {match.start() for match in _READ_AS_MARKUP.finditer(prose)} & marks

    def wrapped(term: re.Match[str]) -> str:
        start, end = term.span()
        if at_risk.isdisjoint(range(start, end)):
            return term[0]
        while prose[start] == "*" and start not in marks:
            start += 1
        while prose[end - 1] in "*.:" and end - 1 not in marks:
            end -= 1
        return f"{prose[term.start() : start]}`{prose[start:end]}`{prose[end : term.end()]}"

    return _TERM.sub(wrapped, prose) if at_risk else prose


def plugin(parser: "MarkdownIt") -> None:
    """Have the parser keep those marks, and read bold text in languages that use no spaces."""
    parser.inline.ruler.before("escape", "literal", _keep_literal)
    parser.inline.ruler.before("emphasis", "cjk_emphasis", _cjk_emphasis)
    interrupted = ["paragraph", "reference", "blockquote", "list"]
    parser.block.ruler.at("blockquote", _quote, {"alt": interrupted})
    parser.block.ruler.before("fence", "formula", _formula, {"alt": interrupted})
    parser.disable("entity")


def _quote(state: "StateBlock", start: int, end: int, silent: bool) -> bool:
    """A line that begins with `>=` is a comparison."""
    from markdown_it.rules_block import blockquote

    is_comparison = state.src.startswith(">=", state.bMarks[start] + state.tShift[start])
    return not is_comparison and blockquote(state, start, end, silent)


def _formula(state: "StateBlock", start: int, end: int, silent: bool) -> bool:
    """LaTeX on lines of its own, where a lone `=` would make a heading, and a leading `-` a bullet."""

    def line(at: int) -> str:
        return state.src[state.bMarks[at] + state.tShift[at] : state.eMarks[at]].rstrip()

    if line(start) not in _FORMULA_ENDS or state.is_code_block(start):
        return False
    for last in range(start + 1, min(end, start + _MAX_FORMULA_LINES)):
        if line(last) in ("", "\\[") or "`" in line(last) or state.sCount[last] < state.blkIndent:
            break
        if line(last) == _FORMULA_ENDS[line(start)]:
            if not silent:
                token = state.push("formula", "", 0)
                token.content = state.getLines(start, last + 1, state.sCount[start], False)
                token.markup, token.map, state.line = line(start), [start, last + 1], last + 1
            return True
    return False


def _keep_literal(state: "StateInline", silent: bool) -> bool:
    if state.src[state.pos] not in "\\*_~[":
        return False
    known = state.env.setdefault("literals", {})
    if state.src not in known:
        known[state.src] = positions(state.src)
    if state.pos not in known[state.src]:
        return False
    if not silent:
        state.pending += state.src[state.pos]
    state.pos += 1
    return True


def _cjk_emphasis(state: "StateInline", silent: bool) -> bool:
    """The standard wants a space beside stars that touch punctuation, which Chinese and Japanese lack."""
    from markdown_it.rules_inline.state_inline import Delimiter

    start, end = state.pos, state.pos + 2
    if silent or state.src[start : min(end, state.posMax)] != "**":
        return False
    before, after = state.src[start - 1 : start], state.src[end : end + 1]
    if "*" in before + after or not _HAS_CJK.search(before + after):
        return False
    for _ in range(2):
        state.push("text", "", 0).content = "*"
        can_open, can_close = bool(after.strip()), bool(before.strip())
        state.delimiters.append(Delimiter(ord("*"), 2, len(state.tokens) - 1, -1, can_open, can_close))
    state.pos = end
    return True
