"""What a provider's error means: try again, shorten the history, leave something out, or give up."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from bonnie.redaction import scrub

MAX_CAUSE_CHARS = 400
MAX_RETRY_AFTER_SECONDS = 24 * 3600

Kind = Literal["transient", "overflow", "opaque", "size", "content", "key", "final"]

_SPENT = re.compile(
    "insufficient_quota|credit_balance_exhausted|_spend_limit_exceeded|organization_usage_limit_exceeded"
    "|enforced_spend_limit_reached|request too large"
)
_OVERFLOW = re.compile(
    "context_length_exceeded|prompt is too long|exceed context limit|maximum context length"
    "|exceeds the available context size|exceeds the maximum number of tokens allowed"
)
_OPAQUE = re.compile("invalid_encrypted_content|bound to a different conversation|signature")
# Some servers answer 404 or 500 to a picture that their model cannot see.
_MEDIA = re.compile(r"(?<![a-z])(image|pdf|multimodal)")
_STATUS_OF_TYPE = {
    "invalid_request": 400,
    "invalid_prompt": 400,
    "invalid_image": 400,
    "authentication": 401,
    "billing": 402,
    "permission": 403,
    "not_found": 404,
    "request_too_large": 413,
}


class ProviderError(Exception):
    """One attempt failed. `wait` is how long the provider asks to be left alone."""

    def __init__(self, cause: str, kind: Kind = "transient", wait: float | None = None) -> None:
        super().__init__(scrub(cause)[:MAX_CAUSE_CHARS])
        self.kind, self.wait = kind, wait and min(wait, MAX_RETRY_AFTER_SECONDS)


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> ProviderError:
    text = body.decode(errors="replace")
    kind = _kind(status, text.lower())
    should_retry = headers.get("x-should-retry")
    if should_retry == "true":
        kind = "transient"
    elif should_retry == "false" and kind == "transient":
        kind = "final"
    # A 401 tends to quote part of the key.
    said = "the key was refused" if status == 401 else _message(text)
    return ProviderError(f"HTTP {status}: {said}".removesuffix(": "), kind, _wait(headers))


def from_event(error: Any) -> ProviderError:
    """An error inside a 200. One of no known type is the server's fault."""
    text = json.dumps(error)
    fields = error if isinstance(error, dict) else {}
    labels = f"{fields.get('type')} {fields.get('code')}"
    named = (status for label, status in _STATUS_OF_TYPE.items() if label in labels)
    status = int(found[0]) if (found := re.search(r"\b[45]\d\d$", labels)) else next(named, 500)
    return ProviderError(_message(text), _kind(status, text.lower()))


def refused(reason: str) -> ProviderError:
    return ProviderError(f"the provider withheld the reply ({reason})", "final")


def _kind(status: int, text: str) -> Kind:
    if status == 401:
        return "key"
    if _OVERFLOW.search(text):
        return "overflow"
    if status == 413:
        return "size"
    if _SPENT.search(text):
        return "final"
    if status == 400 and _OPAQUE.search(text):
        return "opaque"
    if status in (400, 415, 422) or (status in (404, 500) and "<html" not in text and _MEDIA.search(text)):
        return "content"
    return "transient" if status in (408, 409, 429) or status >= 500 else "final"


def _message(text: str) -> str:
    with suppress(ValueError, RecursionError, LookupError, AttributeError):
        found = json.loads(text)
        found = found[0] if isinstance(found, list) else found
        found = found.get("error") or found
        text = found if isinstance(found, str) else str(found["message"])
    return " ".join(text.split())


def _wait(headers: Mapping[str, str]) -> float | None:
    with suppress(ValueError):
        return max(0, float(headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        return max(0, float(headers.get("retry-after", "")))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    return None
