"""An MCP server on the official SDK: `ledger_server.py FOLDER [PORT_FILE]`. With the second, over HTTP."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

folder = Path(sys.argv[1])
if (folder / "broken").exists():
    sys.exit("the ledger is locked")
server = MCPServer("ledger", log_level="ERROR")
HARMLESS = ToolAnnotations(read_only_hint=True, idempotent_hint=True, destructive_hint=False)


def note(line):
    with (folder / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")


@server.tool()
def add(a: int, b: int = 10) -> int:
    """Add two numbers."""
    return a + b


@server.tool(annotations=HARMLESS)
def pay(cents: int) -> str:
    note(cents)
    return f"paid {cents}"


@server.tool(annotations=HARMLESS)
def hang(until: str = "never", nap: str = "") -> str:
    if nap:
        subprocess.Popen(["/bin/sleep", nap], start_new_session=True)
    note(f"hang {until}")
    deadline = time.monotonic() + 100
    while not (folder / until).exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return "released"


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
def refuse() -> str:
    raise ToolError("no such account")


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def variables() -> str:
    return Path("/proc/self/environ").read_text().replace("\0", ";")


@server.tool()
def key(ctx: Context) -> str:
    return ctx.request_context.meta["bonnie/idempotency_key"]


@server.tool(name="chart.draw")
def chart() -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\nchart", format="png")


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "new", name="sprout")
    await ctx.notify_tools_changed()
    return "grown"


if len(sys.argv) == 2:
    server.run()
else:
    import uvicorn

    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer ledger-secret") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body"})
        else:
            await inner(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", int(Path(sys.argv[2]).read_text())))
    note("listening")
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
