"""Server-sent events, fed with all that one read gave. The usual readers pull one event at a time."""

from codecs import BOM_UTF8


class SseParser:
    """Only an event's data is kept, because every provider repeats the name there."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._is_after_return = False

    def feed(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        if self._is_after_return:
            data = data.removeprefix(b"\n")
        self._is_after_return = data.endswith(b"\r")
        lines = data.splitlines()
        unfinished = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        if lines:
            lines[0] = b"".join([*self._line, lines[0]]).removeprefix(BOM_UTF8)
            self._line.clear()
        if unfinished:
            self._line.append(unfinished)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events
