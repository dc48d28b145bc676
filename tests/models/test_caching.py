"""A conversation's history is read from the provider's cache, although each turn's context lines change."""

import pytest
from fake_providers import Say

INSTRUCTIONS = "Help the shop's customers, and be exact about their orders. " * 20
WITH_BREAKPOINTS = [
    "anthropic/claude",
    "bedrock/anthropic.claude",
    "openai/gpt-6.2-sol",
    "openrouter/anthropic/claude",
    "openrouter/openai/gpt-6.2-sol",
]
OTHERS = [
    "vertex/claude",
    "azure/claude",
    "azure/recent",
    "openai/gpt-5.5",
    "gemini/flash",
    "vertex/gemini-flash",
    "deepseek/flash",
    "groq/openai/gpt-oss-120b",
    "vllm/qwen",
]


def look_up(order: int) -> str:
    """Look an order up."""
    return f"Order {order} holds two kettles and a box of tea. " * 20


def calls(*orders):
    return Say(calls=[("look_up", f'{{"order": {order}}}') for order in orders], thinking="Look it up.")


def metered(provider, name, *script):
    fake = provider(name, *script)
    fake.counts_tokens = True
    return fake


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_BREAKPOINTS + OTHERS)
def test_nine_tenths_of_a_long_conversation_are_cache_reads(name, provider, make_agent):
    turns = range(20)
    answers = [Say(f"Order {turn} is on its way to you. " * 15, thinking="It is.") for turn in turns]
    fake = metered(provider, name, *(step for turn in turns for step in (calls(turn), answers[turn])))
    desk = make_agent(model=fake.model, instructions=INSTRUCTIONS, tools=[look_up]).at("desk")
    spent = [
        desk.send(f"Where is order {turn}?", context=[f"It is {turn} past nine.", f"Page {turn}."]).usage
        for turn in turns
    ][10:]
    share = sum(usage.cache_read_tokens for usage in spent) / sum(usage.input_tokens for usage in spent)
    print(f"{name}: {share:.1%}")
    assert share >= 0.9
    assert fake.refusals == []


@pytest.mark.parametrize("name", WITH_BREAKPOINTS)
def test_a_turn_of_many_blocks_costs_no_rewrite_of_the_history(name, provider, make_agent):
    used = []
    fake = metered(provider, name, "One.", calls(*range(25)), "Two.", "Three.")
    agent = make_agent(model=fake.model, tools=[look_up], on_usage=lambda run, who, usage: used.append(usage))
    for text in ("A long story. " * 2000, "Look them all up", "Thanks"):
        agent.at("desk").send(text)
    _, before_calls, after_calls, next_turn = used
    assert after_calls.cache_read_tokens == before_calls.input_tokens
    assert next_turn.cache_read_tokens > 7000


@pytest.mark.parametrize("name", WITH_BREAKPOINTS)
def test_conversations_share_their_instructions(name, provider, make_agent):
    agent = make_agent(model=metered(provider, name).model, instructions=INSTRUCTIONS * 5)
    agent.at("one").send("Hi")
    assert agent.at("two").send("Hello").usage.cache_read_tokens > len(INSTRUCTIONS * 5) // 4
