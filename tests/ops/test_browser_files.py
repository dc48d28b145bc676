"""In a browser, the link to a file that a tool attached saves that file."""

from flask import Flask
from ops_support import Console, by_name
from playwright.sync_api import expect
from support import Api
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from bonnie import File, ToolContext, owner_only, tool
from bonnie.testing import ScriptedModel, call

FILES = [
    File("Отчёт 1.bin", "application/octet-stream", bytes(range(256)) * 4096),
    File("page.html", "text/html", b"<script>document.title = 'ran'</script>\r\n"),
]


@tool
def export(ctx: ToolContext) -> str:
    """Send the files."""
    for file in FILES:
        ctx.attach(file)
    return "attached"


def test_each_link_saves_its_file_under_a_prefix_for_those_who_may_read_the_run(make_agent, listen, visit):
    model = ScriptedModel(call("export"), "Here.", "Still here.")
    agent = make_agent(model=model, tools=[export], console=True, authenticator=by_name, authorize=owner_only)
    url = listen(DispatcherMiddleware(Flask("host"), {"/agent": agent.create_app()})) + "/agent"
    ann = Api(url, "ann")
    run_id = ann.say("Export")["run_id"]
    page = visit(url, f"runs/{run_id}")
    page.get_by_label("API token").fill("ann")
    page.get_by_role("button", name="Sign in").click()

    for file in FILES:
        with page.expect_download() as started:
            page.get_by_role("link", name=file.filename).click()
        saved = started.value
        assert (saved.suggested_filename, saved.path().read_bytes()) == (file.filename, file.data)
        path = saved.url.partition("/console/")[2]
        assert [Console(url, who).get(path).status_code for who in ("bob", None)] == [403, 401]

    ann.ok(f"/runs/{run_id}", {"text": "And now?"})
    expect(page.locator(".prose")).to_have_text(["Here.", "Still here."])


def test_a_download_has_the_same_policy_as_in_the_api(serve):
    api = serve(call("export"), "Here.", tools=[export], console=True)
    path = api.say("Export")["files"][1]["url"].partition("/bonnie/v1/")[2]
    policies = [
        got.headers["Content-Security-Policy"] for got in (api.get(f"/{path}"), Console(api.url).get(path))
    ]
    assert policies == ["default-src 'none'; sandbox"] * 2
