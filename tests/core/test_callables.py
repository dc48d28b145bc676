"""Any ordinary callable is a tool, and arguments are read as a small model means them."""

from __future__ import annotations

import asyncio
import functools
import json
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, NotRequired, TypedDict
from unittest.mock import Mock

import pydantic
import pytest

from bonnie import ConfigError, ToolContext, ToolError, tool
from bonnie.testing import call
from bonnie.tools.function import from_function

if TYPE_CHECKING:
    from decimal import Decimal


def price(shop: Decimal, item: str) -> Decimal:
    """Give a price."""
    return f"{shop} {item}"


@dataclass
class PriceList:
    """Give a price."""

    shop: str = "acme"

    def __call__(self, item: str):
        return price(self.shop, item)

    @tool("price")
    @classmethod
    def of_class(cls, item: str):
        """Give a price."""
        return price(cls.shop, item)


def by_position(ctx: ToolContext, item: str, /):
    """Give a price."""
    return price("acme", item)


async def slowly(item: str):
    """Give a price."""
    return price("acme", item)


def spelt_in_rust(code: Annotated[str, pydantic.Field(pattern="(?<=a)b")]): ...


def not_a_type(count: 3): ...


def order_of(shop: str, item: str): ...


@dataclass(frozen=True)
class Shops:
    """Give a price."""

    names: list[str]

    def __call__(self, item: str):
        return price(self.names[0], item)


def wrapped(wrapper):
    return functools.wraps(price)(wrapper)


class Till:
    @tool("price")
    @functools.wraps(PriceList.__call__, assigned=())
    def ring(this, *given, **named):
        """Give a price."""
        return PriceList()(*given, **named)


CALLABLES = {
    "supplied by a decorator": (tool(wrapped(lambda item: price("acme", item))), "price"),
    "wrapped method": (Till().ring, "price"),
    "frozen round a list": (Shops(["acme"]), "shops"),
    "dispatching": (functools.singledispatch(functools.wraps(slowly)(lambda item: f"acme {item}")), "slowly"),
    "wrapped by position": (functools.wraps(slowly)(lambda *given: price("acme", *given)), "slowly"),
    "partial": (partial(price, "acme"), "price"),
    "keyword": (tool(partial(price, shop="acme"), name="cost"), "cost"),
    "named": (tool("cost")(partial(price, "acme")), "cost"),
    "object": (PriceList(), "price_list"),
    "configured object": (tool(PriceList(), on_crash="retry"), "price_list"),
    "class method": (PriceList.of_class, "price"),
    "positional": (by_position, "by_position"),
    "cached": (partial(functools.cache(price), "acme"), "price"),
    "made synchronous": (functools.wraps(slowly)(lambda **given: asyncio.run(slowly(**given))), "slowly"),
}


@pytest.mark.parametrize(("function", "name"), CALLABLES.values(), ids=CALLABLES)
def test_a_callable_is_a_tool(serve, function, name):
    calls = [call(name, item="tea"), call(name, item="tea", shop="other")]
    api = serve(calls, "ok", tools=[function], human_input=False)
    api.say("go")
    (spec,), (good, bad) = api.model.prompts[-1].tools, api.model.prompts[-1].messages[-2:]
    assert (spec.description, list(spec.parameters["properties"])) == ("Give a price.", ["item"])
    assert good.text == "acme tea"
    assert "shop: Extra inputs" in bad.text


def test_wrapping_a_guarded_tool_keeps_its_approval():
    guarded = tool(price, approval=True)
    assert from_function(partial(guarded, "acme")).approval
    assert from_function(tool(partial(guarded, "acme"), name="cost")).approval
    assert not from_function(tool(partial(guarded, "acme"), approval=False)).approval


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (price, "parameter shop of the tool price cannot be read: name 'Decimal'"),
        (PriceList.__call__, "from an instance"),
        (tool(partial(slowly)), "slowly is async"),
        (max, "cannot be read"),
        (Mock(), "plain named parameters"),
        (spelt_in_rust, "parameter code .* look-around"),
        (not_a_type, "parameter count of the tool not_a_type"),
        (tool(lambda ctx: None, name="untyped"), "ctx: ToolContext"),
        (partial(price, wrong=1), "cannot be read"),
        (functools.wraps(order_of)(lambda thing: None), "decorator that takes other parameters"),
        (functools.wraps(order_of)(lambda ctx, *given, **named: None), "decorator that takes other"),
        (partial(wrapped(lambda item: None), "tea"), "decorator that takes other"),
    ],
)
def test_start_up_says_what_is_wrong(function, cause):
    with pytest.raises(ConfigError, match=cause):
        from_function(function)


def test_a_class_makes_its_own_defaults():
    class Basket(pydantic.BaseModel):
        items: list[str] = pydantic.Field(default_factory=list)

    made = from_function(Basket)
    assert made.run(ToolContext(), made.parse({})) == Basket(items=[])


def test_a_method_keeps_its_approval():
    class Bank:
        @tool(approval=True)
        def pay(self): ...

    assert from_function(Bank().pay).approval


class Line(TypedDict):
    names: list[str]
    parts: NotRequired[list[Line]]


def order(
    line: Line | None,
    city: Annotated[str, "The city name"] = "Leeds",
    most: Annotated[float, pydantic.Field(description="The cap.")] = float("inf"),
    pair: tuple[str, list[int]] = ("", []),
):
    """Place an order.

    Args:
        line: What to
            send.
        most: Overridden.
    """
    return line


def test_descriptions_reach_the_schema():
    schema = from_function(order).spec.parameters
    described = [each.get("description") for each in schema["properties"].values()]
    assert described == ["What to send.", "The city name", "The cap.", None]
    assert "Infinity" not in json.dumps(schema)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"line": '{"names": ["red"]}'}, {"line": {"names": ["red"]}}),
        ({"line": {"names": "['red']", "parts": None}}, {"line": {"names": ["red"]}}),
        (
            {"line": {"names": [], "parts": ['{"names": "[]"}']}},
            {"line": {"names": [], "parts": [{"names": []}]}},
        ),
        ({"line": "null", "city": "[1]"}, {"line": None, "city": "[1]"}),
        ({"line": None, "city": None, "pair": ["[1]", "[1]"]}, {"city": "Leeds", "pair": ("[1]", [1])}),
    ],
)
def test_arguments_are_read_as_meant(given, meant):
    parsed = from_function(order).parse(given)
    assert {key: parsed[key] for key in meant} == meant


@pytest.mark.parametrize("names", ["red", "[" * 5000, "[1]", None])
def test_what_has_no_clear_meaning_is_refused(names):
    with pytest.raises(ToolError, match=r"line\.names"):
        from_function(order).parse({"line": {"names": names}})


def test_the_approver_sees_the_list(serve):
    @tool(approval=True)
    def label(names: list[str], größe: int = 1):
        return names

    api = serve(call("label", names='["red", "big"]'), tools=[label], human_input=False)
    assert api.say("go")["suspend"]["arguments"] == {"names": ["red", "big"], "größe": 1}
    assert all(key.isascii() for key in api.model.prompts[0].tools[0].parameters["properties"])
