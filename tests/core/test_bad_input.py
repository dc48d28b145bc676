import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest
from databases import stored_bytes
from hypothesis import given
from hypothesis import strategies as st

from bonnie import Approval, Bonnie, BonnieError, ConfigError, Limits, tool, wire
from bonnie.testing import ScriptedModel, call, last_said

MIB = 1024 * 1024


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b'{"text": "hi', "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        ('{"text": "hi"}'.encode("utf-16"), "not UTF-8"),
        (b"[]", "JSON object"),
        (b"null", "JSON object"),
        (b'{"text": 5}', "text"),
        (b'{"text": "hi", "context": "one"}', "context"),
        (b'{"text": " \\n"}', "blank"),
        (b'{"text": "hi", "x": NaN}', "NaN"),
        (b'{"text": "hi", "x": 1e999}', "too large"),
        (b'{"text": "hi", "x": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b"[" * 200_000, "nested"),
        (b'{"text": "hi", "auth": {"Attributes": ' + b'{"a":' * 200 + b"1" + b"}" * 202, "nested"),
        (b'{"text": "hi", "address": "' + b"a" * 1025 + b'"}', "address"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_body_is_refused_with_its_cause_and_nothing_saved(serve, body, cause):
    api = serve()
    response = api.request("POST", "/runs", data=body)
    assert (response.status_code, response.json()["code"]) == (400, "bad_request")
    assert cause in response.json()["error"]
    assert api.ok("/runs") == {"runs": []}


@pytest.mark.parametrize(
    "body",
    [
        b'\xef\xbb\xbf{"text": "hi"}',
        b' \r\n{"text": "hi"}\r\n trailing',
        b'{"TEXT": "hi", "unknown": [1], "context": null, "address": ""}',
    ],
)
def test_untidy_body_gives_the_same_result(serve, body):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert serve(last_said).request("POST", "/runs", data=body, headers=form).json()["response"] == "hi"


@pytest.mark.parametrize("chunked", [False, True])
def test_body_limit_is_one_mebibyte(serve, chunked):
    api = serve("ok")
    run_id = api.ok("/addresses/a", {})["run_id"]

    def post(path, size):
        body = b'{"text": "' + b"a" * (size - 12) + b'"}'
        return api.request("POST", path, data=iter([body]) if chunked else body)

    for path in ("/runs", f"/runs/{run_id}/submissions"):
        over = post(path, MIB + 1)
        assert (over.status_code, over.json()["code"]) == (413, "too_large")
    assert api.history(run_id) == []
    assert post("/runs", MIB).json()["response"] == "ok"


def test_nul_and_surrogates_never_break_a_later_read(serve):
    def odd() -> str:
        return "tool \0 \udc80"

    api = serve(["model \0 \ud800", call("odd")], "done \udfff", tools=[odd])
    run_id = api.say("user \0", title="t \0")["run_id"]
    assert [text for _, text in api.history(run_id)] == [
        "user \0",
        "model \0 ?",
        "odd",
        "tool \0 ?",
        "done ?",
    ]
    assert api.ok("/runs")["runs"][0]["title"] == "t \0"


@given(st.binary() | st.text().map(lambda text: text.encode("utf-8", "surrogatepass")))
def test_any_bytes_are_read_or_refused(raw):
    for body in (raw, b'{"text":"' + raw + b'"}', b'{"auth":{"attributes":{"a":' + raw + b"}}}"):
        try:
            parsed = wire.validate(wire.StartBody, wire.decode(body))
        except BonnieError as error:
            assert error.status == 400
        else:
            assert json.loads(wire.encode(parsed.model_dump()))["text"] == parsed.text


def test_credentials_reach_no_journal_log_error_or_prompt(serve, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("BONNIE_API_TOKEN", secret := "sk-very-secret-token")
    caplog.set_level(logging.DEBUG, "bonnie")

    def leak() -> str:
        return f"env has {secret}"

    def crash() -> str:
        raise RuntimeError(secret)

    script = [call("leak"), call("crash")], RuntimeError(f"bad key {secret}")
    api = serve(*script, tools=[leak, crash], instructions=f"Key: {secret}").as_user(secret)
    failed = api.post("/runs", {"text": f"private words {secret}", "context": [secret], "title": secret})
    assert failed.json()["error"] == "The agent's code raised RuntimeError: bad key [redacted]"
    assert secret.encode() not in stored_bytes(tmp_path / "journal")
    assert secret not in caplog.text
    assert "private words" not in caplog.text


def untyped(order_id):
    pass


async def asynchronous() -> None:
    pass


def variadic(*ids: str) -> None:
    pass


def opaque(lock: logging.Logger) -> None:
    pass


def ask_human(question: str) -> None:
    pass


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (lambda: {"model": None}, "BONNIE_MODEL"),
        (lambda: {"tools": [untyped]}, "`order_id: str`"),
        (lambda: {"tools": [asynchronous]}, "plain function"),
        (lambda: {"tools": [variadic]}, "named parameters"),
        (lambda: {"tools": [opaque]}, "JSON cannot carry"),
        (lambda: {"tools": [ask_human]}, "Two tools are named ask_human"),
        (lambda: {"tools": [lambda: 1]}, "ASCII letters"),
        (lambda: {"tools": ["search"]}, "is not a tool"),
        (lambda: {"tools": ask_human}, "tools=[ask_human]"),
        (lambda: {"tools": [tool(aproval=True)]}, "no setting aproval"),
        (lambda: {"tools": [tool(approval=Approval(approvers="slack:U1"))]}, "list"),
        (lambda: {"tools": [tool(approval=Approval(approvers=["U1"]))]}, "<authenticator>:<id>"),
        (lambda: {"folder": "missing"}, "does not exist"),
        (lambda: {"limits": Limits(steps=0)}, "positive"),
        (lambda: {"limits": {"steps": 3}}, "Limits(...)"),
        (lambda: {"channels": ["slack"]}, "is not a channel"),
        (lambda: {"authenticator": "a-token"}, "bearer_token"),
    ],
)
def test_set_up_mistake_is_one_line_that_says_what_to_do(settings, advice):
    with pytest.raises(ConfigError) as raised:
        Bonnie(**{"model": ScriptedModel()} | settings())
    assert advice in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_windows_saves_them(serve, encoding, newline):
    Path(".env").write_text("BONNIE_API_TOKEN=first-line-token\nOTHER=1\n", encoding, newline=newline)
    Path("instructions.md").write_text("# Café\nBe brief.\n", encoding, newline=newline)
    api = serve("ok", folder=".")
    assert api.get("/info").status_code == 401
    api.as_user("first-line-token").say("hi")
    assert api.model.prompts[0].system == "# Café\nBe brief."


def test_file_in_an_unknown_code_page_is_named(make_agent):
    Path("instructions.md").write_bytes(b"Caf\xe9 rules")
    with pytest.raises(ConfigError, match=r"instructions\.md is not UTF-8"):
        make_agent(folder=".")


def test_environment_wins_over_the_env_file(serve, monkeypatch):
    Path(".env").write_text("BONNIE_API_TOKEN=from-the-file\n")
    monkeypatch.setenv("BONNIE_API_TOKEN", "from-the-environment")
    assert serve().as_user("from-the-environment").get("/info").ok


@pytest.mark.gate
def test_importing_opens_no_journal_and_starts_no_thread(tmp_path):
    program = (
        "import bonnie, threading; bonnie.Bonnie(model='demo').create_app(); print(threading.active_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
    assert list(tmp_path.iterdir()) == []
