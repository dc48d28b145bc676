"""A signal as its sender gives it, checked in the same way wherever the agent is."""

import json
from dataclasses import dataclass
from typing import Any

from bonnie.errors import BadRequest, TooLarge
from bonnie.redaction import scrub

MAX_KEY_CHARACTERS = 200
MAX_DATA_BYTES = 64 * 1024


@dataclass(frozen=True)
class Signal:
    key: str
    data: Any = None
    idempotency_key: str = ""

    def __post_init__(self) -> None:
        check_key(self.key)
        repeat = self.idempotency_key
        fits_a_header = isinstance(repeat, str) and repeat.isascii() and repeat.isprintable()
        if not fits_a_header or repeat != repeat.strip() or len(repeat) > MAX_KEY_CHARACTERS:
            raise BadRequest(
                f"An idempotency key is up to {MAX_KEY_CHARACTERS} printable ASCII characters,"
                " with no space at either end."
            )
        try:
            size = len(self.json.encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise BadRequest(f"A signal's data must be JSON: {error}.") from None
        if size > MAX_DATA_BYTES:
            raise TooLarge(f"A signal's data is over the limit of {MAX_DATA_BYTES} bytes.")

    @property
    def json(self) -> str:
        return json.dumps(self.data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def check_key(key: object) -> None:
    # Bytes in a URL that are not UTF-8 all become U+FFFD, and would lead to one key.
    is_text = isinstance(key, str) and key.isprintable() and "\ufffd" not in key and scrub(key) == key
    if not (is_text and 0 < len(str(key)) <= MAX_KEY_CHARACTERS):
        raise BadRequest(
            f"A signal's key is 1 to {MAX_KEY_CHARACTERS} printable characters, and holds no credential."
        )
