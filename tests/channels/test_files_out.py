"""What a turn says and attaches on its way reaches the chat: once, and in order."""

from functools import partial

import pytest
from chat_support import NAMES, REPEAT, WITH_FILES, channel_of, crashing_bot, fake_of
from ops_support import traced

from bonnie import Bonnie, Declined, File, Guard, ToolContext, tool
from bonnie.errors import ModelError
from bonnie.testing import ScriptedModel, call, sweep

TABLE = File("orders.csv", "text/csv", "name,note\n@ada,``` é\n".encode())
CHART = File("chart.png", "image/png", b"\x89PNG\r\n\0\xff" * 50)


@tool(on_crash="retry")
def export(ctx: ToolContext) -> str:
    ctx.attach(TABLE)
    ctx.attach(CHART)
    return "attached"


def look() -> str:
    return "seen"


@tool(approval=True)
def publish() -> str:
    return "published"


def test_files_follow_the_reply(fake, start):
    bot = start(fake, call("export"), "Here you are.", "Nothing more.", tools=[export])
    target = fake.say("export").target
    bot.settle()
    reply, table, chart = fake.posted(target)
    assert reply.text.startswith("Here you are.") and (fake.name == "mattermost" or not fake.pings)
    if fake.name in WITH_FILES:
        assert (table.files, chart.files) == ([TABLE], [CHART])
    else:
        assert f"````\n{TABLE.data.decode()}````" in table.text.replace("\u200b", "")
        assert "`chart.png` (400 bytes) cannot be attached" in chart.text
    fake.say("thanks", to=target)
    bot.settle()
    assert len(fake.posts) == 4 and "The file chart.png to" in str(traced("--journal", "journal"))


def test_the_files_of_a_declined_reply_are_not_sent(make_fake, start):
    class Strict(Guard):
        def on_reply(self, run, principal, text):
            if text == "Everyone's orders.":
                raise Declined("I cannot share that.")

    bot = start(
        slack := make_fake("slack"), call("export"), "Everyone's orders.", tools=[export], guards=[Strict()]
    )
    slack.say("export")
    bot.settle()
    assert (slack.texts(), bot.runs[0].view().files) == (["I cannot share that."], ())


@pytest.mark.parametrize("fake", WITH_FILES, indirect=True)
def test_files_come_once_and_ahead_of_a_question(fake, start):
    bot = start(fake, call("export"), call("publish"), "Published.", tools=[export, publish])
    fake.say("export")
    bot.settle()
    fake.press(fake.posts[2], "Approve")
    bot.settle()
    assert [post.files for post in fake.posts] == [[TABLE], [CHART], [], []]
    assert not getattr(fake, "loading", None)


@pytest.mark.parametrize("fake", WITH_FILES, indirect=True)
@pytest.mark.parametrize("fault", ["error", "refuse"])
def test_an_upload_is_tried_again_or_its_refusal_is_told(fake, start, fault, monkeypatch):
    land = fake.land

    def fail_after_the_reply(post):
        if not fake.posts:
            fake.fail(
                fault, times=2 if (fake.name, fault) == ("discord", "refuse") else 1
            )  # it has two routes
        return land(post)

    monkeypatch.setattr(fake, "land", fail_after_the_reply)
    bot = start(fake, call("export"), "Here.", tools=[export])
    fake.say("export")
    bot.settle()
    _, table, chart = fake.posts
    assert table.files == [TABLE] if fault == "error" else "could not be uploaded" in table.text
    assert chart.files == [CHART]


def test_a_file_over_the_platforms_limit_is_refused_to_the_tool(make_fake, start):
    def large(ctx: ToolContext) -> None:
        ctx.attach(File("large.bin", "", bytes(10 * 2**20 + 1)))

    start(discord := make_fake("discord"), call("large"), lambda p: p.messages[-1].text, tools=[large])
    discord.say("export")
    assert "the limit is 10,485,760" in discord.wait_for()[0].text


FRIDAY = "Your parcel arrives on Friday."


@pytest.mark.parametrize(
    ("ending", "posted"),
    [
        ("", [f"{FRIDAY}\n\nIt is insured."]),
        ("It is insured.", [f"{FRIDAY}\n\nIt is insured."]),
        ("Anything else?", [f"{FRIDAY}\n\nIt is insured.\n\nAnything else?"]),
        (ModelError("down"), [f"{FRIDAY}\n\nIt is insured.", "Sorry, that failed."]),
    ],
)
def test_text_beside_a_call_is_posted(fake, start, ending, posted):
    bot = start(fake, [FRIDAY, call("look")], ["It is insured.", call("look")], ending, tools=[look])
    fake.say("where is it?")
    bot.settle()
    assert [text.split("\n\n<!--")[0].split(" An action")[0] for text in fake.texts()] == posted


def test_text_beside_a_call_comes_ahead_of_the_question_and_not_again(fake, start):
    script = [FRIDAY, call("look")], ["One moment.", call("look"), call("publish")], "Published."
    bot = start(fake, *script, tools=[look, publish])
    target = fake.say("where is it?").target
    bot.settle()
    assert fake.texts()[0].startswith(f"{FRIDAY}\n\nOne moment.\n\n")
    fake.say("approve", to=target)
    bot.settle()
    assert fake.texts()[-1].startswith("Published.") and "".join(fake.texts()).count(FRIDAY) == 1


def test_a_caller_gets_the_text_beside_a_call_if_no_other_follows(make_agent):
    desk = make_agent(model=ScriptedModel([FRIDAY, call("look")], ""), tools=[look]).at("a")
    assert desk.send("where is it?").response == desk.get().response == FRIDAY


def exporting_bot(journal, platform, **settings):
    crashing_bot(journal, platform, **settings)  # for its short waits

    @tool(on_crash="retry")
    def export(ctx: ToolContext) -> None:
        ctx.attach(TABLE)

    model = ScriptedModel(lambda p: "Here." if p.messages[-1].role == "tool" else [FRIDAY, call("export")])
    return Bonnie(journal=journal, model=model, tools=[export], channels=[channel_of(platform, **settings)])


@pytest.mark.parametrize("name", NAMES[:4])
def test_a_file_survives_a_kill_at_each_commit(name):
    def scenario(server):
        with fake_of(name, rate=None) as fake:
            server.start(**fake.settings)
            fake.connect(server).say("export")
            server.settle()
            # Only a marked post may be a second copy.
            *replies, table = [post for post in fake.posts if REPEAT not in post.text] or [None]
            assert len(replies) <= 1 and f"{FRIDAY}\n\nHere." in fake.texts()[0]
            assert fake.posts[-1].files == [TABLE] if name in WITH_FILES else "name,note" in table.text

    sweep(partial(exporting_bot, platform=name), scenario)
