"""A Chat Completions server with no latency. It prints its port, then serves on loopback.

It asks for `add`, then reports the result and how much history it was sent. It streams when asked to,
and pads a streamed reply to the number of deltas that is its argument.
"""

import asyncio
import json
import re
import sys
import uuid

DELTAS = int(sys.argv[1])
USAGE = {"prompt_tokens": 40, "completion_tokens": 12, "total_tokens": 52}
ABOUT = {"id": "chatcmpl-1", "created": 1, "model": "instant"}


def answer(messages):
    if messages[-1]["role"] == "tool":
        questions = sum(each["role"] == "user" and "What is" in str(each["content"]) for each in messages)
        results = sum(each["role"] == "tool" for each in messages)
        text = f"It is {messages[-1]['content']}. I have seen {questions} questions and {results} results."
        return {"role": "assistant", "content": text}, "stop"
    a, b = map(int, re.findall(r"\d+", str(messages[-1]["content"])))
    function = {"name": "add", "arguments": json.dumps({"a": a, "b": b})}
    call = {"index": 0, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"


def respond(request):
    message, finish_reason = answer(request["messages"])
    if not request.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        body = json.dumps(ABOUT | {"object": "chat.completion", "choices": [choice], "usage": USAGE})
        return f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    deltas = [message, *[{"content": " word"}] * (DELTAS - 1 if finish_reason == "stop" else 0)]
    chunks = [
        *({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas),
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
        {"choices": [], "usage": USAGE},
    ]
    events = [json.dumps(ABOUT | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    lines = [f"data: {event}\n\n" for event in [*events, "[DONE]"]]
    body = "".join(f"{len(line):x}\r\n{line}\r\n" for line in [*lines, ""])
    return f"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n{body}"


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, bytearray()

    def data_received(self, data):
        self.received += data
        if (head_end := self.received.find(b"\r\n\r\n")) < 0:
            return
        end = head_end + 4 + int(re.search(rb"(?i)content-length: *(\d+)", self.received[:head_end])[1])
        if len(self.received) >= end:
            request = json.loads(self.received[head_end + 4 : end])
            del self.received[:end]
            self.transport.write(f"HTTP/1.1 200 OK\r\n{respond(request)}".encode())


async def main():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
