"""Agents in processes of their own: with no listener, in a fleet, and under the crash sweep."""

import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from broker_support import digest, is_drained, provision, take, task
from click.testing import CliRunner
from crash_support import TOOLS, script
from support import BIN, until

from bonnie import Bonnie, NatsTasks
from bonnie.cli import main
from bonnie.testing import ScriptedModel, sweep

APP = """
import os, pathlib, time
from bonnie import Bonnie, NatsApi, NatsTasks, Schedule, Slack, ToolContext, bearer_token
from bonnie.testing import ScriptedModel, call

def charge(ctx: ToolContext) -> str:
    with open("../charges", "a") as charges:
        print(os.environ["AGENT"], ctx.task_id, file=charges)
    while pathlib.Path("hang").exists():
        time.sleep(0.01)
    return "Charged."

def script(prompt):
    return prompt.messages[-1].text if prompt.messages[-1].role == "tool" else call("charge")

agent = Bonnie(model=ScriptedModel(script), tools=[charge], %s)
app = agent.create_app()
"""
FAST_CLOCK = """
from datetime import UTC, datetime
began = time.time()
agent._mount_context.clock.now = lambda: datetime.fromtimestamp(began + (time.time() - began) * 50, UTC)
"""
TASKS = "channels=[NatsTasks(root_subject='shop', agent_id=os.environ['AGENT'], create_stream=True)]"


@pytest.fixture
def launch(broker, tmp_path, cleanup):
    os.environ["NATS_URL"] = broker.url

    def start(settings, name="a1", *, hangs=False, then=""):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        (folder / "app.py").write_text(APP % settings + then)
        if hangs:
            (folder / "hang").touch()
        command = [BIN / "bonnie", "serve", "--no-listener"]
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | {"AGENT": name}, stderr=subprocess.PIPE, text=True
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start


def charges():
    return Path("charges").read_text().splitlines() if Path("charges").exists() else []


def listening_ports(pid):
    sockets = {os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir() if each.exists()}
    rows = [line.split() for path in Path("/proc/net").glob("tcp*") for line in path.read_text().splitlines()]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_with_no_listener_the_commands_work_over_nats_and_no_port_is_open(launch, broker):
    agent = launch("channels=[NatsApi(subject='api', authenticator=bearer_token('t'))]")
    broker.wait_for("api")
    assert listening_ports(broker.process.pid) and not listening_ports(agent.pid)
    reach = ["--nats", "api", "--token", "t"]
    chat = subprocess.run([BIN / "bonnie", "chat", *reach], input="hi\n", capture_output=True, text=True)
    assert "Charged." in chat.stdout, chat.stderr
    (run,) = json.loads(CliRunner().invoke(main, ["runs", "list", "--json", *reach]).stdout)
    assert "Retired" in CliRunner().invoke(main, ["runs", "retire", run["run_id"], *reach]).stdout
    agent.send_signal(signal.SIGINT)
    assert agent.wait(30) == 0 and "Traceback" not in agent.stderr.read()


def test_with_no_listener_a_schedule_alone_is_enough_and_its_clock_runs(launch):
    agent = launch("schedules=[Schedule('each-minute', '* * * * *', prompt='Charge.')]", then=FAST_CLOCK)
    until(charges)
    assert not listening_ports(agent.pid)
    agent.terminate()
    assert agent.wait(30) == 0


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("channels=[Slack()]", "webhooks of slack"),
        (f"{TASKS}, console=True", "the console"),
        ("channels=[]", "nothing could reach"),
    ],
)
def test_no_listener_refuses_what_needs_a_port(launch, settings, named):
    os.environ.update(SLACK_BOT_TOKEN="xoxb-1", SLACK_SIGNING_SECRET="s", BONNIE_API_TOKEN="a-long-token")
    agent = launch(settings)
    assert agent.wait(60) == 1 and named in agent.stderr.read()


def test_sigterm_lets_the_tool_finish_and_the_redelivery_does_not_repeat_it(launch, plain, broker):
    provision(plain, ack_wait=1)
    results = plain.listen("shop.results")
    agent = launch(TASKS, hangs=True)
    plain.store("shop.tasks", task())
    until(charges)
    agent.terminate()
    acks = plain.listen("$JS.ACK.>")
    assert [acks.get(timeout=30).data for _ in range(2)] == [b"+WPI"] * 2
    Path("a1/hang").unlink()
    assert agent.wait(30) == 0
    launch(TASKS)
    assert (take(results)["response"], charges()) == ("Charged.", ["a1 t"])


