"""Calls that nothing can interrupt, such as a name look-up, made so that a cancel need not wait for them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

from bonnie.threads import Stop, spawn

T = TypeVar("T")


def call_stoppably(function: Callable[[], T], stop: Stop, abandoned: Callable[[], None] = lambda: None) -> T:
    """Wait for `function` on another thread. After a stop, `abandoned` runs once the function has ended."""
    outcome: Future[T] = Future()
    is_over = threading.Event()
    context = copy_context()

    def work() -> None:
        try:
            outcome.set_result(context.run(function))
        except BaseException as error:
            outcome.set_exception(error)
        is_over.set()

    with stop.waking(is_over.set):
        spawn("model", work)
        is_over.wait()
    if stop.is_set():
        outcome.add_done_callback(lambda _: abandoned())
        stop.check()
    return outcome.result()
