import json
import re
import threading

import requests
from ops_support import TOKEN, bonnie, refund_tool, scrape
from support import ROOT, until

from bonnie import Bonnie, Subagent, ToolError, tool
from bonnie.errors import ModelError
from bonnie.store import turn_history
from bonnie.testing import ScriptedModel, call, sweep


def counters(api):
    return {name: value for name, value in scrape(api).items() if "_total" in name or "turn_seconds" in name}


def works() -> str:
    """Succeed."""
    return "fine"


def breaks() -> str:
    """Fail."""
    raise ToolError("No.")


def test_turns_tokens_and_calls_are_counted_and_outlive_their_runs(serve):
    script = [call("works"), call("breaks")], "Done", ModelError("Down."), call("refund", cents=1)
    api = serve(*script, tools=[works, breaks, refund_tool([])])
    assert set(counters(api).values()) == {0}
    api.say("One", address="desk")
    api.post("/runs", {"text": "Two", "address": "desk"})
    parked = api.say("Three")["run_id"]
    assert scrape(api)["runs waiting"] == 1
    api.ok(f"/runs/{parked}/cancel", {})

    found = scrape(api)
    ends = [found[f"turns_total http {state}"] for state in ("completed", "failed", "waiting", "cancelled")]
    assert ends == [1, 1, 1, 0]  # withdrawing a question ends no turn
    assert (found["tokens_total http input"], found["tokens_total http output"]) == (30, 15)
    assert (found["tool_calls_total http ok"], found["tool_calls_total http error"]) == (1, 2)
    assert found["turn_seconds_count http"] == found["turn_seconds_bucket http 900.0"] == 3
    assert found["turn_seconds_sum http"] > 0

    before = counters(api)
    assert "Removed 2 runs" in bonnie("prune", "--older-than", "0s")
    assert counters(api) == before


def test_a_childs_tokens_and_a_summarys_count_once(serve):
    helper = Subagent("helper", description="Helps.", instructions="Help.")
    api = serve(call("delegate", agent="helper", task="Go"), "Child", "Parent", "Summary", tools=[helper])
    api.ok(f"/runs/{api.say('Hi')['run_id']}/compact", {})
    found = scrape(api)
    assert found["tokens_total http input"] == 10 * len(api.model.prompts) == 40
    assert found["turn_seconds_count http"] == 2


def test_backlogs_and_the_owner(slack_bot, slack):
    api = slack_bot("Hello", threading.Event())
    slack.fail("refuse")
    slack.say("Hi")
    until(lambda: scrape(api)["outbox_depth slack failed"] == 1)
    for text in "abc":
        api.begin(text, address="desk", turn_policy="queue")
    assert api.as_user("guess").get("/metrics").status_code == 401

    found = scrape(api)
    assert (found["inbox_depth running"], found["inbox_depth queued"], found["inbox_depth held"]) == (1, 2, 0)
    assert found["outbox_age_seconds slack failed"] > found["inbox_age_seconds queued"] > 0
    assert (found["owner_up"], found["requests_refused_total http"]) == (1, 1)
    api.agent._node.stop()  # it goes on serving requests
    assert scrape(api)["owner_up"] == 0


def test_every_worker_gives_the_same_and_logs_json(gunicorn):
    source = """
        import os
        from bonnie import Bonnie
        app = Bonnie(model="demo").create_app()
        app.after_request(lambda response: response.headers.set("Pid", os.getpid()) or response)
    """
    env = {"BONNIE_API_TOKEN": TOKEN, "BONNIE_LOG_FORMAT": "json"}
    server = gunicorn(source, "-w", "2", "--threads", "4", env=env)
    api = server.start(TOKEN)
    run_ids = {api.say("a private remark")["run_id"] for _ in range(4)}
    by_worker = {}

    def both_have_answered():
        response = requests.get(f"{api.base}/metrics", headers=api.headers, timeout=60)
        by_worker[response.headers["Pid"]] = response.text
        return len(by_worker) == 2

    until(both_have_answered, 90)
    one, other = by_worker.values()
    assert one == other
    assert 'bonnie_turns_total{channel="http",state="completed"} 4.0' in one
    assert "bonnie_owner_up 1.0" in one

    def turns():
        lines = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
        return {line["run"] for line in lines if line.get("state") == "completed"}

    until(lambda: turns() == run_ids)
    assert "private remark" not in server.log


def counted_agent(journal):
    def script(prompt):
        return "Done" if prompt.messages[-1].role == "tool" else call("works")

    return Bonnie(journal=journal, model=ScriptedModel(script), tools=[tool(on_crash="retry")(works)])


def test_a_turn_counts_once_wherever_a_kill_falls():
    def scenario(server):
        server.wait(server.send("Go"))
        lines = server.get("/bonnie/v1/metrics").text.splitlines()
        assert 'bonnie_turn_seconds_count{channel="http"} 1.0' in lines
        assert 'bonnie_tokens_total{channel="http",direction="input"} 20.0' in lines
        assert 'bonnie_tool_calls_total{channel="http",outcome="ok"} 1.0' in lines
        assert [row.turns for row in server.read(lambda db: turn_history.between(db, 0, 2**33))] == [1]

    sweep(counted_agent, scenario)


def test_the_manual_lists_every_metric(serve):
    served = re.findall(r"# TYPE (\w+)", serve().get("/metrics").text)
    assert set(served) == set(re.findall(r"`(bonnie_\w+)`", (ROOT / "docs" / "operations.md").read_text()))
