"""Publishes the results of turns that no NATS message waits for.

A task's question may be answered over HTTP or in the console, or expire. The outcome of
what follows is saved in the outbox with its turn, and goes from there to the result subject.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from bonnie.nats.service import LogOnce
from bonnie.nats.tasks import messages
from bonnie.runner.runtime import POLL_SECONDS, Runtime
from bonnie.store import attachments, outbox
from bonnie.store.outbox import Post
from bonnie.store.records import Question
from bonnie.threads import spawn
from bonnie.values import Run

# Given the task's ID, the run as its turn left it, and an ID that is the same on every try.
Publish = Callable[[str, Run, str], object]


@contextmanager
def publishing(runtime: Runtime, publish: Publish) -> Iterator[None]:
    wake, ending = threading.Event(), threading.Event()
    trouble = LogOnce("A task's result is not published yet")

    def work() -> None:
        while not ending.is_set():
            wake.clear()
            try:
                while not ending.is_set() and _publish_due(runtime, publish):
                    trouble.over()
            except Exception as error:
                trouble.note(error)
            wake.wait(POLL_SECONDS)

    forget = runtime.bus.listen(outbox.TOPIC, lambda value: wake.set())
    thread = spawn("nats-results", work)
    try:
        yield
    finally:
        forget()
        ending.set()
        wake.set()
        thread.join()


def _publish_due(runtime: Runtime, publish: Publish) -> bool:
    """Publish each task's oldest waiting result. Returns whether there was any."""
    with runtime.journal.read() as db:
        tasks = [target for channel, target, *_ in outbox.next_posts(db) if channel == messages.CHANNEL]
        posts = [post for task_id in tasks if (post := outbox.head(db, messages.CHANNEL, task_id))]
    for post in posts:
        outcome = replace(_outcome(post), files=attachments.described(post.run_id, post.listed_files))
        publish(post.destination.target, outcome, f"bonnie.nats.result.{post.id}")
        post.parts = [post.text]
        with runtime.journal.transaction() as tx:
            outbox.add_receipt(tx, post, {})
    return bool(posts)


def _outcome(post: Post) -> Run:
    if post.question:
        return Run(
            post.run_id, "waiting", response=post.text, suspend=Question.from_json(post.question).to_suspend()
        )
    if post.kind == "failure":
        return Run(post.run_id, "failed", error=post.text)
    if post.kind == "reply":
        return Run(post.run_id, "completed", response=post.text)
    return Run(post.run_id, "cancelled")
