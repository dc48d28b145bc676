"""Serves a file that a tool attached. Its content may be anyone's, so no browser may run it as ours."""

import re
from urllib.parse import quote

from flask import Response

from bonnie.values import File

# A page could load these as its own script or style, whatever Content-Disposition says.
_ACTIVE = re.compile(r"html|[/+]xml\b|xsl|script|css|wasm|^multipart/", re.IGNORECASE)


def download_response(file: File) -> Response:
    in_ascii = re.sub(r"[^\w. -]", "_", file.filename, flags=re.ASCII)
    disposition = f'attachment; filename="{in_ascii}"'
    if in_ascii != file.filename:
        disposition += f"; filename*=UTF-8''{quote(file.filename, safe='')}"
    headers = {
        "Content-Disposition": disposition,
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    media_type = "application/octet-stream" if _ACTIVE.search(file.media_type) else file.media_type
    return Response(file.data, headers=headers, content_type=media_type)
