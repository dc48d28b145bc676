"""The command line's small parsers and its rendering."""

import io
import json
import re
import unicodedata
from contextlib import redirect_stdout, suppress

import click
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from rich.console import Console

from bonnie.cli.chat.markdown import SafeMarkdown, finished_part
from bonnie.cli.connection import url_for
from bonnie.cli.options import seconds
from bonnie.cli.serve import bind_for
from bonnie.cli.terminal import echo_json, one_line, printable

MARKS = [
    "\n",
    "\n\n",
    " ",
    "# ",
    "- ",
    "1. ",
    "> ",
    "```",
    "`",
    "**",
    "<",
    ">",
    "|",
    "-|-",
    "[",
    "](",
    ")",
    "!",
]
TRICKS = ["\x1b", "\x9b", "\r", "&#13;", "&#27;", "&#x202e;", "<http://a/%1b%07>", "word"]
markdown = st.lists(st.sampled_from(MARKS + TRICKS), max_size=30).map("".join)


def drawn(text, width=60):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(SafeMarkdown(text))
    return console.file.getvalue()


def controls(text):
    return [
        each
        for each in text
        if each == "\u202e" or (unicodedata.category(each) == "Cc" and each not in "\n\t")
    ]


@given(st.text(st.characters()))
def test_printable_keeps_everything_but_controls(text):
    assert controls(printable(text)) == []
    assert "\n" not in one_line(text, 9) and len(one_line(text, 9)) <= 9
    rest = iter(printable(text))
    assert all(each in rest for each in text if each.isprintable())


@given(st.text())
def test_json_is_safe_and_exact(text):
    with redirect_stdout(io.StringIO()) as output:
        echo_json({text: text})
    assert (controls(output.getvalue()), json.loads(output.getvalue())) == ([], {text: text})


@given(markdown)
def test_markdown_spells_no_control(text):
    assert controls(drawn(text)) == []


@pytest.mark.parametrize(
    "text",
    [
        "Use Map<needle> here",
        "<div>needle</div>",
        "[red]needle[/red] [/bold]",
        "> " * 200 + "needle",
        "- " * 40 + "needle",
        "[a](http://needle)",
        "[1]: http://needle",
        "| a |\n|-|\n| " + "x" * 70 + "needle |",
        "```\n" + "x" * 70 + "needle\n```",
    ],
)
def test_markdown_loses_no_text(text):
    assert "needle" in re.sub(r"\s", "", drawn(text))


@given(markdown, markdown)
@example("one\n\n```\ncode\n\nmore\n", "```\n")
def test_finished_part_is_whole_lines_and_only_grows(text, more):
    end = finished_part(text)
    assert end == 0 or text[end - 1] == "\n"
    assert finished_part(text + more) >= end or "|" in text + more  # a table takes the line before it


def test_code_and_lists_are_not_split():
    assert finished_part("one\n\n```\ncode\n\nmore\n") == len("one\n\n")
    assert finished_part("1. a\n\n2. b\n\n3") == 0


@pytest.mark.parametrize(
    ("addr", "bind", "url"),
    [
        (":8080", "0.0.0.0:8080", "http://127.0.0.1:8080"),
        ("8080", "0.0.0.0:8080", "http://127.0.0.1:8080"),
        ("0.0.0.0:1", "0.0.0.0:1", "http://127.0.0.1:1"),
        ("localhost:1", "localhost:1", "http://localhost:1"),
        ("[::1]:1", "[::1]:1", "http://[::1]:1"),
    ],
)
def test_addresses(addr, bind, url):
    assert (bind_for(addr), url_for(addr), url_for(f"{addr}/agent")) == (bind, url, f"{url}/agent")


def test_lengths_of_time():
    assert list(map(seconds, ["30", "30s", "1m30s", "1h", "500ms", "1.5m"])) == [30, 30, 90, 3600, 0.5, 90]


@given(st.text() | st.text("0123456789:.[]hms²/"))
def test_options_give_a_value_or_a_usage_error(text):
    with suppress(click.BadParameter):
        assert seconds(text) >= 0
    with suppress(click.BadParameter):
        assert text.startswith(("unix:", "fd://")) or 0 <= int(bind_for(text).rpartition(":")[2]) < 65536
