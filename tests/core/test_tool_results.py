"""Whatever a tool returns, the model is told what happened."""

import asyncio
import dataclasses
import functools
import json
import operator
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date
from typing import Any

import pydantic
import pytest
from support import Api, until

from bonnie import Bonnie, ConfigError, File, Subagent, tool
from bonnie.testing import ScriptedModel, call
from bonnie.tools.function import from_function
from bonnie.tools.subagent import delegate_tool
from bonnie.tools.tool import ToolOutput

UNKNOWN = "Whether the call took effect is unknown."


def result_of(prompt):
    last = prompt.messages[-1]
    return f"{'error' if last.is_error else 'ok'}: {last.text}"


@pytest.fixture
def told(serve):
    def ask(make):
        api = serve(call("act"), result_of, tools=[tool(lambda: make(), name="act")])
        return api.say("go")["response"]

    return ask


async def pay():
    await asyncio.sleep(0)
    return "paid"


async def pay_each():
    yield await pay()


def steps(fail=False):
    yield "paid"
    if fail:
        raise ValueError("no stock")


def only_returns():
    yield from ()
    return "paid"


def in_pool(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function)


def circular():
    order = {"id": 7}
    return order.setdefault("self", order)


def nested(levels):
    return functools.reduce(lambda inner, _: [inner], range(levels), [])


@dataclasses.dataclass
class Box:
    held: Any


class Record(pydantic.BaseModel):
    held: Any
    password: pydantic.SecretStr = pydantic.SecretStr("hidden")


class Lazy:
    def __iter__(self):
        return steps()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def throw(error):
    raise error


WORKED = {
    "coroutine": (pay, "paid"),
    "async generator": (pay_each, '["paid"]'),
    "generator": (steps, '["paid"]'),
    "generator's return": (only_returns, "paid"),
    "future of a coroutine": (lambda: in_pool(pay), "paid"),
    "map of coroutines": (lambda: map(operator.call, [pay, pay]), '["paid","paid"]'),
    "iterable": (Lazy, '["paid"]'),
    "nested": (lambda: {"a": [Box(pay())], "b": pay_each()}, '{"a":[{"held":"paid"}],"b":["paid"]}'),
    "in a model": (lambda: Record(held=pay()), '{"held":"paid","password":"**********"}'),
    "bytes": (lambda: b"ok\xff", r'"ok\\xff"'),
    "bytes in a model": (lambda: Record(held=b"\xff"), r'{"held":"\\xff","password":"**********"}'),
    "surrogate": (lambda: {"a\ud800": "b\ud800"}, '{"a?":"b?"}'),
    "circular": (circular, '{"id":7,"self":"[circular reference]"}'),
    "repeated": (lambda: [[1]] * 2, "[[1],[1]]"),
    "keys": (lambda: {1: 1, date(2027, 1, 2): 2}, '{"1":1,"2027-01-02":2}'),
    "deep": (lambda: nested(5000), "[" * 100 + '"[nested too deeply to show]"' + "]" * 100),
    "unprintable": (Unprintable, '"[The tool ran, but this Unprintable cannot be shown.]"'),
    "output of no text": (lambda: ToolOutput({"a": 1}), '{"a":1}'),
    "file of text": (lambda: File("a.txt", "text/plain", "é"), "a.txt (text/plain)"),
    "files": (lambda: [File("a.txt", "text/plain", b"a")], '["a.txt (text/plain)"]'),
}


@pytest.mark.parametrize(("make", "text"), WORKED.values(), ids=WORKED)
def test_a_tool_that_worked_is_a_success(told, make, text):
    assert told(make) == f"ok: {text}"


UNFINISHED = {
    "generator": (lambda: steps(fail=True), "no stock"),
    "nested": (lambda: {"a": steps(fail=True)}, "no stock"),
    "in a model": (lambda: Record(held=steps(fail=True)), "no stock"),
    "future": (lambda: Record(held=in_pool(lambda: 1 / 0)), "ZeroDivisionError"),
    "endless": (lambda: iter(int, 1), "100000 items"),
    "function": (lambda: functools.partial(print), "nothing calls"),
    "context manager": (contextmanager(steps), "nothing enters"),
}


@pytest.mark.parametrize(("make", "cause"), UNFINISHED.values(), ids=UNFINISHED)
def test_work_that_did_not_finish_is_no_success(told, make, cause):
    text = told(make)
    assert text.startswith("error: The tool did not finish") and cause in text and text.endswith(UNKNOWN)


def test_an_exception_that_cannot_be_printed_is_named(told):
    assert told(lambda: throw(Unprintable())) == "error: Unprintable"


@pytest.mark.parametrize("make", [Future, lambda: asyncio.sleep(600)])
def test_cancel_ends_the_wait_for_a_result(serve, make):
    entered = threading.Event()
    api = serve(call("act"), tools=[tool(lambda: entered.set() or make(), name="act")])
    run_id = api.begin("go")
    entered.wait(30)
    api.ok(f"/runs/{run_id}/cancel", {})
    until(lambda: UNKNOWN in api.history(run_id)[-1][1])


def test_an_async_generator_is_refused_at_start_up():
    with pytest.raises(ConfigError, match="pay_each is async"):
        Bonnie(model="demo", tools=[pay_each]).create_app()


def test_teardown_sees_a_failure_and_its_own_leaves_the_effect_unknown(make_agent, listen):
    ran, seen = [], []

    def act(divisor: int) -> float:
        ran.append(divisor)
        return 6 / divisor

    def commit(error):
        if ran:
            seen.append(type(error))
            if ran.pop():
                raise OSError("the commit failed")

    model = ScriptedModel(call("act", divisor=2), result_of, call("act", divisor=0), result_of)
    host = make_agent(model=model, tools=[act]).create_app()
    host.teardown_appcontext(commit)
    api = Api(listen(host))
    text = api.say("go")["response"]
    assert text.startswith("error: OSError: the commit failed")
    assert text.endswith(f"{UNKNOWN} The tool's own result: 3.0")
    assert api.say("go")["response"] == "error: ZeroDivisionError: division by zero"
    assert seen == [type(None), ZeroDivisionError]


def test_timeout_and_parallel_are_settings_of_a_tool():
    made = from_function(tool(circular, timeout=20, parallel=True))
    assert (made.timeout, made.parallel) == (20, True)
    assert delegate_tool([Subagent("clerk", instructions="Help.")]).parallel


@pytest.mark.parametrize(
    "bad", [*({"timeout": each} for each in (0, "5", True, json.loads("NaN"))), {"parallel": "no"}]
)
def test_unusable_timeout_and_parallel_are_refused(bad):
    with pytest.raises(ConfigError, match=f"circular has {min(bad)}="):
        from_function(tool(circular, **bad))
