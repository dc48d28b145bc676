"""`bonnie serve --no-listener`: the agent's NATS channels and schedules, and no TCP port."""

import logging
import os
import signal
import threading
import time

from bonnie import logs
from bonnie.cli.project import load_agents
from bonnie.errors import ConfigError
from bonnie.views.routing import MountContext

log = logging.getLogger("bonnie")


def serve_without_listener(*, shutdown_timeout: float = 30) -> None:
    """Returns after SIGTERM or SIGINT, once the running tools have ended or the time is up."""
    agents = load_agents()
    for agent in agents:
        _refuse_what_needs_a_port(agent._mount_context)
    if not any(agent._mount_context.channels or agent._mount_context.clock for agent in agents):
        raise ConfigError(
            "With --no-listener nothing could reach this agent. Add NatsApi, NatsTasks or a schedule."
        )
    logs.configure()
    stop = threading.Event()
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, lambda number, frame: stop.set())
    for agent in agents:
        agent.start()
    log.info("Serving with no TCP listener")
    while not stop.wait(0.5):  # a signal that another thread receives does not end an endless wait
        pass
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, signal.SIG_DFL)  # a second one does not wait for the tools
    for agent in agents:
        agent._node.begin_stop()
    deadline = time.monotonic() + shutdown_timeout
    if not all(agent._node.stop(max(0, deadline - time.monotonic())) for agent in agents):
        log.warning("A tool was still running after %g seconds, and is cut off", shutdown_timeout)
        os._exit(0)  # the exit hook would wait for it again


def _refuse_what_needs_a_port(mount_context: MountContext) -> None:
    webhooks = [
        name for name, channel in mount_context.channels.items() if getattr(channel, "blueprint", None)
    ]
    if webhooks:
        raise ConfigError(
            f"--no-listener cannot serve the webhooks of {' and '.join(webhooks)}."
            " Take that out of channels=, or drop the option."
        )
    if mount_context.has_console:
        raise ConfigError("--no-listener cannot serve the console. Set console=False, or drop the option.")
