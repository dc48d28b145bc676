"""Agno's entry in the served benchmark: AgentOS, on its asynchronous database drivers."""

import os
import sys

from agno.agent import Agent
from agno.db.postgres import AsyncPostgresDb
from agno.db.sqlite import AsyncSqliteDb
from agno.models.openai import OpenAIChat
from agno.os import AgentOS


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


if url := os.environ.get("DATABASE_URL"):
    db = AsyncPostgresDb(db_url=url.replace("postgresql://", "postgresql+psycopg_async://"))
else:
    db = AsyncSqliteDb(db_file="peer.db")

agent = Agent(
    id="sums",
    instructions="You do sums.",
    model=OpenAIChat(id="instant", base_url=os.environ["MODEL_URL"], api_key="unused"),
    tools=[add],
    db=db,
    add_history_to_context=True,
    num_history_runs=sys.maxsize,
    telemetry=False,
)
app = AgentOS(agents=[agent], telemetry=False).get_app()
