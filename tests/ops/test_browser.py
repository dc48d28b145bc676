import re
import threading

import pytest
from flask import Flask
from ops_support import TOKEN, refund_tool
from playwright.sync_api import expect
from support import until

from bonnie import Limits, Schedule, ToolContext, ToolError, bearer_token, tool
from bonnie.errors import ModelError
from bonnie.testing import ScriptedModel, call, last_said


class Hesitant(ScriptedModel):
    """Says its first words, and waits before the rest."""

    def __init__(self, *steps):
        super().__init__(*steps)
        self.go_on = threading.Event()

    def complete(self, prompt, progress, stop):
        progress("text", "Let me <b>see")
        while not self.go_on.wait(0.01):
            stop.check()
        return super().complete(prompt, progress, stop)


def tab_to(page, name):
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent.trim()") == name:
            return
    raise AssertionError(f"Tab never reaches {name}")


@pytest.mark.gate
def test_sign_in_chat_and_approve_by_keyboard_under_a_prefix(make_agent, listen, visit):
    refunds, model, host = [], Hesitant(call("refund", cents=5), "It is **done**."), Flask("host")
    tools = [refund_tool(refunds, approvers=["token:operator"])]
    agent = make_agent(model=model, tools=tools, console=True, authenticator=bearer_token(TOKEN))
    host.register_blueprint(agent.blueprint, url_prefix="/agent")
    page = visit(listen(host) + "/agent", "chat")

    for token in ("wrong", TOKEN):
        expect(page.get_by_label("API token")).to_be_focused()
        with page.expect_navigation():
            page.keyboard.type(token + "\n")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Refund me\n")
    expect(page.locator("#draft")).to_have_text("Let me <b>see")
    model.go_on.set()
    page.get_by_label("Note").press("Enter")  # which must answer nothing
    expect(page.locator("#draft")).to_be_empty()
    assert refunds == []
    tab_to(page, "Approve")
    page.keyboard.press("Enter")

    expect(page.locator(".prose strong")).to_have_text("done")
    expect(page.locator(".call summary")).to_contain_text(
        re.compile(r"approved by token:operator\s*[\d.]+ m?s")
    )
    expect(page.locator(".reply .meta").first).to_contain_text("10 in, 5 out")
    expect(page.locator("#status")).to_have_text("completed")
    assert refunds == [5]
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("API token")).to_be_visible()


def test_an_update_keeps_what_was_typed_and_a_rejection_carries_its_note(serve, visit):
    refunds = []
    script = call("refund", cents=5), call("ask_human", question="Where?", options=["Home", "Work"]), "Over"
    api = serve(*script, last_said, tools=[refund_tool(refunds)], console=True)
    approval = api.say("Refund")["run_id"]
    page = visit(api.url, "waiting")
    page.get_by_label("Note").fill("Too much")
    question = api.say("Deliver")["run_id"]
    expect(page.locator(".count")).to_have_text("2")
    expect(page.get_by_label("Note")).to_be_focused()

    page.get_by_role("button", name="Work").click()
    expect(page.locator(".count")).to_have_text("1")
    page.get_by_role("button", name="Reject").click()
    expect(page.get_by_text("Nobody is waited for")).to_be_visible()
    api.settled(approval)
    assert ("tool", "Work") in api.history(question)
    assert ("tool", "rejected: Too much") in api.history(approval)
    assert refunds == []


def test_a_page_follows_its_run_without_a_stream_and_keeps_a_refused_message(serve, visit):
    api = serve(last_said, console=True, limits=Limits(streams=0))
    run_id = api.say("One")["run_id"]
    page = visit(api.url, f"runs/{run_id}")
    api.ok(f"/runs/{run_id}", {"text": "Two"})
    expect(page.locator(".prose")).to_have_text(["One", "Two"])
    api.ok(f"/runs/{run_id}/reset", {})
    page.get_by_label("Message").fill("Three")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text("is retired")
    expect(page.get_by_label("Message")).to_have_value("Three")


def test_it_works_without_its_script(serve, visit):
    api = serve(last_said, console=True)
    page = visit(api.url, "chat", java_script_enabled=False)
    page.get_by_label("Message").fill("Two\nlines")
    page.get_by_role("button", name="Send").click()
    page.wait_for_url("**/runs/*")
    assert api.settled(page.url.rpartition("/")[2])["response"] == "Two\nlines"


