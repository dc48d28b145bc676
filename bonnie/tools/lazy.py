"""Finishes work that a tool handed back undone: generators, awaitables and futures."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any

from bonnie.threads import Stop, Wakeup

MAX_ITEMS = 100_000  # an endless generator must not fill the memory


class Unfinished(Exception):
    """Why a result cannot be brought to its end."""


def finish(value: Any, stop: Stop) -> Any:
    """The value once its work is done. Raises whatever that work raises."""
    while True:
        if isinstance(value, Future):
            value = _wait(value, stop)
        elif inspect.isawaitable(value) or isinstance(value, AsyncIterable):
            value = _run_async(value, stop)
        elif isinstance(value, Iterator) or (isinstance(value, Iterable) and _has_no_text(value)):
            return _drain(iter(value), stop)
        elif inspect.isroutine(value) or isinstance(value, partial):
            raise Unfinished("it returned a function, which nothing calls")
        elif type(value).__module__ == "contextlib" and isinstance(
            value, AbstractContextManager | AbstractAsyncContextManager
        ):
            raise Unfinished("it returned a context manager, which nothing enters")
        else:
            return value
        stop.check()


def _has_no_text(value: Any) -> bool:
    """A table or an array describes itself better than a list of its items would."""
    kind: Any = type(value)
    return bool(kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__)


def _add(items: list[Any], item: Any) -> None:
    if len(items) == MAX_ITEMS:
        raise Unfinished(f"it was stopped after {MAX_ITEMS} items")
    items.append(item)


def _drain(iterator: Iterator[Any], stop: Stop) -> Any:
    items: list[Any] = []
    try:
        while True:
            _add(items, next(iterator))
            stop.check()
    except StopIteration as end:
        if end.value is None:
            return items
        return [*items, end.value] if items else finish(end.value, stop)
    finally:
        if inspect.isgenerator(iterator):
            iterator.close()


def _wait(future: Future[Any], stop: Stop) -> Any:
    wakeup = Wakeup()
    future.add_done_callback(lambda _: wakeup.notify())
    while not future.done():
        with stop.waking(wakeup.notify):
            wakeup.wait(60)
    return future.result()


def _run_async(value: Awaitable[Any] | AsyncIterable[Any], stop: Stop) -> Any:
    import asyncio  # slow to import, and seldom needed

    async def outcome() -> Any:
        if inspect.isawaitable(value):
            return await value
        items: list[Any] = []
        async for item in value:
            _add(items, item)
            stop.check()
        return items

    async def until_stopped() -> Any:
        task = asyncio.ensure_future(outcome())
        with stop.waking(partial(task.get_loop().call_soon_threadsafe, task.cancel)):
            return await task

    if asyncio.isfuture(value) and value.get_loop().is_running():  # on another thread
        return asyncio.run_coroutine_threadsafe(outcome(), value.get_loop())
    try:
        return asyncio.run(until_stopped())
    except asyncio.CancelledError:
        stop.check()
        raise
