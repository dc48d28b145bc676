"""The HTTP server under a fake platform. Unlike a WSGI one, it can hang up in place of an answer."""

import io
import json
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from bonnie.values import File


@dataclass
class Call:
    """A request to the platform. `data` holds its query, and its JSON or form."""

    method: str
    path: str
    headers: Mapping[str, str]  # with names in lower case
    data: dict[str, Any]
    files: dict[str, File] = field(default_factory=dict)  # by form field; a raw body is under ""


@dataclass
class Reply:
    body: Any = None  # JSON, or bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, answer: Callable[[Call], Reply | None]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), name="fake-platform", daemon=True).start()


def _parse(content_type: str, raw: bytes) -> tuple[dict[str, Any], dict[str, File]]:
    media_type, options = parse_options_header(content_type)
    if media_type == "application/octet-stream":
        return {}, {"": File("", media_type, raw)}
    if media_type != "multipart/form-data":
        return json.loads(raw) if raw and "json" in media_type else dict(parse_qsl(raw.decode())), {}
    _, form, parts = FormDataParser().parse(io.BytesIO(raw), media_type, len(raw), options)
    files = {}
    for name, part in parts.items():
        files[name] = File(part.filename or "", part.mimetype, part.read())
        part.close()
    return form.to_dict(), files


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 30
    server: Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def serve(self) -> None:
        address, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        raw = self.rfile.read(length)
        reply = None
        if len(raw) == length:  # or else the caller was killed while it wrote
            data, files = _parse(self.headers.get("Content-Type", ""), raw)
            headers = {name.lower(): value for name, value in self.headers.items()}
            call = Call(self.command, address.path, headers, dict(parse_qsl(address.query)) | data, files)
            reply = self.server.answer(call)
        if reply is None:
            self.close_connection = True
            return
        is_raw = isinstance(reply.body, bytes)
        body = reply.body if is_raw else b"" if reply.body is None else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        media_type = "application/octet-stream" if is_raw else "application/json"
        for name, value in {"Content-Type": media_type, "Content-Length": len(body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def log_message(self, format: str, *arguments: Any) -> None:
        pass
