"""A model's Markdown for the terminal, whole or as it arrives."""

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown, TableElement
from rich.segment import Segment
from rich.text import Text

from bonnie.cli.terminal import printable
from bonnie.markdown import BoundedMarkdown, TooComplex

# HTML and link definitions are left as text. Parsed, they are not drawn, and `List<int>` would be lost.
_parser = BoundedMarkdown("commonmark", {"html": False, "maxNesting": 100})
_parser.enable(["strikethrough", "table"]).disable("reference")
DEEPEST = 16  # levels of tokens; each list or quote inside another leaves less room for its text
MAX_COLOURED_LINE = 500  # some of the patterns that colour code take quadratic time in a line
MAX_CELLS = 3000  # of tables, which are slow to lay out


class _FoldingTable(TableElement):
    """A cell that is too wide goes on below, where rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in getattr(table, "columns", ()):
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements = Markdown.elements | {"table_open": _FoldingTable}


class SafeMarkdown:
    """Made safe after parsing too, as an entity or an escaped URL can spell a control character."""

    def __init__(self, text: str, *, last_lines: int | None = None) -> None:
        self._text = printable(text)
        self._last_lines = last_lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        lines = console.render_lines(_drawable(self._text), options, pad=False)
        while lines and not any(segment.text.strip() for segment in lines[0]):
            del lines[0]
        for line in lines[-self._last_lines :] if self._last_lines else lines:
            yield from (Segment(printable(segment.text), segment.style) for segment in line)
            yield Segment.line()


def _drawable(text: str) -> Markdown | Text:
    try:
        tokens = _parser.parse(text)
    except TooComplex:
        return Text(text)
    if (
        any(token.level > DEEPEST for token in tokens)
        or sum(each.tag == "td" for each in tokens) > 2 * MAX_CELLS
    ):
        return Text(text)
    for token in tokens:
        if token.type == "fence" and max(map(len, token.content.split("\n"))) > MAX_COLOURED_LINE:
            token.info = ""
        for inline in token.children or ():
            inline.content = printable(inline.content)
            if inline.type == "softbreak":  # in a chat, a line break is meant
                inline.type = "hardbreak"
    markdown = _Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = tokens
    return markdown


def finished_part(text: str) -> int:
    """How much of a text that is still arriving is whole blocks, which no later text can change."""
    # The unfinished line is left out: "-" looks like a heading's underline, and "1" like a paragraph.
    lines = text.split("\n")[:-1]
    try:
        tokens = _parser.parse("".join(f"{line.replace(chr(13), ' ')}\n" for line in lines))
    except TooComplex:
        return 0
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    return sum(len(line) + 1 for line in lines[: starts[-1]]) if len(starts) > 1 else 0
