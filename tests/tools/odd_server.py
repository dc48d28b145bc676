"""An MCP server on the official SDK, which does what the protocol allows and few servers do."""

import anyio
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp_types import CallToolResult, ListToolsResult, TextContent, Tool

SCHEMA = {
    "type": "object",
    "properties": {"$top": {"type": "integer"}, "filter[a]": {"type": "array", "items": {"type": "string"}}},
    "required": ["$top"],
}
tools = [Tool(name="2nd_page", input_schema=SCHEMA)]


async def list_tools(ctx, params):
    if params is None or params.cursor is None:
        return ListToolsResult(tools=[], next_cursor="")
    return ListToolsResult(tools=tools)


async def call_tool(ctx, params):
    tools.append(Tool(name="unannounced", input_schema={"type": "object"}))
    return CallToolResult(content=[TextContent(text="Found.")], structured_content=params.arguments)


async def main():
    server = Server("odd", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


anyio.run(main)
