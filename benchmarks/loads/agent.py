"""The agent under load. It is copied to a folder as `app.py`."""

import json
import os
import threading

from bonnie import Bonnie, Limits, Model, Slack, Telegram, tool


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@tool(timeout=5)
def hang() -> None:
    """Never return."""
    with open("hung", "a") as file:
        file.write("x")
    threading.Event().wait()


world = os.environ["WORLD_URL"]
app = Bonnie(
    model=Model("compatible/load", base_url=f"{world}/v1"),
    tools=[add, hang],
    channels=[
        Slack(api_url=f"{world}/slack/api"),
        Telegram(api_url=f"{world}/telegram", username="load_bot"),
    ],
    limits=Limits(**json.loads(os.environ["LIMITS"])),
).create_app()