def test_text_stays_text_and_fits_a_phone_in_light_and_dark(serve, listen, visit):
    fetched = []
    elsewhere = listen(lambda environ, start: fetched.append(environ))
    markup = f'"><img src={elsewhere}/a><script>document.title=1</script>{{{{7*7}}}}' + "W" * 200

    def echo(word: str) -> str:
        """Repeat."""
        return word

    reply = f"{markup}\n\n![chart]({elsewhere}/b) [go](javascript:alert(1))\n\n|a|b|\n|-|-:|\n|{'x' * 200}|2|"
    asking = call("ask_human", question=markup, options=[markup])
    script = ModelError(markup), [reply, call("echo", word=markup)], asking
    api = serve(
        *script, name=markup, tools=[echo], schedules=[Schedule("s", "0 9 1 1 *", prompt="Go")], console=True
    )
    api.post("/runs", {"text": markup, "address": markup, "title": markup})
    run_id = api.say(markup, address=markup, context=[markup])["run_id"]

    page = visit(api.url, viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    for path in ("", "overview", "waiting", "trace", "schedules", "chat", f"runs/{run_id}"):
        page.goto(f"{api.url}/bonnie/console/{path}")
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.locator("main :is(script, img:not([src$='mark.svg']), [href^=javascript])").count() == 0
        assert markup[:40] in page.locator("body").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    expect(page.get_by_role("link", name="[image: chart]")).to_be_visible()
    assert fetched == []

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness("dark") < 50 and brightness("light") > 200


def click_where_the_pointer_is(page):
    page.mouse.down()
    page.mouse.up()


@pytest.mark.parametrize(
    ("button", "verdict", "script"),
    [("Approve", "Approved.", True), ("Reject", "Rejected.", True), ("Approve", "Approved.", False)],
)
def test_a_second_click_lands_on_the_settled_card(serve, visit, button, verdict, script):
    refunds = []
    api = serve(refund_what_is_said, tools=[refund_tool(refunds)], console=True)
    first, second = (api.say(cents)["run_id"] for cents in ("5", "5000"))
    page = visit(api.url, "waiting", java_script_enabled=script)
    page.get_by_role("button", name=button).first.click()
    expect(page.locator(".question").first).to_contain_text(verdict)
    click_where_the_pointer_is(page)
    api.settled(first)
    assert api.run(second)["state"] == "waiting"
    assert refunds == ([5] if button == "Approve" else [])


def test_a_second_click_on_run_it_again_repeats_no_other_call(serve, visit):
    starts = []

    @tool(timeout=0.05)
    def refund(ctx: ToolContext, cents: int) -> str:
        starts.append(cents)
        if starts.count(cents) == 1:
            until(lambda: ctx.cancelled)
            raise ToolError("Gave up")
        return "refunded"

    api = serve(call("refund", cents=5), call("refund", cents=5000), "Done", tools=[refund], console=True)
    first, second = (api.say(cents)["run_id"] for cents in ("5", "5000"))
    page = visit(api.url, "waiting")
    page.get_by_role("button", name="run it again").first.click()
    expect(page.locator(".question").first).to_contain_text("Run again.")
    click_where_the_pointer_is(page)
    api.settled(first)
    assert api.run(second)["state"] == "waiting" and starts == [5, 5000, 5]


def refund_what_is_said(prompt):
    said = last_said(prompt)
    return call("refund", cents=int(said)) if said.isdigit() else "Done"


# Notes what a click on the button would hit, in the moment at which the page changes.
WATCH_THE_BUTTON = """(region) => new MutationObserver(() => {
  const button = [...region.querySelectorAll("button[value=approve]")].at(-1);
  if (!button) return;
  const { x, y } = button.getBoundingClientRect();
  window.takesAClick = document.elementFromPoint(x + 9, y + 9) === button;
}).observe(region, { childList: true })"""


def test_a_card_that_has_just_moved_takes_no_click(serve, visit):
    api = serve(
        call("ask_human", question="Which?"),
        call("refund", cents=5),
        "Ok",
        tools=[refund_tool([])],
        console=True,
    )
    above, _ = (api.say("Hi")["run_id"] for _ in range(2))
    page = visit(api.url, "waiting", viewport={"width": 500, "height": 1200})
    page.get_by_role("button", name="Approve").click(trial=True)
    page.locator("#questions").evaluate(WATCH_THE_BUTTON)
    api.answer(above, "A long answer. " * 20)
    expect(page.locator(".settled")).to_contain_text("Answered.")
    assert page.evaluate("window.takesAClick") is False


def test_a_runs_next_question_takes_no_click_at_first(serve, visit):
    refunds = []
    api = serve(
        call("refund", cents=5), call("refund", cents=5000), tools=[refund_tool(refunds)], console=True
    )
    page = visit(api.url, f"runs/{api.say('Refund')['run_id']}")
    page.locator("#pending").evaluate(WATCH_THE_BUTTON)
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".question")).to_contain_text("5000")
    assert (page.evaluate("window.takesAClick"), refunds) == (False, [5])
