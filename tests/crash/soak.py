"""Random SIGKILLs of `gunicorn -w 4` under mixed traffic. Exits 1 on anything lost, repeated or stuck.

The seed fixes the traffic and the order and spacing of the kills. The threads' timing is the machine's.
"""

# ruff: noqa: E402
import argparse
import itertools
import json
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import requests

HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE.parent))

from crash_support import BOSS
from support import Gunicorn, until

from bonnie.runner.state import children
from bonnie.store import (
    inbox,
    runs,
)
from bonnie.testing import FakeSlack
from bonnie.testing.crash import checks
from bonnie.testing.crash.sightings import Observations

WORKERS, CLIENTS = 4, 8
STUCK_SECONDS = 90
THREE_DEATHS = "The server died 3 times"
ENDED = ("completed", "failed", "cancelled")
KINDS = ("lost", "repeated", "stuck", "unapproved", "unrecorded", "invalid history", "unsound")

# For each message: the answer to its question, and the effects that it must have had in the end.
MESSAGES = {
    "say #": ("", []),
    "pay #": ("", ["pay #"]),
    "book #": ("", ["book #"]),
    "mail #": ("", []),  # its effect may rightly be unknown
    "pay #, book #; pay #b": ("", ["pay #", "book #", "pay #b"]),
    "ask #; pay #": ("Second floor", ["pay #"]),
    "refund #": ("approve", [f"refund # by {BOSS}"]),
    "refund #, pay #": ("reject", []),
    "delegate delegate book #": ("", ["book #"]),
    "delegate refund #": ("approve", [f"refund # by {BOSS}"]),
}


