"""Publishes the results that no JetStream message waits for.

Those are all the results of Core tasks, and what follows when a task's question is answered over HTTP or in
the console, or expires. Each is saved in the outbox with its turn, so whichever process leads can publish it.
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


class LateResults:
    def __init__(self, runtime: Runtime, publish: Publish) -> None:
        self._runtime, self._publish = runtime, publish
        self._lock = threading.Lock()

    @contextmanager
    def publishing(self) -> Iterator[None]:
        wake, ending = threading.Event(), threading.Event()
        trouble = LogOnce("A task's result is not published yet")

        def work() -> None:
            while not ending.is_set():
                wake.clear()
                try:
                    while not ending.is_set() and self.publish_due():
                        trouble.over()
                except Exception as error:
                    trouble.note(error)
                wake.wait(POLL_SECONDS)

        forget = self._runtime.bus.listen(outbox.TOPIC, lambda value: wake.set())
        thread = spawn("nats-results", work)
        try:
            yield
        finally:
            forget()
            ending.set()
            wake.set()
            thread.join()

    def publish_due(self) -> bool:
        """Publish each task's oldest waiting result. Returns whether there was any."""
        journal = self._runtime.journal
        with self._lock:
            with journal.read() as db:
                tasks = [
                    target for channel, target, *_ in outbox.next_posts(db) if channel == messages.CHANNEL
                ]
                posts = [post for task_id in tasks if (post := outbox.head(db, messages.CHANNEL, task_id))]
            for post in posts:
                if self._runtime.stopping.is_set():  # the next leader may be publishing these already
                    return False
                outcome = replace(_outcome(post), files=attachments.described(post.run_id, post.listed_files))
                self._publish(post.destination.target, outcome, f"bonnie.nats.result.{post.id}")
                post.parts = [post.text]
                with journal.transaction(concurrent=True) as tx:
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
