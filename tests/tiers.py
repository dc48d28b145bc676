"""Sorts the tests into three tiers. `--tier quick` and `--tier gate` select; with no option, all run.

quick  Tests that stay in this process and are not marked `slow`, outside the files in `NOT_QUICK`.
gate   Those, the same kind in those files, and the tests marked `gate`.
all    Everything.

A test gets the `process` marker by itself when its code, its fixtures or the helpers that they use
mention a way to start a process. Mark it by hand when only Bonnie starts one, as the shell tool does.
"""

import inspect
from functools import cache, partial
from pathlib import Path
from types import CodeType

import pytest

TESTS = str(Path(__file__).parent)
TIERS = ("quick", "gate", "all")
STARTS_A_PROCESS = {"MCP", "crash_server", "fork", "pexpect", "subprocess", "sweep", "sync_playwright"}
# Slack stands for these wherever a test would only repeat itself on them.
OTHER_PLATFORMS = ("discord", "telegram", "github", "mattermost")
# Many cases of one subject each. They are the dearest files, and do not fit the quick tier's budget.
NOT_QUICK = {
    f"{folder}/test_{name}.py"
    for folder, names in {
        "channels": "attachments conformance_outbox conformance_verdicts files_out github guards payloads"
        " rendering samples slack streaming teams telegram verdicts",
        "core": "layout",
        "models": "conversations never_stuck",
        "nats_channel": "envelopes",
        "schedules": "clock delivery",
        "scripting": "output_schema",
        "tools": "attachments files skills",
    }.items()
    for name in names.split()
}


def pytest_addoption(parser):
    parser.addoption("--tier", choices=TIERS, default="all", help="run only this tier and those below it")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if starts_a_process(item):
            item.add_marker("process")
    wanted = TIERS[: TIERS.index(config.getoption("tier")) + 1]
    config.hook.pytest_deselected(items=[item for item in items if tier_of(item) not in wanted])
    items[:] = [item for item in items if tier_of(item) in wanted]


def tier_of(item):
    markers = {marker.name for marker in item.iter_markers()}
    if "any_platform" in markers and any(value in OTHER_PLATFORMS for value in parameters(item)):
        return "all"
    if not markers & {"process", "slow"}:
        return "gate" if "/".join(item.path.parts[-2:]) in NOT_QUICK else "quick"
    return "gate" if "gate" in markers else "all"


def parameters(item):
    return list(item.callspec.params.values()) if hasattr(item, "callspec") else []


def starts_a_process(item):
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    used = [item.function, *fixtures, *filter(inspect.isfunction, parameters(item))]
    return any(STARTS_A_PROCESS & names for names in [set(item.fixturenames), *map(names_reached, used)])


@cache
def names_reached(start):
    """Each name in a function, and in the functions and classes under tests/ that it leads to."""
    names, seen, waiting = set(), set(), [start]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, partial):
            waiting.append(value.func)
        elif isinstance(value, type):
            waiting += [*value.__bases__, *vars(value).values()]
        elif inspect.isfunction(value):
            function = inspect.unwrap(value)
            if inspect.isfunction(function) and function.__code__.co_filename.startswith(TESTS):
                own = names_in(function.__code__)
                names |= own
                waiting += [function.__globals__[name] for name in own if name in function.__globals__]
    return names


def names_in(code):
    nested = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)
