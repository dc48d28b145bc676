"""Reads a streamed response in as few pieces as its timing allows."""

from contextlib import suppress
from http.client import HTTPException
from typing import Any

from urllib3.exceptions import HTTPError
from urllib3.util import wait_for_read

READ_BYTES = 64 * 1024
READ_ERRORS = (HTTPError, HTTPException, OSError)
END_SECONDS = 0.05  # a new connection would cost more than this wait


class ResponseBody:
    def __init__(self, response: Any, sock: Any) -> None:
        self._response, self._sock = response, sock
        self._raw = response._fp  # http.client's response, which urllib3's wraps
        # A read gives one chunk, often one word. For plain chunks the wrapper only multiplies that cost.
        is_plain = response.chunked and "content-encoding" not in response.headers
        self._read1 = self._raw.read1 if is_plain else response.read1
        self._failure: Exception | None = None

    def read_available(self) -> bytes:
        """Wait for more of the body, and return all that has come. At its end that is nothing."""
        if self._failure:
            raise self._failure
        data: bytes = self._read()
        try:
            while data and len(data) < READ_BYTES and self._has_more():
                data += self._read()
        except READ_ERRORS as error:  # what came before a break still counts
            self._failure = error
        return data

    def read_end(self) -> None:
        """Only a connection whose response was read to its end goes back to the pool."""
        with suppress(*READ_ERRORS):
            for _ in range(3):  # at most a last blank line or `[DONE]`, and the end itself
                if not (self._failure or self._raw.isclosed()):
                    self._sock.settimeout(END_SECONDS)
                    self._read()

    def _read(self) -> bytes:
        data: bytes = self._read1(READ_BYTES)
        if not data:
            self._response.release_conn()
        return data

    def _has_more(self) -> bool:
        if self._raw.isclosed():
            return False
        # The line end of the last chunk is still unread, so this look at the buffer does not wait.
        is_buffered = self._raw.chunked and len(self._raw.fp.peek()) > len(b"\r\n")
        return is_buffered or wait_for_read(self._sock, 0)