class Soak:
    def __init__(self, folder, seed, slack):
        self.folder, self.seed, self.slack = folder, seed, slack
        env = slack.env | {"PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)])}
        arguments = ("-w", str(WORKERS), "--threads", "16")
        self.server = Gunicorn(folder, "from soak_app import app", *arguments, env=env)
        self.is_over = threading.Event()
        self.lock = threading.Lock()
        self.counts, self.acknowledged = Counter(), Counter()
        self.findings, self.takeovers = [], defaultdict(list)
        self.owed, self.barred = set(), set()  # effects that must, and must not, have happened
        self.threads = {}  # the message in each Slack thread
        self.seen, self.lines_heard = Observations(), 0

    def count(self, name):
        with self.lock:
            self.counts[name] += 1

    def insist(self, method, path, **options):
        """Every request here is safe to repeat, so it is repeated until it has a reply."""
        deadline = time.monotonic() + STUCK_SECONDS
        while time.monotonic() < deadline:
            with suppress(requests.RequestException):
                response = requests.request(method, self.server.url + path, timeout=STUCK_SECONDS, **options)
                if response.status_code != 503:
                    return response
            self.count("requests sent again")
            time.sleep(0.05)
        raise TimeoutError(f"{method} {path} got no reply")

    def request(self, method, path, body=None, headers=()):
        headers = {"Authorization": "Bearer boss", **dict(headers)}
        return self.insist(method, f"/bonnie/v1{path}", json=body, headers=headers)

    def ok(self, *arguments, **options):
        response = self.request(*arguments, **options)
        assert response.ok or response.json()["code"] == "turn_failed", response.text
        return response.json()

    def submit(self, run_id, text, policy="queue"):
        self.ok("POST", f"/runs/{run_id}/submissions", {"text": text, "request_id": text, "policy": policy})
        self.acknowledged[text] += 1

    def client(self, number):
        chance = random.Random(f"{self.seed} {number}")
        for index in itertools.count():
            if self.is_over.is_set():
                return
            try:
                chance.choices([self.converse, self.mention], [4, 1])[0](chance, f"{number}-{index}")
            except TimeoutError as error:
                self.findings.append(f"stuck: {error}")
            self.count("conversations")

    def mention(self, chance, name):
        text = f"book {name}"
        with self.slack.lock:
            webhook = self.slack.message(text)
        for _ in range(chance.choice([1, 2])):  # Slack may repeat one that was acknowledged, too
            self.insist("POST", webhook.path, data=webhook.body, headers=webhook.headers).raise_for_status()
        self.acknowledged[text] += 1
        self.threads[webhook.target] = text
        self.count("Slack threads")

    def converse(self, chance, name):
        template = chance.choice(list(MESSAGES))
        answer, effects = MESSAGES[template]
        text, effects = template.replace("#", name), [each.replace("#", name) for each in effects]
        if answer == "reject":
            self.barred.update([f"refund {name} by {BOSS}", f"pay {name}"])
        headers = chance.choice([{}, {"Prefer": "respond-async"}])
        run_id = self.ok("POST", "/runs", {"text": text, "operation_id": name}, headers=headers)["run_id"]
        self.acknowledged[text] += 1
        match sequel := chance.choice(["", "", "queue", "steer", "cancel", "child"]):
            case "queue":
                self.submit(run_id, f"book {name}q")
                effects.append(f"book {name}q")
            case "steer":
                self.submit(run_id, f"say {name}s", "steer")
            case "cancel":
                self.ok("POST", f"/runs/{run_id}/cancel")
            case "child":
                body = {"key": "k", "text": f"book {name}c", "background": True}
                self.follow(self.ok("POST", f"/runs/{run_id}/children", body)["id"], "")
                self.acknowledged[body["text"]] += 1
                effects.append(body["text"])
        run = self.follow(run_id, answer)
        if sequel not in ("steer", "cancel"):  # either may rightly leave the first message's work undone
            self.owed.update((run_id, each) for each in effects)
        last_text = {"queue": f"book {name}q", "steer": f"say {name}s"}.get(sequel, text)
        if run["state"] == "completed" and last_text not in run["response"]:
            self.findings.append(f"lost: the run {run_id} did not answer {last_text!r}")

    def follow(self, run_id, answer):
        deadline = time.monotonic() + STUCK_SECONDS
        while (run := self.ok("GET", f"/runs/{run_id}?wait=5"))["state"] not in ENDED:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the run {run_id} is still {run['state']}")
            if asked := run.get("suspend"):
                text = self.verdict(run_id) if asked["kind"] == "uncertain" else answer
                body = {"responses": [{"text": text, "turn_id": asked["turn_id"]}]}
                response = self.request("POST", f"/runs/{run_id}/respond", body)
                assert response.ok or response.json()["code"] in ("run_not_waiting", "turn_failed")
                self.count(f"{asked['kind']} answers")
        return run

    def verdict(self, run_id):
        with checks.snapshot(self.folder / "journal") as db:
            run = runs.get(db, run_id)
            while run.question.child:
                run = runs.get(db, run.question.child)
            call_id = checks.asked_call(db, run)
        return self.sightings().verdict(run.id, call_id)

    def sightings(self):
        with self.lock:
            for line in self.lines("sightings")[self.lines_heard :]:
                self.seen.hear(**json.loads(line))
                self.lines_heard += 1
        return self.seen

    def lines(self, name):
        path = self.folder / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def kill_one(self, chance):
        time.sleep(chance.uniform(0.2, 1.2))
        victim = chance.choices(["owner", "other worker", "whole server"], [6, 2, 2])[0]
        place = chance.randrange(WORKERS - 1)
        owners = self.lines("owners")
        owner, master = int(owners[-1].split()[0]), self.server.process.pid
        workers = Path(f"/proc/{master}/task/{master}/children")
        until(lambda: len(workers.read_text().split()) >= WORKERS)
        others = [pid for pid in map(int, workers.read_text().split()) if pid != owner]
        is_ready = not set(others).isdisjoint(map(int, self.lines("booted")))
        killed_at = time.time()
        if victim == "whole server":
            self.server.kill()
            self.server.start()
        else:
            os.kill(owner if victim == "owner" else others[place], signal.SIGKILL)
        if victim != "other worker":
            (heir, *_) = until(lambda: self.lines("owners")[len(owners) :])
            if victim == "owner":
                by = "a running worker" if is_ready else "a worker that was still booting"
                self.takeovers[by].append(float(heir.split()[1]) - killed_at)
        self.count(f"kills of the {victim}")

    def run(self, kills):
        chance = random.Random(self.seed)
        with ThreadPoolExecutor(CLIENTS) as pool:
            try:
                self.server.start()
                until(lambda: self.lines("owners"))
                clients = [pool.submit(self.client, number) for number in range(CLIENTS)]
                for _ in range(kills):
                    self.kill_one(chance)
                self.is_over.set()
                for client in clients:
                    client.result()
                with suppress(AssertionError):  # what is left is counted as stuck
                    until(self.is_idle, STUCK_SECONDS)
            finally:
                self.is_over.set()
                self.server.kill()
        self.judge()

    def is_idle(self):
        with checks.snapshot(self.folder / "journal") as db:
            return not checks.unfinished(db)

    def judge(self):
        seen = self.sightings()
        happened = {effect.name for effect in seen.effects}
        with checks.snapshot(self.folder / "journal") as db:
            self.findings += checks.broken(db, self.acknowledged, seen)
            self.findings += [f"stuck: {each}" for each in checks.unfinished(db)]
            self.findings += [f"stuck: the run {run.id} still waits" for run in checks.waiting(db)]
            self.findings += [f"lost: {each}" for each in checks.failures(db) if THREE_DEATHS not in each]
            given_up = [row.run_id for row in inbox.every(db) if THREE_DEATHS in str(row.outcome)]
            excused = {each for at in given_up for each in [at, *children.ancestors(db, runs.get(db, at))]}
            recoveries = db.one("""SELECT count(*) FROM records WHERE data = '{"cause":"recovery"}'""")[0]
        for target, text in self.threads.items():
            signs = [text, *given_up]  # a failure's notice names the run
            posts = [post for post in self.slack.texts(target) if any(sign in post for sign in signs)]
            if len(posts) != 1:
                self.findings.append(f"{'repeated' if posts else 'lost'}: the reply in Slack to {text!r}")
        for run_id, name in self.owed:
            if name not in happened and run_id not in excused:
                self.findings.append(f"lost: the effect {name!r} never happened")
        self.findings += [f"unapproved: {name!r} was rejected" for name in self.barred & happened]
        self.counts.update(
            {
                "messages acknowledged": self.acknowledged.total(),
                "tool executions": len(seen.executions),
                "tool executions cut off": sum(not each.has_ended for each in seen.executions),
                "turns resumed": recoveries,
                "turns failed with a reason after three deaths": len(set(given_up)),
            }
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int, nargs="?", default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with FakeSlack(rate=None) as slack:
        soak = Soak(Path(tempfile.mkdtemp(prefix="bonnie-soak-")), arguments.seed, slack)
        print(f"{arguments.kills} kills, seed {arguments.seed}, in {soak.folder}", flush=True)
        soak.run(arguments.kills)
    for name, count in sorted(soak.counts.items()):
        print(f"{count:8} {name}")
    for by, times in soak.takeovers.items():
        middle = statistics.median(times)
        print(f"{len(times):8} takeovers by {by}: median {middle:.2f} s, longest {max(times):.2f} s")
    print(", ".join(f"{kind} {sum(each.startswith(kind) for each in soak.findings)}" for kind in KINDS))
    if soak.findings:
        sys.exit("\n".join([*soak.findings, f"The journal and the log are in {soak.folder}"]))
    shutil.rmtree(soak.folder)


if __name__ == "__main__":
    main()
