"""What `bonnie chat` draws. It scrolls like any output, so the terminal keeps the conversation."""

import sys
import termios
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from bonnie.cli import run_views
from bonnie.cli.chat.markdown import SafeMarkdown, finished_part
from bonnie.cli.terminal import one_line, printable
from bonnie.values import Event, Message, Suspend

REFRESH_SECONDS = 0.1
SHOWN_MESSAGES = 20


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._spinner = Spinner("dots", style="dim")
        self._printed = ""  # of the reply that is arriving: its finished blocks
        self._arriving = ""  # and the rest
        self._split_at = 0.0
        self._last_reply = ""

    def note(self, text: str, style: str = "dim") -> None:
        self._console.print(Text(printable(text), style))

    def error(self, text: str) -> None:
        self.note(text, "red")

    def question(self, asked: Suspend) -> None:
        """As it was written: Markdown could hide a part of what is being approved."""
        self.note(run_views.question(asked, numbered=True), "bold yellow")

    def history(self, messages: Sequence[Message]) -> None:
        if len(messages) > SHOWN_MESSAGES:
            self.note(f"({len(messages) - SHOWN_MESSAGES} earlier messages are in `bonnie runs show`.)\n")
        for message in messages[-SHOWN_MESSAGES:]:
            if message.role == "user":
                self.note(f"> {message.text}\n", "bold")
            elif message.role == "tool":
                self._result(message.text, message.is_error)
            else:
                self._markdown(message.text)
                for call in message.calls:
                    self._call(call.name, call.arguments)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """While this is open, the unfinished block and a status line are drawn below the output."""
        self.status("Thinking")
        self._last_reply = ""
        self._console.line()
        live = Live(
            console=self._console,
            get_renderable=self._unfinished,
            refresh_per_second=1 / REFRESH_SECONDS,
            transient=True,
        )
        try:
            with _no_echo(), live:
                yield
        finally:
            self._end_reply()

    def status(self, text: str, hint: str = "Ctrl-C cancels") -> None:
        self._spinner.update(text=Text(f"{one_line(text, 40)}… ({hint})", "dim"))

    def event(self, event: Event) -> None:
        data = event.data or {}
        match event.type:
            case "message_update":
                self._add(data.get("Chunk", ""))
            case "message_end":
                self._end_reply(data.get("Content", ""))
            case "run_response" if event.text != self._last_reply:  # live events can be lost
                self._end_reply(event.text)
            case "run_turn":
                self._end_reply()
            case "tool_execution_start":
                self._call(data.get("ToolName", ""), data.get("ToolArgs", ""))
                self.status(f"Running {data.get('ToolName', '')}")
            case "tool_result":
                self._result(data.get("Result", ""), data.get("IsError", False))
                self.status("Thinking")
            case "retry":
                self._end_reply()
                self.note("The model's reply failed, and is being tried again.\n")
            case "compaction":
                self.note("The older messages were summarised.\n")

    def _unfinished(self) -> RenderableType:
        room = max(self._console.height - 3, 1)
        return Group(SafeMarkdown(self._arriving, last_lines=room), self._spinner)

    def _add(self, chunk: str) -> None:
        self._arriving += chunk
        if "\n" in chunk and time.monotonic() - self._split_at >= REFRESH_SECONDS:
            end = finished_part(self._arriving)
            finished, self._arriving = self._arriving[:end], self._arriving[end:]
            self._printed += finished
            self._markdown(finished)
            self._split_at = time.monotonic()

    def _end_reply(self, whole: str | None = None) -> None:
        rest = self._arriving if whole is None else whole.removeprefix(self._printed)
        self._printed = self._arriving = ""
        self._last_reply = whole or ""
        self._markdown(rest)

    def _markdown(self, text: str) -> None:
        if text.strip():
            self._console.print(Group(SafeMarkdown(text), ""))

    def _call(self, name: str, arguments: str) -> None:
        self.note(one_line(f"● {name} {arguments}", self._console.width), "cyan")

    def _result(self, text: str, is_error: bool) -> None:
        line = one_line(f"{'error: ' if is_error else ''}{text}", self._console.width - 4)
        self.note(f"  └ {line}\n", "red" if is_error else "dim")


@contextmanager
def _no_echo() -> Iterator[None]:
    """Keys typed during a turn wait for the next prompt, and do not land in the middle of the reply."""
    before = termios.tcgetattr(sys.stdin)
    quiet = [*before]
    quiet[3] &= ~termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
