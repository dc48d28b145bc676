"""What becomes of a JetStream message that is delivered again."""

import asyncio
import json
import threading
from contextlib import suppress

import pytest
from broker_support import (
    INPUT,
    consumer_info,
    digest,
    is_drained,
    provision,
    take,
    target,
    task,
)
from click.testing import CliRunner
from nats.aio.client import Client
from support import until

from bonnie import NatsTasks, Subagent
from bonnie.cli import main
from bonnie.nats.tasks import jetstream
from bonnie.testing import ScriptedModel, call, last_said


def test_a_long_turn_keeps_its_message_with_in_progress_acks(start, plain, results):
    provision(plain, ack_wait=1)
    acks, gate = plain.listen("$JS.ACK.>"), threading.Event()
    start(gate, "Done.")
    plain.store("shop.tasks", task())
    assert [acks.get(timeout=30).data for _ in range(4)] == [b"+WPI"] * 4
    gate.set()
    assert take(results)["response"] == "Done."
    until(lambda: is_drained(plain))
    assert (consumer_info(plain).config.ack_wait, consumer_info(plain).config.max_ack_pending) == (1, 1000)


def test_progress_reports_end_even_if_nats_py_swallows_their_cancellation(start, plain, results, monkeypatch):
    request, is_reporting, lost_acks = Client.request, threading.Event(), []

    async def troubled(connection, subject, payload=b"", *arguments, **options):
        if payload == b"+WPI" and not is_reporting.is_set():
            is_reporting.set()
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
        elif payload == b"+ACK" and not lost_acks:
            lost_acks.append(subject)
        else:
            return await request(connection, subject, payload, *arguments, **options)
        return None

    monkeypatch.setattr(Client, "request", troubled)
    provision(plain, ack_wait=1)
    start(is_reporting, "Done.")
    plain.store("shop.tasks", task())
    assert take(results)["response"] == "Done."
    until(lambda: lost_acks and is_drained(plain))


def test_with_no_result_stream_results_are_saved_and_inputs_stay_unacknowledged(
    broker, make_agent, plain, caplog
):
    provision(plain, ack_wait=0.2)
    subjects = {"subject": "shop.tasks", "answer_subject": "shop.answers", "result_subject": "out"}
    agent = make_agent("Done.", channels=[NatsTasks(url=broker.url, stream=INPUT, agent_id="a1", **subjects)])
    agent.start()
    plain.store("shop.tasks", task())
    plain.store("shop.tasks", task("blank", ""))
    until(lambda: consumer_info(plain).num_redelivered == 2)
    assert caplog.text.count("No stream takes out") == 1
    with agent._mount_context.runtime.journal.read() as db:
        (refusal,) = db.all("SELECT result FROM nats_refusals")
    plain.call(plain.js.add_stream(name="out", subjects=["out"]))
    until(lambda: is_drained(plain))
    stored = [json.loads(plain.call(plain.js.get_msg("out", seq)).data) for seq in (1, 2)]
    assert json.loads(refusal[0]) in stored and "Done." in [each.get("response") for each in stored]
    assert len(agent._profile.model.prompts) == 1


def test_a_stream_that_is_made_again_does_not_get_an_old_result(start, plain, results):
    start(lambda prompt: last_said(prompt))
    plain.store("shop.tasks", task(text="one"))
    assert take(results)["response"] == "one"
    until(lambda: is_drained(plain))
    plain.call(plain.js.delete_stream(INPUT))
    until(lambda: INPUT in [each.config.name for each in plain.call(plain.js.streams_info())])
    assert plain.store("shop.tasks", task(text="two")).seq == 1
    assert take(results)["response"] == "two"


def test_too_late_for_a_takeover_the_same_attempt_goes_on_only_at_its_redelivery(start, plain, results):
    provision(plain, ack_wait=1)
    events = plain.listen("shop.events")
    first = start(threading.Event())
    plain.store("shop.tasks", task())
    accepted = take(events)
    until(lambda: first.prompts)
    first.stop()
    assert results.empty() and consumer_info(plain).num_ack_pending == 1
    second = start(lambda prompt: "Redelivered." if consumer_info(plain).num_redelivered else "Too soon.")
    result = take(results)
    assert (target(result), result["response"]) == (target(accepted), "Redelivered.")
    (before,), (after,) = first.prompts, second.prompts
    assert [each.text for each in after.messages] == [each.text for each in before.messages]


