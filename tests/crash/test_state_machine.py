"""Random orders of a client's actions and kills, against a simple model of one conversation.

Each message holds its model call until `proceed`, so the server's state is known after every rule.
"""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from crash_support import BOSS, make_agent
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from bonnie.testing import Server

API = "/bonnie/v1"
ACTS = st.sampled_from(["say", "pay", "ask", "refund"])


@dataclass
class Said:
    name: str
    act: str
    policy: str

    @property
    def text(self):
        return f"think {self.name}; {self.act} {self.name}"


class Conversation(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.server = Server(make_agent, Path(tempfile.mkdtemp()))
        self.sent, self.effects = 0, []
        self.begin_run()

    def begin_run(self):
        self.run_id = self.server.post(f"{API}/addresses/main").json()["run_id"]
        self.path = f"{API}/runs/{self.run_id}"
        self.state, self.heard, self.inbox, self.deaths = "pending", [], [], 0

    def hear(self, said):
        self.inbox.remove(said)
        self.heard.append(said)

    def hear_steers(self):
        steers = [said for said in self.inbox if said.policy == "steer"]
        for said in steers:
            self.hear(said)
        return bool(steers)

    def take_up_next(self):
        if self.inbox and self.state not in ("running", "waiting"):
            self.state = "running"
            self.hear(self.inbox[0])
            self.hear_steers()

    def end_turn(self, state):
        self.state, self.deaths = state, 0
        self.take_up_next()

    def go_on(self):
        if not self.hear_steers():
            self.end_turn("completed")

    def new_message(self, act, policy):
        self.sent += 1
        return Said(f"m{self.sent}", act, policy)

    @rule(act=ACTS, policy=st.sampled_from(["steer", "queue"]))
    def send(self, act, policy):
        said = self.new_message(act, policy)
        if self.state == "waiting":
            refused = self.server.post(self.path, json={"text": said.text, "turn_policy": policy})
            assert refused.status_code == 409
            return
        assert self.server.send(said.text, turn_policy=policy) == self.run_id
        self.inbox.append(said)
        self.take_up_next()

    @rule(act=ACTS)
    def submit_twice(self, act):
        said = self.new_message(act, "queue")
        body = {"text": said.text, "request_id": said.name}
        assert len({self.server.post(f"{self.path}/submissions", json=body).json()["id"] for _ in "12"}) == 1
        self.server.expect(said.text)
        self.inbox.append(said)
        self.take_up_next()

    @precondition(lambda self: self.state == "running")
    @rule()
    def proceed(self):
        said = self.heard[-1]
        self.server.release(said.name)
        if said.act == "pay":
            self.effects.append(f"pay {said.name}")
        self.end_turn("waiting") if said.act in ("ask", "refund") else self.go_on()

    @rule(text=st.sampled_from(["approve", "yes, but half"]), by=st.sampled_from([BOSS, "token:clerk"]))
    def answer(self, text, by):
        options = {"json": {"responses": [{"text": text}]}, "headers": {"Prefer": "respond-async"}}
        status = self.server.post(f"{self.path}/respond", by=by, **options).status_code
        if self.state != "waiting":
            assert status == 409
        elif (said := self.heard[-1]).act == "refund" and by != BOSS:
            assert status == 403
        else:
            assert status == 202
            if (said.act, text) == ("refund", "approve"):
                self.effects.append(f"refund {said.name} by {BOSS}")
            self.state = "running"
            self.go_on()

    @rule()
    def cancel(self):
        is_active = self.state in ("running", "waiting")
        status = self.server.post(f"{self.path}/cancel").json()["status"]
        assert status == ("requested" if is_active else "not_active")
        if is_active:
            self.server.release(self.heard[-1].name)
            self.server.until(lambda: not self.row("cancelling"))
            self.end_turn("cancelled")

    @precondition(lambda self: len(self.heard) + len(self.inbox) > 2)
    @rule()
    def reset(self):
        assert self.server.post(f"{self.path}/reset").ok
        self.server.release(self.heard[-1].name)
        assert self.server.post(self.path, json={"text": "say hi"}).json()["code"] == "run_retired"
        self.state, self.inbox = "retired", []
        self.agrees()
        self.begin_run()

    @rule()
    def restart(self):
        if self.state == "running":
            (self.server.folder / f"{self.heard[-1].name}.reached").unlink()
        self.server.kill()
        if self.state == "running":
            self.deaths += 1
            self.end_turn("failed") if self.deaths == 3 else self.hear_steers()

    def row(self, column):
        return self.server.read(
            lambda db: db.one(f"SELECT {column} FROM runs WHERE id = ?", [self.run_id])[0]
        )

    @invariant()
    def agrees(self):
        if self.state == "running":
            self.server.reached(self.heard[-1].name)
        else:
            self.server.wait(self.run_id)
        run = self.server.get(f"{self.path}/snapshot").json()
        heard = [each["content"][0]["data"]["text"] for each in run["messages"] if each["role"] == "user"]
        assert (run["state"], heard) == (self.state, [said.text for said in self.heard])
        assert self.server.effects == self.effects
        if self.state == "waiting":
            assert run["suspend"]["kind"] == {"ask": "question", "refund": "approval"}[self.heard[-1].act]

    def teardown(self):
        try:
            for number in range(self.sent):
                self.server.release(f"m{number + 1}")
            self.server.check()
        finally:
            self.server.close()
            shutil.rmtree(self.server.folder)


TestConversation = Conversation.TestCase
# Each example has a server of its own, so there are fewer than the profile asks for.
TestConversation.settings = settings(max_examples=settings().max_examples // 3, stateful_step_count=30)
TestConversation = pytest.mark.process(TestConversation)
