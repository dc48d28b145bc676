"""Saves the files of a reply to a folder."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from bonnie.client.conversation import Conversation
from bonnie.errors import BonnieError, NotFound
from bonnie.tools.outgoing import plain_name
from bonnie.values import File, RunFile


def save_files(conversation: Conversation, files: Sequence[RunFile], folder: Path) -> list[Path]:
    if not files:
        raise NotFound("The latest reply has no files.")
    downloaded = [conversation.download(file) for file in files]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return [_save(file, folder) for file in downloaded]
    except OSError as error:
        raise BonnieError(f"Cannot save to {folder}: {error.strerror}.") from None


def _save(file: File, folder: Path) -> Path:
    """The name is the server's choice, so it may neither leave the folder nor replace a file."""
    name = Path(plain_name(file.filename))
    for number in count(1):
        path = folder / (name if number == 1 else f"{name.stem}-{number}{name.suffix}")
        with suppress(FileExistsError), path.open("xb") as saved:
            saved.write(file.data)
            break
    return path
