"""The work that every contestant does, through its own `say(conversation, text)`."""

import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor


def expected_reply(a, b, number):
    return f"It is {a + b}. I have seen {number} questions and {number} results."


def turn(say, conversation, number):
    """One turn with one tool call. The reply proves that the tool ran and that all history was sent."""
    a, b = random.randrange(1000), random.randrange(1000)
    reply = say(conversation, f"What is {a} plus {b}?")
    if reply != (expected := expected_reply(a, b, number)):
        raise AssertionError(f"Expected {expected!r} and got {reply!r}")


def fresh_turns(say, clients, seconds):
    """How many new conversations the clients had, and in how many seconds."""
    began = time.perf_counter()

    def client(_):
        turns = 0
        while time.perf_counter() < began + seconds:
            turn(say, uuid.uuid4().hex, 1)
            turns += 1
        return turns

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients))), time.perf_counter() - began
