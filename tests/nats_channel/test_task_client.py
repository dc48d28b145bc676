import threading
from dataclasses import replace

import pytest
from broker_support import digest
from support import until

from bonnie import Approval, BonnieError, ConfigError, NatsTaskClient, NatsTasks, tool
from bonnie.errors import BadRequest, NotFound, RunNotWaiting, TooLarge, Unavailable
from bonnie.testing import call


@pytest.fixture
def make_client(broker, cleanup):
    def make(**options):
        options = {"root_subject": "shop", "create_stream": True} | options
        return cleanup.enter_context(NatsTaskClient(url=broker.url, **options))

    return make


@pytest.fixture
def start(broker, make_agent):
    def make(*script, **options):
        channel = NatsTasks(url=broker.url, root_subject="shop", agent_id="a1", create_stream=True, **options)
        make_agent(*script, channels=[channel]).start()

    return make


def test_an_edit_is_validated_and_may_be_tried_again(broker, make_agent, make_client):
    @tool(approval=Approval(editable=["cents"]))
    def refund(cents: int) -> str:
        return f"refunded {cents}"

    channel = NatsTasks(url=broker.url, root_subject="shop", agent_id="a1", create_stream=True)
    script = call("refund", cents=900), lambda prompt: prompt.messages[-1].text
    make_agent(*script, tools=[refund], channels=[channel]).start()
    (client := make_client()).submit("t1", "Refund it")
    results = client.results(timeout=30)
    client.answer(asked := next(results), approved=True, arguments={"cents": "many"})
    assert "valid integer" in (refused := next(results)).error and refused.suspend == asked.suspend
    client.answer(asked, approved=True, arguments={"cents": 500})
    assert next(results).response.startswith("refunded 500")


def test_submit_answer_and_read(start, make_client, plain):
    tasks, answers = plain.listen("shop.tasks"), plain.listen("shop.answers.a1")
    client = make_client()
    assert client.submit("<é&>", "Plan the move", context=["Read only"]) is True
    assert client.submit("<é&>", "Plan the move") is False
    sent = tasks.get(timeout=30)
    assert (
        sent.data.decode() == '{"version":1,"task_id":"<é&>","text":"Plan the move","context":["Read only"]}'
    )
    assert sent.headers["Nats-Msg-Id"] == "bonnie-client-task-" + digest(
        r'["shop.tasks","\u003cé\u0026\u003e"]'
    )
    start(call("ask_human", question="Which floor?"), lambda prompt: prompt.messages[-1].text)
    asked = next(client.results(timeout=30))
    assert (asked.state, asked.suspend.prompt) == ("waiting", "Which floor?")
    assert client.query(asked).suspend == asked.suspend
    assert [client.answer(asked, "Second"), client.answer(asked, "Third")] == [True, False]
    named = digest(f'["shop.answers.a1","{asked.run_id}","{asked.suspend.tool_call_id}"]')
    assert answers.get(timeout=30).headers["Nats-Msg-Id"] == f"bonnie-client-answer-{named}"
    done = next(client.results(timeout=30))
    assert (done.response, done.attempt_id) == ("Second", asked.attempt_id)
    assert list(client.results(timeout=0)) == []
    events = client.events(timeout=30)
    states = [next(events).state for _ in range(6)]
    assert states == ["pending", "pending", "running", "waiting", "running", "completed"]
    with pytest.raises(RunNotWaiting):
        client.answer(done, "Again")
    with pytest.raises(BadRequest, match="answer_subject"):
        client.answer(replace(asked, answer_subject="elsewhere"), "Second")


def test_a_targeted_task_is_queried_and_cancelled(start, make_client):
    start(threading.Event(), targeted_tasks=True)
    client = make_client(targeted_tasks=True)
    client.submit("t", "hi", agent_id="a1")
    accepted = next(client.events(timeout=30))
    until(lambda: client.query(accepted).active)
    assert client.cancel(accepted, turn_id="old").cancel_status == "stale"
    assert client.cancel(accepted).cancel_status == "requested"
    assert next(client.results(timeout=30)).state == "cancelled"
    with pytest.raises(NotFound):
        client.query(replace(accepted, attempt_id="another"))
    with pytest.raises(Unavailable, match="No agent"):
        client.query(replace(accepted, agent_id="a2"))


def test_a_result_comes_again_if_its_handler_raised(make_client, plain):
    make_client().submit("t", "hi")
    for task_id in ("a", "b"):
        plain.store("shop.results", {"version": 1, "task_id": task_id, "from_a_newer_agent": True})
    with pytest.raises(ZeroDivisionError), make_client() as client:
        assert next(client.results(timeout=30)).task_id == "a"
        raise ZeroDivisionError
    for expected in ("a", "b"):
        with make_client() as client:
            assert next(client.results(timeout=30)).task_id == expected
    assert next(make_client(result_consumer="audit").results(timeout=30)).task_id == "a"
    names = [
        each.name for each in plain.call(plain.js.consumers_info(f"bonnie-results-{digest('shop.results')}"))
    ]
    assert sorted(names) == ["audit", f"bonnie-reader-{digest('shop.results')}"]


def test_a_message_of_another_version_stops_the_reader_and_is_kept(make_client, plain):
    client = make_client()
    client.submit("t", "hi")
    plain.store("shop.results", {"version": 2})
    plain.store(
        "shop.events", {"version": 1, "event_id": "e", "type": "x", "seq": 0, "time": "2026-01-05T10:00:00Z"}
    )
    for read in (client.results, client.results, client.events):
        with pytest.raises(BonnieError, match=r"version 1|unknown type"):
            next(read(timeout=30))


def test_reading_outlasts_a_broker_restart(start, make_client, broker):
    client = make_client()
    assert list(client.results(timeout=0)) == []
    client.submit("t", "hi")
    broker.stop()
    with pytest.raises(Unavailable):
        client.submit("u", "hi")
    with pytest.raises(Unavailable):
        list(client.results(timeout=0))
    start("Done.")
    restart = threading.Thread(target=broker.start)
    restart.start()
    assert next(client.results(timeout=30)).response == "Done."
    restart.join()


def test_mistakes_are_named(make_client):
    with pytest.raises(ConfigError, match=r"No stream takes shop\.tasks"):
        make_client(create_stream=False).submit("t", "hi")
    with pytest.raises(ConfigError, match="does not exist"):
        next(make_client(create_stream=False).results())
    client = make_client()
    for arguments, options in ((("nats/t", "hi"), {}), (("t", " "), {}), (("t", "hi"), {"agent_id": "*"})):
        with pytest.raises(BadRequest):
            client.submit(*arguments, **options)
    with pytest.raises(TooLarge):
        client.submit("t", "x" * 2**20)
