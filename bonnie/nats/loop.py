"""The one thread that runs nats-py, and the crossings between it and ordinary threads."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from bonnie.errors import Unavailable
from bonnie.threads import Workers, spawn

Result = TypeVar("Result")


class BrokerUnavailable(Unavailable):
    """The broker cannot be reached, or did not answer."""


class SharedLoop:
    """Runs while any of the process's connections needs it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which inherits none of the threads."""
        self.workers = Workers("nats-worker")
        self._lock = threading.Lock()
        self._users = 0

    def acquire(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._users:
                loop = self._loop = asyncio.new_event_loop()
                running = threading.Event()
                loop.call_soon(running.set)
                self._thread = spawn("nats-loop", lambda: _run(loop))
                running.wait()
            self._users += 1
            return self._loop

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    if leftovers := asyncio.all_tasks(loop):
        for task in leftovers:
            task.cancel()
        loop.run_until_complete(asyncio.wait(leftovers, timeout=1))
    loop.close()


shared = SharedLoop()
os.register_at_fork(after_in_child=shared.reset)


def call(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine on the loop and wait for it, though not for a loop that its host has stopped."""
    if not loop.is_running():
        work.close()
        raise BrokerUnavailable("The NATS connection's event loop is not running.")
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        while not wait([future], 1).done and loop.is_running():
            pass
        if not future.done() or future.cancelled():
            raise BrokerUnavailable("The NATS connection was closed.")
        return future.result()
    finally:
        if loop.is_running():
            future.cancel()  # after a KeyboardInterrupt


async def in_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """Run blocking work off the loop. The caller bounds how much of it there is."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(*arguments))
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:  # a SystemExit would end the loop
                future.set_exception(RuntimeError(type(error).__name__))

    shared.workers.run(run)
    return await asyncio.wrap_future(future)
