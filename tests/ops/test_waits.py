"""What a run waits for, and why, shows in the trace, `bonnie runs`, the console and the metrics."""

import json
import threading

from ops_support import Console, bonnie, scrape, stages, traced
from support import until

from bonnie import ToolContext, tool
from bonnie.errors import ModelUnavailable
from bonnie.testing import call, run_until_idle


def test_an_outage(serve, clock):
    replies = [ModelUnavailable("The provider answered 503.")]
    api = serve(lambda prompt: replies[-1], console=True)
    run_id, _ = api.begin("One"), api.begin("Two")
    run_until_idle(api.agent)
    assert [entry["status"] for entry in traced("--problems")] == ["delayed"] * 2
    for shown in (bonnie("trace"), bonnie("runs", "show", run_id), Console(api.url).text(f"runs/{run_id}")):
        assert f"Waiting for the model {api.model.name} since" in shown and "answered 503." in shown
    assert "answered 503." in bonnie("runs", "trace", run_id)
    assert scrape(api)[f"delayed_depth outage {api.model.name}"] == 2

    replies.append("Back.")
    clock.advance(60)
    run_until_idle(api.agent)
    assert stages(traced()[0]) == ["received", "ran", "deferred", "completed"]
    assert "Delayed" not in bonnie("runs", "show", run_id)
    assert not any(value for name, value in scrape(api).items() if name.startswith("delayed"))


def test_a_timeout_its_abandoned_thread_and_its_late_result(serve):
    gate = threading.Event()

    @tool(timeout=0.01, on_crash="retry")
    def charge(ctx: ToolContext) -> str:
        gate.wait(60)
        return "charged"

    def counted(*names):
        return [scrape(api)[name] for name in names]

    api = serve(call("charge"), "Paid.", tools=[charge])
    try:
        run_id = api.begin("Pay")
        until(lambda: counted("abandoned_threads", "delayed_depth thread ") == [1, 1])
        assert "timed out and its thread is still running" in traced()[0]["cause"]
        for command in ("show", "trace"):
            assert "Its thread was abandoned" in bonnie("runs", command, run_id, "--json")
    finally:
        gate.set()
    api.settled(run_id)
    until(lambda: counted("abandoned_threads") == [0])
    assert min(counted("tool_timeouts_total http", "late_results_total http")) >= 1
    for shown in (bonnie("trace"), bonnie("runs", "show", run_id), bonnie("runs", "trace", run_id, "--json")):
        assert "It returned later: charged" in shown


def test_a_follow_up(serve):
    def later(ctx: ToolContext) -> None:
        ctx.follow_up("Check <b>it</b>.", after=86400, on="parcel")
        ctx.follow_up("Ask again.", on="other")

    api = serve(call("later"), "Set.", "Checked.", tools=[later], console=True)
    run_id, console = api.say("Ship it")["run_id"], Console(api.url)
    assert stages(traced()[0]) == ["received", "ran", "follow-up", "follow-up", "completed"]
    for shown in (bonnie("trace"), bonnie("runs", "show", run_id)):
        assert "“Ask again.” is due on the signal “other”." in shown
    assert "UTC or on the signal parcel : Check <b>it</b>." in console.text(f"runs/{run_id}")
    assert scrape(api)["follow_ups"] == 2

    cancel = {"follow_up_id": api.agent.attach(run_id).follow_ups()[1].id}
    assert [console.post(f"runs/{run_id}/cancel-follow-up", **cancel).status_code for _ in "12"] == [303, 404]
    api.agent.signal("parcel")
    run_until_idle(api.agent)
    assert 'A follow-up, woken by the signal "parcel"' in traced()[-1]["steps"][0]["detail"]
    assert "follow_ups" not in json.loads(bonnie("runs", "show", run_id, "--json"))
