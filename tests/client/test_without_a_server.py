"""In-process calls when this process has not started the agent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from client_support import Desk
from filelock import FileLock
from support import until

from bonnie import Principal, Subagent, owner_only
from bonnie.errors import Forbidden
from bonnie.runner.executor import Executor
from bonnie.testing import ScriptedModel, call

OTHER_PROCESS = """
    import time
    from pathlib import Path
    from bonnie import Bonnie
    from bonnie.testing import ScriptedModel, last_said

    def script(prompt):
        if last_said(prompt) == "stall":
            Path("stalled").touch()
            time.sleep(600)
        return "from the server"

    app = Bonnie(model=ScriptedModel(script), journal="journal").create_app()
"""


def is_unowned():
    with FileLock("journal/owner.lock", blocking=False):
        return True


def test_question_is_answered_by_a_later_script(make_agent, desk):
    run = make_agent(**desk.settings).at("desk-7").send("ask")
    assert is_unowned()
    later = make_agent(**Desk().settings)
    assert later.attach(run.id).respond(run.suspend, "Second floor").response == "got Second floor"


def test_call_runs_its_own_run_and_no_other(make_agent, desk):
    agent = make_agent(**desk.settings)
    agent.at("other").send("not yet", wait=False)
    assert agent.at("mine").send("hi").response == "echo hi"
    assert (len(desk.model.prompts), agent.at("other").get().state) == (1, "running")
    assert agent.at("other").wait().response == "echo not yet"


def test_call_runs_its_children(make_agent):
    helper = Subagent("helper", description="Helps.", instructions="Help.", model=ScriptedModel("found it"))
    agent = make_agent(
        call("delegate", agent="helper", task="look"), lambda prompt: prompt.messages[-1].text, tools=[helper]
    )
    assert "found it" in agent.at("a").send("go").response


def test_events_and_compact_make_progress(make_agent, desk):
    talk = make_agent(**desk.settings).at("a")
    talk.send("hi", wait=False)
    assert next(each.text for each in talk.events() if each.type == "run_response") == "echo hi"
    assert is_unowned()
    talk.compact()
    assert desk.model.prompts[-1].system.startswith("Summarise")


def test_many_threads(make_agent, desk):
    agent = make_agent(**desk.settings)

    def converse(name):
        return [agent.at(name).send(f"{name}{turn}").response for turn in range(5)]

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(converse, "abcdefgh"))
    assert replies == [[f"echo {name}{turn}" for turn in range(5)] for name in "abcdefgh"]
    assert len(desk.model.prompts) == 40, "no turn was interrupted by another thread's return"
    assert is_unowned()


def test_call_does_not_wait_for_one_that_began_as_it_ended(make_agent, desk, monkeypatch):
    agent = make_agent(**desk.settings)
    handing_over, go_on = threading.Event(), threading.Event()
    join = Executor.join
    monkeypatch.setattr(
        Executor, "join", lambda *given: (handing_over.set(), go_on.wait(30), join(*given))[-1]
    )
    with ThreadPoolExecutor() as pool:
        first = pool.submit(agent.at("a").send, "hi")
        handing_over.wait(30)
        second = pool.submit(agent.at("b").send, "hold")
        until(lambda: agent._node._inline_runs)
        go_on.set()
        try:
            assert first.result(30).response == "echo hi"
        finally:
            desk.release.set()
    assert second.result().response == "echo hold"


def test_owner_in_another_process_runs_it_until_it_dies(make_agent, desk, gunicorn):
    server = gunicorn(OTHER_PROCESS, "--threads", "4")
    server.start()
    until(server.owner_pids)
    talk = make_agent(**desk.settings).at("a")
    assert talk.send("hi").response == "from the server"
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(talk.send, "stall")
        until(Path("stalled").exists)
        server.kill()
    assert sending.result().response == "echo stall"
    assert [each.text for each in talk.snapshot().messages].count("stall") == 1


def test_the_application_is_not_judged_and_a_principal_is(make_agent, desk):
    agent = make_agent(**desk.settings, authorize=owner_only)
    run = agent.at("a", principal=Principal("shop", "user", "ada")).send("hi")
    assert agent.attach(run.id).get().owner == "shop:ada"
    with pytest.raises(Forbidden):
        agent.attach(run.id, principal=Principal("shop", "user", "bob")).get()
    with pytest.raises(TypeError, match="must be a Principal"):
        agent.at("a", principal="ada")
