"""A provider that is down delays acknowledged input, and loses none."""

import pytest
from chat_support import Bot, channel_of, fake_of
from support import until

from bonnie import Limits, Subagent, TurnFailed
from bonnie.errors import ModelError, ModelUnavailable
from bonnie.runner.state.outage_waits import DELAYED
from bonnie.store import outages
from bonnie.testing import call, last_said, run_until_idle


class Provider:
    def __init__(self):
        self.is_down, self.retry_after, self.requests = True, 0, []

    def __call__(self, prompt):
        self.requests.append(said := last_said(prompt))
        if said == "delegate" and prompt.messages[-1].role == "user":
            return call("delegate", agent="helper", task="look")
        if self.is_down or said == "poison":
            return ModelUnavailable("The provider answered 503.", retry_after=self.retry_after)
        return f"echo {said}"


@pytest.fixture
def provider(clock):
    return Provider()


def states(agent, names):
    return {agent.at(str(name)).get().state for name in names}


def test_waiting_turns_hold_no_thread_send_a_trickle_and_all_go_on_oldest_first(make_agent, provider, clock):
    agent = make_agent(provider, limits=Limits(turns=1))
    for number in range(40):
        agent.at(str(number)).send(str(number), wait=False)
    run_until_idle(agent)
    provider.requests.clear()
    for _ in range(130):
        clock.advance(1)
        run_until_idle(agent)
    assert 10 < len(provider.requests) < 45
    assert (
        states(agent, range(40)),
        agent.create_app().test_client().get("/bonnie/v1/health").status_code,
    ) == (
        {"running"},
        200,
    )
    provider.is_down, provider.requests = False, []
    clock.advance(20)
    run_until_idle(agent)
    assert [agent.at(str(number)).get().response for number in range(40)] == [f"echo {n}" for n in range(40)]
    probe, *rest = provider.requests
    assert rest == [str(number) for number in range(40) if str(number) != probe]


def test_pause_is_a_minute_at_most_and_the_turn_gives_up_at_its_limit(make_agent, provider, clock):
    agent = make_agent(provider)
    agent.at("a").send("hi", wait=False)
    for minute in range(59):
        run_until_idle(agent)
        assert len(provider.requests) > minute
        clock.advance(60)
    clock.advance(61)
    run_until_idle(agent)
    assert (agent.at("a").get().state, agent.at("a").get().error) == ("failed", "The provider answered 503.")
    clock.advance(61)
    run_until_idle(agent)
    with agent._journal.read() as db:
        assert outages.current(db) == []


def test_retry_after_binds_waiting_and_new_turns(make_agent, provider, clock):
    agent, provider.retry_after = make_agent(provider), 300
    for name in "ab":
        agent.at(name).send(name, wait=False)
        run_until_idle(agent)
        clock.advance(140)
    provider.is_down = False
    run_until_idle(agent)
    assert provider.requests == ["a"]
    clock.advance(21)
    run_until_idle(agent)
    assert states(agent, "ab") == {"completed"}


def test_wait_survives_a_restart(make_agent, provider, clock):
    first = make_agent(provider)
    first.at("a").send("hi", wait=False)
    run_until_idle(first)
    first.stop()
    provider.is_down = False
    clock.advance(2)
    run_until_idle(second := make_agent(provider))
    assert second.at("a").get().response == "echo hi"


def test_blocked_caller_fails_at_once_even_behind_a_waiting_turn(serve, provider):
    api = serve(provider, tools=[Subagent("helper", instructions="Help.")])
    waiting = api.begin("hi")
    run_until_idle(api.agent)
    for path, text in (("/runs", "hi"), ("/runs", "delegate"), (f"/runs/{waiting}", "hi")):
        assert api.post(path, {"text": text, "turn_policy": "queue"}).json()["code"] == "turn_failed"
    with pytest.raises(TurnFailed, match="503"):
        api.agent.at("python").send("hi")
    assert api.run(waiting)["state"] == "running"


@pytest.mark.parametrize(
    ("error", "limits"),
    [(ModelError("Bad key."), Limits()), (ModelUnavailable("Down."), Limits(outage_seconds=0))],
)
def test_lasting_fault_or_no_allowance_fails_at_once(serve, error, limits):
    api = serve(error, limits=limits)
    assert api.settled(api.begin("hi"))["error"] == str(error)


def test_cancel_and_steer_work_while_it_waits(make_agent, provider, clock):
    agent = make_agent(provider)
    for name in "ab":
        agent.at(name).send("hi", wait=False)
    run_until_idle(agent)
    agent.at("a").cancel()
    agent.at("b").send("and this", wait=False)
    provider.is_down = False
    clock.advance(2)
    run_until_idle(agent)
    assert (agent.at("a").get().state, agent.at("b").get().response) == ("cancelled", "echo and this")


def test_without_retry_after_no_call_is_held_back_whatever_the_clock_says(make_agent, provider, clock):
    agent = make_agent(provider)
    agent.at("a").send("hi", wait=False)
    run_until_idle(agent)
    provider.is_down = False
    clock.advance(-5)  # as a transaction sees it that began before the outage was saved
    assert agent.at("b").send("hi").state == "completed"


def test_prompt_that_always_fails_holds_up_no_other(make_agent, provider, clock):
    agent = make_agent(provider)
    for name in ("poison", "fine"):
        agent.at(name).send(name, wait=False)
        run_until_idle(agent)
    provider.is_down = False
    for _ in range(2):
        clock.advance(2)
        run_until_idle(agent)
    assert (agent.at("fine").get().state, agent.at("poison").get().state) == ("completed", "running")


@pytest.mark.parametrize("text", ["hi", "delegate"])
def test_chat_is_told_once(make_agent, provider, clock, text):
    with fake_of("slack", rate=None) as slack:
        helper = Subagent("helper", instructions="Help.")
        agent = make_agent(provider, channels=[channel_of("slack", **slack.settings)], tools=[helper])
        slack.connect(Bot(agent, None))
        slack.say(text)
        for _ in range(3):
            run_until_idle(agent)
            clock.advance(10)
        provider.is_down = False
        run_until_idle(agent)
        assert until(lambda: len(slack.texts()) == 2 and slack.texts()) == [DELAYED, f"echo {text}"]
