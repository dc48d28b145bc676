"""Bonnie's cost for a turn, beside Agno's and LangGraph's. `make bench` runs all of it.

A turn is one tool call and two calls to a model with no latency, saved in SQLite. The whole history is
sent and every reply is checked. Bonnie is called over HTTP and streams from the model; the peers are
called in-process and do not. The contestants take turns, so that other load falls on all alike.
"""

import argparse
import os
import platform
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from statistics import median

from contestants import processes

PARTS = ("speed", "growth", "start")
LAST_TURNS = 9  # the cost of a late turn is the median of this many


@contextmanager
def all_started(names, model_url):
    with ExitStack() as stack:
        yield {name: stack.enter_context(processes.started(name, model_url)) for name in names}


def rotated(names, places):
    return names[places % len(names) :] + names[: places % len(names)]


def speed(names, model_url, options):
    with all_started(names, model_url) as running:
        for contestant in running.values():
            contestant.do("fresh_turns", 4, 0.5)
        for clients, target in ((1, "1.1x"), (16, "2x")):
            rates, costs = defaultdict(list), defaultdict(list)
            for round_number in range(options.rounds):
                for name in rotated(names, round_number):
                    before = running[name].cpu_seconds()
                    turns, seconds = running[name].do("fresh_turns", clients, options.seconds)
                    rates[name].append(turns / seconds)
                    costs[name].append((running[name].cpu_seconds() - before) / turns * 1000)
            who = f"{clients} client{'s' * (clients > 1)}"
            yield f"Turns a second, {who}", rates, target
            yield f"CPU ms for a turn, {who}", costs, ""


def growth(names, model_url, options):
    costs = defaultdict(list)
    with all_started(names, model_url) as running:
        for number in range(1, options.turns + 1):
            for name, contestant in running.items():
                before = contestant.cpu_seconds()
                contestant.do("turn", "long", number)
                costs[name].append((contestant.cpu_seconds() - before) * 1000)
        sizes = {name: [contestant.database_bytes() / 1e6] for name, contestant in running.items()}
    late = {name: each[-LAST_TURNS:] for name, each in costs.items()}
    yield f"CPU ms for turn {options.turns} of one conversation", late, "1/15"
    yield f"Database MB after {options.turns} turns", sizes, "under 3 MB"


def start(names, model_url, options):
    times = defaultdict(list)
    for round_number in range(options.rounds + 1):
        for name in rotated(names, round_number):
            began = time.perf_counter()
            with processes.started(name, model_url) as contestant:
                contestant.do("turn", "first", 1)
                times[name].append(time.perf_counter() - began)
    # The first round warms the caches.
    yield "Seconds from start to first reply", {name: each[1:] for name, each in times.items()}, "1/2"


def figure(values):
    spread = f" ({min(values):.3g}-{max(values):.3g})" if len(values) > 1 else ""
    return f"{median(values):.{3 if median(values) < 999 else 4}g}{spread}"


def ratio(ours, theirs):
    value = median(ours) / median(theirs)
    return f"{value:.1f}x" if value >= 1 else f"1/{1 / value:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--peers", nargs="*", choices=processes.PEERS, default=list(processes.PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="for each contestant in a round")
    parser.add_argument("--turns", type=int, default=500, help="LangGraph needs 1 GB of disk for 500")
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.turns) <= 0:
        parser.error("--rounds, --seconds and --turns must be above zero")
    for peer in options.peers:
        processes.install(peer)
    names = ["bonnie", *options.peers]
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[0]:.1f}. Medians, with the range in brackets.\n")
    columns = ["", *names, *(f"to {peer}" for peer in options.peers), "target (to agno)"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with processes.instant_model() as model_url:
        for part in filter(lambda part: part.__name__ in options.only, (speed, growth, start)):
            for title, values, target in part(names, model_url, options):
                ratios = [ratio(values["bonnie"], values[peer]) for peer in options.peers]
                cells = [title, *(figure(values[name]) for name in names), *ratios, target]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
