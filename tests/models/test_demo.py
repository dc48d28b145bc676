import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bonnie.models.demo import NOTICE, DemoModel
from bonnie.protocols import Prompt
from bonnie.threads import Stop
from bonnie.tools.function import from_function
from bonnie.tools.human import human_tools
from bonnie.values import Message


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}."


def add(a: int, b: float) -> float:
    """Add two numbers."""
    return a + b


def paint(colour: Literal["red", "sea green"], coats: int = 1) -> str:
    """Paint the door."""
    return f"{coats} of {colour}"


TOOLS = [get_weather, add, paint]
SPECS = [tool.spec for tool in [*map(from_function, TOOLS), *human_tools()]]


def reply_to(text):
    return DemoModel().complete(Prompt("", [Message("user", text)], SPECS), lambda *_: None, Stop()).message


@pytest.mark.parametrize(
    ("text", "name", "arguments"),
    [
        ("What is the weather in New York?", "get_weather", {"city": "New York"}),
        ('"Oslo" weather, please', "get_weather", {"city": "Oslo"}),
        ("Add 2 and -3.5.", "add", {"a": 2, "b": -3.5}),
        ("Paint it sea green, coats=2", "paint", {"colour": "sea green", "coats": 2}),
        ("paint", "ask_human", {"question": "Which colour?", "options": ["red", "sea green"]}),
        ("Ask me something", "ask_human", {"question": "What shall I do next?"}),
    ],
)
def test_words_become_a_call(text, name, arguments):
    (call,) = reply_to(text).calls
    assert (call.name, json.loads(call.arguments)) == (name, arguments)


@given(st.lists(st.text() | st.sampled_from(["add", "paint", "weather", "a=", '"', "9" * 5000, "1.5"])))
def test_any_text_gets_a_reply_that_says_what_it_is(words):
    assert reply_to(" ".join(words)).text.endswith(NOTICE)


def test_it_asks_once_for_each_missing_argument_and_compacts(make_agent):
    desk = make_agent(model="demo", tools=TOOLS).at("desk")
    run = desk.respond(desk.send("add").suspend, "2")
    assert run.suspend.prompt == "Which b?"
    assert desk.respond(run.suspend, "3").response == f"5.0\n\n{NOTICE}"
    desk.compact()
    assert "without the b" in desk.respond(desk.send("add 1").suspend, "no idea").response


def test_it_gives_structured_output(serve):
    schema = {"type": "object", "properties": {"note": {"type": "string"}, "n": {"type": "integer"}}}
    output = serve(model="demo").say("Hello", output_schema=schema)["output"]
    assert (output["n"], output["note"].endswith(NOTICE)) == (0, True)
