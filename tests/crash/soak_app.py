"""What the soak's gunicorn serves: the crash tests' agent, slowed so that kills land inside its work."""

import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import crash_support

from bonnie import Principal, Slack
from bonnie.testing import probes
from bonnie.testing.crash.child import Watcher


def note(name, line):
    with open(name, "ab", buffering=0) as file:
        file.write(line)


def dawdling(function):
    def slowed(*arguments):
        time.sleep(random.uniform(0, 0.03))
        result = function(*arguments)
        time.sleep(random.uniform(0, 0.03))
        return result

    return slowed


line = SimpleNamespace(sendall=lambda event: note("sightings", event))
crash_support.script = dawdling(crash_support.script)

agent = crash_support.make_agent(
    "journal",
    channels=[Slack()],
    authenticator=lambda request: Principal("token", "user", request.authorization.token),
    turns=8,
)
Watcher(SimpleNamespace(folder=Path.cwd()), line).watch_tools(agent)
probes.report_effect = dawdling(probes.report_effect)
agent._mount_context.runtime.services["soak"] = SimpleNamespace(
    start=lambda: note("owners", f"{os.getpid()} {time.time()}\n".encode()), stop=lambda: None
)
app = agent.create_app()
note("booted", f"{os.getpid()}\n".encode())
