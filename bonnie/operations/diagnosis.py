"""The checks of `bonnie doctor` that belong to no channel: the journal and the model."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from bonnie.errors import BonnieError, TurnStopped
from bonnie.journal import Journal
from bonnie.operations import disk
from bonnie.operations.wording import duration, plural
from bonnie.protocols import ChatModel, Finding, Prompt
from bonnie.runner.events.relays import leader_answers
from bonnie.store import outbox, rejections, sqlite_upkeep
from bonnie.store.sqlite import SqliteBackend
from bonnie.threads import Stop
from bonnie.values import Message

MODEL_SECONDS = 30
LEAST_FREE_BYTES = 50_000_000
RECENT_SECONDS = 3600


class Advisory(Finding):
    """Worth a look, but it may be meant, so it is no fault."""


def of_journal(journal: Journal) -> Iterator[Finding]:
    """Creates no journal: one made by whoever runs this might not be the server's to write."""
    if not isinstance(journal.backend, SqliteBackend):
        yield from _contents(journal)
        return
    folder, place = journal.backend.folder, disk.nearest_existing(journal.backend.folder)
    if not place.is_dir() or not os.access(place, os.W_OK | os.X_OK):
        yield Finding(
            f"{place} is not a writable folder.", "Set BONNIE_JOURNAL to a writable folder of its own."
        )
        return
    if journal.backend.path.exists():
        yield from _contents(journal)
    else:
        yield Finding(f"The journal will be made in {folder} at the first start.")
    yield from _disk(folder, place)


def _contents(journal: Journal) -> Iterator[Finding]:
    backend = journal.backend
    name = backend.path if isinstance(backend, SqliteBackend) else journal.name
    try:
        if isinstance(backend, SqliteBackend) and (damage := sqlite_upkeep.damage(backend)):
            remedy = "Restore a backup; `bonnie backup --help` says how."
            yield Finding(f"{name} is damaged: {damage}", remedy)
            return
        with journal.read() as db:
            posts, refusals = outbox.backlog(db), rejections.counted(db)
    except BonnieError as error:
        yield Finding(
            str(error), "If the file is damaged, restore a backup; `bonnie backup --help` says how."
        )
        return
    serving = "A server owns it." if leader_answers(journal) else "No server is running on it."
    yield Finding(f"{name} is sound. {serving}")
    for channel, state, count, oldest in posts:
        if (age := time.time() - oldest) > 60 or state == "failed":
            text = f"{plural(count, 'post')} to {channel}: {state}, the oldest for {duration(age)}."
            yield Advisory(text, "`bonnie trace --problems` says why, and how to retry.")
    for each in refusals:
        if (age := time.time() - each.time) < RECENT_SECONDS:
            yield Advisory(f"A request on {each.channel} was refused {duration(age)} ago.", each.reason)


def _disk(folder: Path, place: Path) -> Iterator[Finding]:
    if (free := shutil.disk_usage(place).free) < LEAST_FREE_BYTES:
        yield Finding(f"Its disk has {free / 1e6:.0f} MB free.", "Free some room, or run `bonnie prune`.")
    if reason := disk.durability_warning(folder):
        yield Advisory(reason, disk.REMEDY)


def of_model(model: ChatModel | Callable[..., object]) -> Iterator[Finding]:
    """One small real call to each model, since a broken fallback shows only when it is needed."""
    if not isinstance(model, ChatModel):
        yield Finding("A function chooses the model for each caller, so none was called.")
        return
    for each in getattr(model, "models", [model]):
        if each.name == "demo":
            yield Advisory(
                "The model is the offline demo.", "Set BONNIE_MODEL to provider/name, and its API key."
            )
        else:
            yield _called(each)


def _called(model: ChatModel) -> Finding:
    remedy = "Check the model's name, its API key and its base URL."
    stop, retries, began = Stop(), [], time.monotonic()
    timer = threading.Timer(MODEL_SECONDS, stop.set)

    def progress(kind: str, text: str) -> None:
        if kind == "retry":
            retries.append(text)
            if len(retries) > 1:
                stop.set()

    timer.start()
    try:
        model.complete(Prompt("", [Message("user", "Reply with the one word: ready")]), progress, stop)
    except TurnStopped:
        cause = retries[-1] if retries else f"no reply within {MODEL_SECONDS} seconds."
        return Finding(f"{model.name} failed: {cause}", remedy)
    except BonnieError as error:
        return Finding(str(error), remedy)
    finally:
        timer.cancel()
    return Finding(f"{model.name} answered in {duration(time.monotonic() - began)}.")