def test_a_lost_ack_sends_the_saved_result_again_and_the_stream_keeps_one(start, plain, results, monkeypatch):
    async def lose_the_first(line, message, acknowledge=jetstream.acknowledge):
        if message.metadata.num_delivered > 1:
            await acknowledge(line, message)

    monkeypatch.setattr(jetstream, "acknowledge", lose_the_first)
    provision(plain, ack_wait=0.2)
    agent = start("Done.")
    plain.store("shop.tasks", task())
    assert take(results) == take(results)
    until(lambda: is_drained(plain))
    assert plain.call(plain.js.stream_info(f"bonnie-results-{digest('shop.results')}")).state.messages == 1
    assert len(agent.prompts) == 1


def test_a_turn_that_is_not_redelivered_in_time_fails_with_that_reason(start, plain, results):
    provision(plain, ack_wait=jetstream.MARGIN_SECONDS)  # too short for a takeover
    first = start(threading.Event())
    plain.store("shop.tasks", task())
    (prompt,) = until(lambda: first.prompts)
    first.stop()
    plain.call(plain.js.purge_stream(INPUT))
    second = start("Never.", redelivery_timeout=0.1)
    run = second.attach(prompt.run_id).wait(30)
    assert (run.state, second.prompts) == ("failed", []) and "not redelivered" in run.error


def test_a_broker_restart_interrupts_the_turn_and_its_redelivery_continues_it(start, plain, broker, caplog):
    provision(plain, ack_wait=1)
    agent = start(threading.Event(), "Done.")
    plain.store("shop.tasks", task())
    (prompt,) = until(lambda: agent.prompts)
    broker.stop()
    until(lambda: agent.attach(prompt.run_id).get().state == "interrupted")
    broker.start()
    broker.wait_for("shop.results")
    until(lambda: is_drained(plain))
    result = json.loads(plain.call(plain.js.get_msg(f"bonnie-results-{digest('shop.results')}", 1)).data)
    assert (result["run_id"], result["response"]) == (prompt.run_id, "Done.")
    assert caplog.text.count("channel is down") == 1


@pytest.mark.parametrize("cause", ["stop", "lost connection"])
def test_a_subagent_is_held_and_released_with_its_task(start, plain, broker, cause):
    def delegate(prompt):
        last = prompt.messages[-1]
        return last.text if last.role == "tool" else call("delegate", agent="helper", task="Count")

    provision(plain, ack_wait=1)
    model = ScriptedModel(
        threading.Event(),
        lambda prompt: "Redelivered." if consumer_info(plain).num_redelivered else "Too soon.",
    )
    tools = [Subagent("helper", instructions="Help.", model=model)]
    agent = start(delegate, tools=tools)
    plain.store("shop.tasks", task())
    (prompt,) = until(lambda: model.prompts)
    if cause == "stop":
        agent.stop()
        start(delegate, tools=tools)
    else:
        broker.stop()
        until(lambda: agent.attach(prompt.run_id).get().state == "interrupted")
        broker.start()
        broker.wait_for("shop.results")
    until(lambda: is_drained(plain))
    result = json.loads(plain.call(plain.js.get_msg(f"bonnie-results-{digest('shop.results')}", 1)).data)
    assert "Redelivered." in result["response"]


def test_a_subagent_ends_with_a_task_that_is_not_redelivered(start, plain):
    provision(plain, ack_wait=jetstream.MARGIN_SECONDS)
    model = ScriptedModel(threading.Event(), "Never.")
    tools = [Subagent("helper", instructions="Help.", model=model)]
    first = start(call("delegate", agent="helper", task="Count"), tools=tools)
    plain.store("shop.tasks", task())
    (prompt,) = until(lambda: model.prompts)
    first.stop()
    plain.call(plain.js.purge_stream(INPUT))
    second = start("Never.", tools=tools, redelivery_timeout=0.1)
    assert "not redelivered" in second.attach(first.prompts[0].run_id).wait(30).error
    assert second.attach(prompt.run_id).get().state == "cancelled"
    assert (len(model.prompts), second.prompts) == (1, [])


def test_a_task_that_comes_back_after_its_run_was_deleted_does_not_run_again(
    start, plain, results, monkeypatch
):
    async def lose(line, message):
        pass

    provision(plain, ack_wait=0.2)
    agent = start("Done.")
    with monkeypatch.context() as patch:
        patch.setattr(jetstream, "acknowledge", lose)
        plain.store("shop.tasks", task())
        run_id = take(results)["run_id"]
        journal = str(agent._mount_context.runtime.journal.folder)
        deleted = CliRunner().invoke(main, ["runs", "delete", run_id, "--yes", "--journal", journal])
        assert deleted.exit_code == 0, deleted.output
        until(lambda: take(results).get("error") == "the run was deleted")
    until(lambda: is_drained(plain))
    assert len(agent.prompts) == 1
