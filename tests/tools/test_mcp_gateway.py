"""What the model is told when the way to an MCP server fails. The server is the SDK's, behind a gateway."""

import pytest
import requests
from hands_support import mcp_over_http
from werkzeug import Request, Response

from bonnie import MCP

pytest.importorskip("mcp", reason="needs the extra: pip install 'bonnie[mcp]'")

UNKNOWN = "Whether the call took effect is unknown."


class Gateway:
    """Passes requests on. `fault` is (whether the server gets the next call, the answer to give for it)."""

    def __init__(self, url, *, sessions=False):
        self.url, self.sessions, self.fault = url, sessions, None

    @Request.application
    def __call__(self, request):
        method = request.json.get("method") if request.method == "POST" else None
        if method in (None, "subscriptions/listen") or (self.sessions and method == "server/discover"):
            return Response(status=405)
        is_sent, answer = True, None
        if method == "tools/call" and self.fault:
            (is_sent, answer), self.fault = self.fault, None
        if is_sent:
            headers = {name: value for name, value in request.headers if name != "Host"}
            headers["Authorization"] = "Bearer ledger-secret"
            real = requests.post(self.url, request.data, headers=headers, timeout=30)
        if answer:
            return answer
        kept = {
            name: real.headers[name] for name in ("Content-Type", "Mcp-Session-Id") if name in real.headers
        }
        return Response(real.content, real.status_code, kept)


@pytest.mark.slow
def test_only_a_refusal_is_reported_as_one(make_desk, listen, tmp_path):
    with mcp_over_http(tmp_path) as url:
        gateway = Gateway(url, sessions=True)
        desk = make_desk(tools=[server := MCP(listen(gateway), timeout={"pay": 40}, parallel={"add": True})])
        for answer, cause in [
            (Response(status=504), "HTTP 504"),
            (Response("<html>", content_type="text/html"), "text/html"),
            (Response("{", content_type="application/json"), "parse"),
        ]:
            gateway.fault = True, answer
            text = desk("pay", cents=1)
            assert text.startswith("ERROR") and cause in text and text.endswith(UNKNOWN)
        gateway.fault = False, Response(status=401)
        assert desk("pay", cents=2).startswith("ERROR The MCP server refused the call with HTTP 401")
        gateway.fault = False, Response(status=404)  # the session has expired
        assert desk("pay", cents=3) == "paid 3"
        assert [each.name for each in server.tools() if each.parallel] == ["add"]
    assert (tmp_path / "ledger").read_text().split() == ["listening", "1", "1", "1", "3"]
