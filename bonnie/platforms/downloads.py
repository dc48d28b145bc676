"""Fetches a message's files: only from the platform's own hosts, and within limits."""

import mimetypes
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urljoin, urlsplit

from bonnie.platforms import web
from bonnie.platforms.errors import PlatformError, Refused, TryLater
from bonnie.protocols import Fetched
from bonnie.threads import Stop
from bonnie.values import File, Json
from bonnie.wire import MAX_FILE_BYTES, MAX_FILES

if TYPE_CHECKING:
    from requests import Response

SECONDS = 60  # for one file
TRIES = 3
REDIRECTS = 3
ELSEWHERE = "it is not on the platform's own hosts."


def reference(name: str, media_type: str, size: int, where: str) -> Json:
    """A file as it is saved with its message, until it is fetched."""
    return {
        "name": " ".join(name.split())[:200] or "file",
        "type": media_type[:100],
        "size": size,
        "at": where,
    }


@dataclass(frozen=True)
class Downloads:
    api_url: str  # its origin is trusted too, for a self-hosted server
    hosts: Sequence[str]
    headers: Mapping[str, str] = field(default_factory=dict)
    locate: Callable[[Json], Json] = dict  # completes a reference whose `at` is not yet a URL
    folder: Path | None = None  # where a server on this machine keeps the files that it names by path

    def is_own(self, url: str) -> bool:
        # Parsers disagree on backslashes and user names, so an address with either is refused.
        if not (match := re.match(r"(https?://[A-Za-z0-9.:\[\]-]+)/", url)):
            return False
        api = urlsplit(self.api_url)
        return match[1].lower() in (
            f"{api.scheme}://{api.netloc}",
            *(f"https://{host}" for host in self.hosts),
        )

    def fetch(self, references: Sequence[Json], stop: Stop) -> Fetched:
        files: list[File] = []
        notes = []
        for each in references[:MAX_FILES]:
            try:
                files.append(self._with_retries(each, MAX_FILE_BYTES - sum(len(f.data) for f in files), stop))
            except PlatformError as error:
                notes.append(f"{each['name']} was sent, but could not be fetched: {error}")
        if len(references) > MAX_FILES:
            notes.append(f"{len(references) - MAX_FILES} more files were left out: the limit is {MAX_FILES}.")
        return Fetched(files=files, notes=notes)

    def _with_retries(self, file: Json, room: int, stop: Stop) -> File:
        for attempt in range(1, TRIES):
            try:
                return self._download(file, room, stop)
            except TryLater as error:
                stop.sleep(min(max(error.seconds, attempt / 2), 10))
        return self._download(file, room, stop)

    def _download(self, file: Json, room: int, stop: Stop) -> File:
        if file["size"] > room or (file := self.locate(file))["size"] > room:
            raise _too_large()
        media_type = file["type"] or mimetypes.guess_type(file["name"])[0] or "application/octet-stream"
        media_type, url = media_type.partition(";")[0].strip(), file["at"]
        if self.folder and url.startswith("/"):
            return File(file["name"], media_type, _read_below(self.folder, url, room))
        for _ in range(REDIRECTS + 1):
            stop.check()
            if not self.is_own(url):
                raise Refused(ELSEWHERE)
            try:
                response = web.request("GET", url, headers=self.headers, stream=True)
            except ValueError:  # from a redirect to something that is no address
                raise Refused(ELSEWHERE) from None
            with response:
                if response.is_redirect:
                    url = urljoin(url, response.headers["Location"])
                    continue
                if response.status_code != 200:
                    message = f"the platform answered {response.status_code}."
                    raise web.fault(response.status_code, message, seconds=web.retry_after(response.headers))
                if "text/html" in response.headers.get("Content-Type", "") and "text/" not in media_type:
                    raise Refused("the platform sent a web page in its place. The bot may lack a permission.")
                return File(file["name"], media_type, _read(response, room, stop))
        raise Refused("it was redirected too often.")


def _read(response: "Response", room: int, stop: Stop) -> bytes:
    from urllib3.exceptions import HTTPError

    def wake() -> None:
        with suppress(OSError, ValueError, RuntimeError):
            response.raw.shutdown()

    data, deadline = bytearray(), time.monotonic() + SECONDS
    try:
        with stop.waking(wake):
            while chunk := response.raw.read1(65536, decode_content=True):
                data += chunk
                if len(data) > room:
                    raise _too_large()
                if time.monotonic() > deadline:
                    raise Refused(f"it took more than {SECONDS} seconds.")
    except (HTTPError, OSError):
        raise TryLater("the download was cut off.") from None
    finally:
        stop.check()
    return bytes(data)


def _read_below(folder: Path, name: str, room: int) -> bytes:
    try:
        if not (path := Path(name).resolve()).is_relative_to(folder.resolve()) or not path.is_file():
            raise Refused("it is not in the server's folder of files.")
        if path.stat().st_size > room:
            raise _too_large()
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise Refused(f"it cannot be read from the server's folder ({type(error).__name__}).") from None


def _too_large() -> Refused:
    return Refused(f"it is too large. A message's files may total {MAX_FILE_BYTES // 2**20} MiB.")
