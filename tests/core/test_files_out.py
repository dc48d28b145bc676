"""`ctx.attach` and `send_file`, as a caller over HTTP sees them."""

import re

import pytest
from flask import Flask

from bonnie import File, Sandbox, Subagent, ToolContext, ToolError, bearer_token, tool
from bonnie.errors import ModelError
from bonnie.testing import ScriptedModel, call

MIB = 2**20


def export(ctx: ToolContext, name: str = "a.csv", media_type: str = "text/csv", size: int = 3) -> str:
    ctx.attach(File(name, media_type, b"x" * size))
    return "attached"


def names(run):
    return [file.filename for file in run.files]


@pytest.fixture
def site(make_agent):
    """`site(*script, **settings)`: a test client of a host that has the agent below /agent."""

    def make(*script, tools=(export,), **settings):
        agent = make_agent(
            model=ScriptedModel(*script), tools=tools, authenticator=bearer_token("the-token"), **settings
        )
        host = Flask("host")
        host.register_blueprint(agent.blueprint, url_prefix="/agent")
        client = host.test_client()
        client.environ_base["HTTP_AUTHORIZATION"] = "Bearer the-token"
        client.say = lambda: client.post("/agent/bonnie/v1/runs", json={"text": "go"}).json
        return client

    return make


@pytest.mark.gate
def test_an_attached_file_is_for_the_person_and_a_returned_one_for_the_model(site):
    def both(ctx: ToolContext) -> File:
        ctx.attach(File("person.csv", "text/csv", "é,1"))
        return File("model.txt", "text/plain", b"notes")

    client = site(
        call("both"), lambda prompt: str([f.filename for f in prompt.messages[-1].files]), tools=[both]
    )
    run = client.say()
    [file] = run["files"]
    assert (run["response"], file["filename"], file["size"]) == ("['model.txt']", "person.csv", 4)
    got = client.get(file["url"])
    assert (got.text, got.content_type) == ("é,1", "text/csv")
    assert client.get(file["url"], headers={"Authorization": "Bearer wrong"}).status_code == 401
    for other in ("1-0", f"{file['id']}1", "999-0", "9" * 30, "x"):
        assert client.get(f"{file['url'].rpartition('/')[0]}/{other}").status_code == 404


@pytest.mark.parametrize(
    ("name", "media_type", "filename", "disposition"),
    [
        ("page.html", "text/html", "page.html", 'filename="page.html"'),
        ("../up/a.svg", "image/svg+xml", "a.svg", 'filename="a.svg"'),
        ("a.js", "text/plain\r\nSet-Cookie: a=b", "a.js", 'filename="a.js"'),
        ('é"\r\n\u202e.x', "", 'é"___.x', "filename=\"_____.x\"; filename*=UTF-8''%C3%A9%22___.x"),
        ("..", "Application/XHTML+XML", "file", 'filename="file"'),
    ],
)
def test_a_download_is_never_a_page(site, name, media_type, filename, disposition):
    client = site(call("export", name=name, media_type=media_type), "Done.")
    [file] = client.say()["files"]
    headers = client.get(file["url"]).headers
    assert (file["filename"], headers["Content-Disposition"]) == (filename, f"attachment; {disposition}")
    assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == (
        "application/octet-stream",
        "nosniff",
    )
    assert "sandbox" in headers["Content-Security-Policy"]


def test_the_limits_hold_over_the_whole_reply_and_refuse_at_once(make_agent):
    def many(ctx: ToolContext) -> str:
        for number in range(30):
            try:
                export(ctx, f"{number}.csv")
            except ToolError as error:
                return f"{number}: {error}"
        return "no limit"

    calls = [call("export", size=20 * MIB + 1), call("export"), call("export", size=20 * MIB), call("many")]
    model = ScriptedModel(calls, "Done.")
    run = make_agent(model=model, tools=[export, many]).at("a").send("go")
    large, _, in_all, counted = model.prompts[-1].messages[-4:]
    assert large.is_error and "it has 20,971,521 bytes, and the limit is 20,971,520" in large.text
    assert in_all.is_error and "20 MiB in all" in in_all.text
    assert counted.text.startswith("19: 19.csv cannot be sent") and len(run.files) == 20


def test_files_last_through_a_question_but_not_through_a_failure(make_agent):
    def broken(ctx: ToolContext) -> str:
        export(ctx, "half.csv")
        raise RuntimeError

    gated = tool(export, name="gated", approval=True)
    script = [[call("broken"), call("export"), call("gated", name="b.csv")], "Done.", call("export")]
    model = ScriptedModel(*script, ModelError("down"), "Back.")
    desk = make_agent(model=model, tools=[export, broken, gated]).at("a")
    assert names(run := desk.send("go")) == ["a.csv"]
    assert names(desk.approve(run.suspend)) == ["a.csv", "b.csv"]
    desk.send("again", wait=False)
    assert ((run := desk.wait()).state, run.files, desk.send("hello").files) == ("failed", (), ())


def test_a_subagents_file_comes_with_its_parents_reply(make_agent):
    clerk = Subagent(
        "clerk", instructions="Export.", model=ScriptedModel(call("export"), "Sent."), tools=[export]
    )
    model = ScriptedModel(call("delegate", agent="clerk", task="Export."), "Here.")
    desk = make_agent(model=model, tools=[clerk]).at("a")
    [file] = (run := desk.send("go")).files
    assert (file.run_id, desk.download(file)) == (run.id, File("a.csv", "text/csv", b"xxx"))


def test_the_model_sends_a_file_from_its_workspace_only(make_agent, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    sends = [call("send_file", path=path) for path in ("out/a.csv", "out", "../../../private.txt", "none")]
    model = ScriptedModel([call("write_file", path="out/a.csv", content="1,2"), *sends], "Here.")
    desk = make_agent(model=model, sandbox=Sandbox(shell=False)).at("a")
    assert [desk.download(file) for file in desk.send("go").files] == [File("a.csv", "text/csv", b"1,2")]
    assert [result.is_error for result in model.prompts[-1].messages[-4:]] == [False, True, True, True]


def test_an_applications_own_send_file_wins_over_the_sandboxs(make_agent):
    model = ScriptedModel(call("send_file"), lambda prompt: prompt.messages[-1].text)
    agent = make_agent(model=model, tools=[tool(export, name="send_file")], sandbox=Sandbox(shell=False))
    assert agent.at("a").send("go").response == "attached"


def test_the_console_offers_the_file_to_a_visitor_who_is_signed_in(site):
    client = site(call("export", name="<b>.html", media_type="text/html"), "Done.", console=True)
    page = client.get(f"/agent/bonnie/console/runs/{client.say()['run_id']}").text
    [url] = re.findall(r'href="([^"]+)">&lt;b&gt;.html', page)
    got = client.get(url)
    assert (got.data, got.content_type) == (b"xxx", "application/octet-stream")
    assert got.headers["Content-Disposition"].startswith("attachment")
    assert client.get(url, headers={"Authorization": "Bearer wrong"}).status_code == 401
