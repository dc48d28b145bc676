"""Work that code starts in a conversation that is there already."""

import threading

import pytest
from chat_support import echo
from support import until

from bonnie import Destination, Schedule, Subagent, ToolContext
from bonnie.errors import JournalUnavailable
from bonnie.journal import Journal
from bonnie.testing import call

on_slack = pytest.mark.parametrize("fake", ["slack"], indirect=True)


@pytest.fixture
def places():
    return []


@pytest.fixture
def where(places):
    def where(ctx: ToolContext) -> str:
        places.append(ctx.destination)
        return "noted"

    return where


@pytest.mark.parametrize("in_subagent", [False, True])
def test_a_hand_off_to_a_tool_s_destination_carries_its_conversation_on(
    fake, start, where, places, in_subagent
):
    if in_subagent:
        clerk = Subagent("clerk", instructions="Go.", tools=[where])
        bot = start(fake, call("delegate", agent="clerk", task="Note"), call("where"), echo, tools=[clerk])
    else:
        bot = start(fake, call("where"), echo, tools=[where])
    target = fake.say("Tell me when it ships").target
    bot.settle()
    assert bot.agent.hand_off(places[0], "It shipped").id == bot.runs[0].id
    bot.settle()
    assert fake.texts(target) == fake.texts() and fake.texts()[1:] == ["re: It shipped"]
    assert "Tell me when it ships" in bot.heard


@on_slack
def test_a_journal_that_cannot_be_read_after_a_call_s_start_fails_no_turn(fake, start, where, monkeypatch):
    def read(journal, usual=Journal.read):
        if threading.current_thread().name == "bonnie-turn":
            raise JournalUnavailable("The database is away.")
        return usual(journal)

    monkeypatch.setattr(Journal, "read", read)
    bot = start(fake, call("where"), "Done", tools=[where])
    fake.say("Note it")
    bot.settle()
    assert fake.texts() == ["Done"]


@on_slack
def test_the_destination_is_the_run_s_thread_whoever_began_the_turn(fake, start, where, places):
    bot = start(
        fake, lambda prompt: "Done" if prompt.messages[-1].role == "tool" else call("where"), tools=[where]
    )
    run = bot.agent.hand_off(Destination("slack", "C001"), "Open a thread")
    bot.settle()
    bot.agent.attach(run.id).send("From outside")
    bot.agent.at("desk").send("In no chat")
    assert places[1:] == [Destination("slack", fake.posts[1].target), None]
    assert bot.agent.hand_off(places[0], "It may have been read before the thread was there").id == run.id


@on_slack
def test_a_thread_in_a_direct_message_stays_part_of_that_conversation(fake, start, where, places):
    bot = start(fake, call("where"), echo, tools=[where])
    target = fake.say("hello", to=f"D001/{fake.ts()}").target
    bot.settle()
    bot.agent.hand_off(places[0], "again")
    bot.settle()
    assert fake.texts(target)[1:] == ["re: again"] and len(bot.runs) == 1


@on_slack
def test_a_schedule_reports_in_a_thread_and_the_model_reads_what_was_there(fake, start):
    thread = fake.message("The database is down", mention=False).target
    watch = Schedule("watch", "0 9 * * *", prompt="Any news?", destination=Destination("slack", thread))
    bot = start(fake, schedules=[watch], trigger_authorizer=lambda principal, name: True)
    bot.app.debug = True  # opens the API to this machine
    assert bot.post("/bonnie/v1/schedules/watch/trigger", json={"id": "1"}).status_code < 300
    until(fake.texts)
    bot.settle()
    assert [post.target for post in fake.posts] == [thread] and "The database is down" in "".join(bot.heard)
    fake.say("thanks", to=thread, mention=False)
    bot.settle()
    assert fake.texts(thread)[-1] == "re: thanks" and len(bot.runs) == 1