def test_the_task_of_a_killed_agent_starts_afresh_on_the_other(launch, plain, broker):
    provision(plain, ack_wait=1)
    results, events = plain.listen("shop.results"), plain.listen("shop.events")
    first = launch(TASKS, "a1", hangs=True)
    plain.store("shop.tasks", task())
    lost = take(events)
    until(charges)
    launch(TASKS, "a2")
    broker.wait_for("shop.queries.a2")
    first.kill()
    result = take(results)
    assert (result["agent_id"], result["response"]) == ("a2", "Charged.")
    assert result["attempt_id"] != lost["attempt_id"]
    until(lambda: is_drained(plain))

    launch(TASKS.replace(")]", ", redelivery_timeout=0.2)]"), "a1")
    until(lambda: (event := take(events))["state"] == "failed" and event["run_id"] == lost["run_id"])
    assert charges() == ["a1 t", "a2 t"] and results.empty()


@pytest.mark.gate
def test_under_gunicorn_one_worker_subscribes_and_another_takes_over(gunicorn, broker, plain):
    os.environ.update(NATS_URL=broker.url, AGENT="a1")
    results = plain.listen("shop.results")
    Path("a1").mkdir()
    server = gunicorn(APP % TASKS, "-w", "2", "--threads", "4", "--preload", folder=Path("a1").absolute())
    server.start()
    broker.wait_for("shop.queries.a1")
    os.kill(server.owner_pids()[0], signal.SIGKILL)
    until(lambda: server.log.count("channel is connected") == 2)
    plain.store("shop.tasks", task())
    assert take(results)["response"] == "Charged."
    assert broker.subscriptions().count("shop.queries.a1") == 1


def fleet_member(journal, url, root):
    channel = NatsTasks(url=url, root_subject=root, agent_id="a1", create_stream=True)
    return Bonnie(journal=journal, model=ScriptedModel(script), tools=TOOLS, channels=[channel])


@pytest.mark.gate
def test_a_kill_anywhere_from_delivery_to_ack_loses_nothing_and_repeats_nothing(broker, plain):
    roots = (f"pass{number}" for number in itertools.count())

    def scenario(server):
        root = next(roots)
        provision(plain, root, ack_wait=0.3)
        results, events = plain.listen(f"{root}.results"), plain.listen(f"{root}.events")
        server.start(url=broker.url, root=root)

        def stored(name):
            stream = f"bonnie-{name}-{digest(f'{root}.{name}')}"
            count = plain.call(plain.js.stream_info(stream)).state.messages
            return [json.loads(plain.call(plain.js.get_msg(stream, seq + 1)).data) for seq in range(count)]

        plain.store(f"{root}.tasks", {"version": 1, "task_id": "t", "text": "book 1; ask Sure?"})
        server.expect("book 1; ask Sure?")
        server.until(lambda: not results.empty())
        asked = take(results)
        names = {name: asked[name] for name in ("version", "task_id", "run_id", "agent_id")}
        said = {"tool_call_id": asked["suspend"]["tool_call_id"], "responses": [{"text": "Yes"}]}
        plain.store(asked["answer_subject"], names | said | {"message_id": "m"})
        consumers = f"bonnie-input-{digest(f'{root}.tasks')}"
        server.until(lambda: not events.empty() and take(events)["state"] == "completed")
        server.until(
            lambda: (
                not any(
                    each.num_pending + each.num_ack_pending
                    for each in plain.call(plain.js.consumers_info(consumers))
                )
            )
        )
        first, second = stored("results")
        assert first == asked and second["attempt_id"] == asked["attempt_id"]
        assert second["response"] == "done: book 1; ask Sure? | booked 1 | Yes"
        assert server.effects == ["book 1"]
        positions = [event["seq"] for event in stored("events")]
        assert positions == sorted(set(positions)) and positions[:2] == [0, 1]

    sweep(fleet_member, scenario)
