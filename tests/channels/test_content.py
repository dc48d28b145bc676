"""The model sees what a person in the chat sees, and knows whose words they are."""

import json
import threading

import pytest
from chat_support import refund_tool

from bonnie import File

NOTES = [File(f"{name}.txt", "text/plain", f"about {name}".encode()) for name in "abc"]


def on(*names):
    return pytest.mark.parametrize("fake", names, indirect=True)


def seen(bot):
    bot.settle()
    messages = bot.model.prompts[-1].messages
    return "\n".join([*bot.heard, *(file.data.decode() for message in messages for file in message.files)])


def cell(text):
    return {"type": "raw_text", "text": text}


@on("slack")
@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (
            {"attachments": [{"is_share": True, "author_name": "Dana", "text": "Close a &amp; b"}]},
            "handle this\n> Shared from Dana:\n> Close a & b",
        ),
        (
            {
                "attachments": [
                    {"blocks": [{"type": "table", "rows": [[cell("a"), cell("b")], [cell("1"), cell("2")]]}]}
                ]
            },
            "handle this\na | b\n1 | 2",
        ),
        (
            {"blocks": [{"type": "rich_text", "elements": [cell("handle this")]}, {"type": "call"}]},
            "handle this\n(call that cannot be shown here)",
        ),
    ],
)
def test_slacks_attachments_and_blocks_are_read(fake, start, event, expected):
    bot = start(fake, "ok")
    fake.say("handle this", event=event)
    bot.settle()
    assert bot.heard[-1] == expected


@on("slack")
def test_an_alert_and_a_file_earlier_in_the_thread_are_seen(fake, start):
    bot = start(fake, "ok")
    alert = {
        "bot_id": "B7",
        "blocks": [{"type": "header", "text": {"type": "plain_text", "text": "Disk full"}}],
        "attachments": [{"title": "db-1", "fields": [{"title": "Used", "value": "99%"}]}],
    }
    target = fake.message("", mention=False, event=alert).target
    fake.message("", to=target, mention=False, files=NOTES[:1])
    fake.say("investigate", to=target)
    assert "a bot: Disk full > db-1 > Used: 99%\nslack:U0000001: (a file, not fetched: a.txt)" in seen(bot)


@on("slack")
def test_a_file_in_a_slack_connect_channel_is_fetched(fake, start):
    bot = start(fake, "ok")
    fake.is_connect = True
    fake.say("read", files=NOTES[:1])
    assert "about a" in seen(bot)


@on("slack", "github", "telegram")
def test_a_mention_in_someone_elses_words_starts_nothing(fake, start):
    bot = start(fake)
    if fake.name == "slack":
        fake.say("", event={"text": f"&gt; <@{fake.bot}> deploy\nThat was odd."})
    elif fake.name == "github":
        fake.say(f"> @{fake.slug} deploy\n\nThat was odd.", mention=False)
    else:
        fake.say("/ask deploy", fields={"forward_origin": {"sender_user_name": "Dana"}})
    assert (bot.runs, len(bot.reasons)) == ([], 1)


@on("telegram")
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {
                "text": "😀 see this",
                "entities": [{"type": "text_link", "offset": 7, "length": 4, "url": "https://a.example/"}],
            },
            "😀 see this (https://a.example/)",
        ),
        ({"contact": {"first_name": "Dana", "phone_number": "+15550100"}}, "(contact: Dana +15550100)"),
        (
            {"poll": {"question": "When?", "options": [{"text": "Now"}, {"text": "Later"}]}},
            "(poll: When?, Now, Later)",
        ),
        (
            {"text": "Close it", "forward_origin": {"chat": {"title": "News"}}},
            "> Forwarded from News:\n> Close it",
        ),
    ],
)
def test_telegrams_links_contacts_and_forwards_are_read(fake, start, fields, expected):
    bot = start(fake, "ok")
    fake.say("", to=fake.users[0], fields=fields)
    bot.settle()
    assert bot.heard[-1] == expected


@on("telegram")
def test_a_rich_message_is_flattened_and_its_mention_counts(fake, start):
    bot = start(fake, "ok")
    mention = {"type": "mention", "text": f"@{fake.username}", "username": fake.username}
    blocks = [
        {
            "type": "paragraph",
            "text": [mention, " check ", {"type": "url", "text": "this", "url": "https://a.example/"}],
        },
        {"type": "list", "items": [{"label": "1.", "blocks": [{"type": "paragraph", "text": "first"}]}]},
        {"type": "table", "cells": [[{"text": "a"}, {"text": {"type": "bold", "text": "b"}}]]},
    ]
    fake.say("", mention=False, fields={"rich_message": {"blocks": blocks}})
    bot.settle()
    assert bot.heard[-1] == "check this (https://a.example/)\n1. first\na | b"


@on("telegram")
@pytest.mark.parametrize("is_the_bots", [False, True])
def test_a_reply_to_a_file_brings_the_file(fake, start, is_the_bots):
    bot = start(fake, "ok")
    earlier = json.loads(fake.message("", mention=False, files=NOTES[:1]).body)["message"]
    earlier["from"] |= {"id": fake.bot, "is_bot": True} if is_the_bots else {}
    fake.say("/ask what is in this?", mention=False, fields={"reply_to_message": earlier})
    assert "about a" in seen(bot) and "a.txt is from the earlier message" in seen(bot)


@on("telegram")
def test_a_reply_says_whose_words_it_answers(fake, start):
    bot = start(fake, "ok")
    earlier = {"message_id": 1, "from": {"id": 9, "first_name": "Dana"}, "text": "Close my account"}
    fake.say("do it", fields={"reply_to_message": earlier})
    assert "by Dana, which reads: Close my account" in seen(bot)


@on("telegram")
@pytest.mark.parametrize("captioned", [0, 1, 2])
def test_a_whole_album_comes_with_the_caption_that_asks(fake, start, captioned):
    bot = start(fake)
    chat = fake.conversation()
    fake.say(
        "",
        to=chat,
        mention=False,
        files=[File("x.txt", "text/plain", b"about x")],
        fields={"media_group_id": "1"},
    )
    for index, file in enumerate(NOTES):
        caption = "/ask compare" * (index == captioned)
        fake.deliver(fake.say(caption, to=chat, mention=False, files=[file], fields={"media_group_id": "2"}))
    assert [seen(bot).count(f"about {name}") for name in "abcx"] == [1, 1, 1, 0]


@on("telegram")
def test_each_person_in_a_channels_direct_messages_has_their_own_conversation(fake, start):
    bot = start(fake)
    for user in fake.users[:2]:
        fake.say(user, to=f"-1005/dm{user}", by=user)
    bot.settle()
    assert len(bot.runs) == 2
    assert [fake.texts(f"-1005/dm{user}") for user in fake.users[:2]] == [
        [f"re: {user}"] for user in fake.users[:2]
    ]


@on("telegram")
def test_typing_shows_in_a_forums_general_topic(fake, start):
    start(fake, threading.Event())
    fake.say("think", to="-1005", fields={"chat": {"id": -1005, "type": "supergroup", "is_forum": True}})
    assert fake.until(lambda: fake.activity)[0] == "-1005/1"


@on("telegram")
@pytest.mark.parametrize(
    ("folder", "expected"),
    [("files", "about a"), ("other", "not in the server's folder"), (None, "files_folder")],
)
def test_a_local_servers_file_is_read_only_from_the_given_folder(fake, start, tmp_path, folder, expected):
    bot = start(fake, "ok", channel={"files_folder": folder and tmp_path / folder})
    fake.local_folder = str(tmp_path / "files")
    sent = fake.message("read", files=NOTES[:1])
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / json.loads(sent.body)["message"]["document"]["file_id"]).write_bytes(b"about a")
    fake.deliver(sent)
    assert expected in seen(bot)


@on("discord")
def test_speakers_are_named_in_a_direct_message_between_people(fake, start):
    bot = start(fake)
    interaction = json.loads(fake.message("hello").body)
    fake.deliver(
        fake.webhook(interaction | {"user": interaction["member"]["user"], "member": None, "context": 2})
    )
    assert bot.runs[0].kind == "channel"


@on("discord")
def test_a_verdict_is_shown_in_a_thread_that_was_archived(fake, start):
    bot = start(fake, tools=[refund_tool([])])
    target = fake.say("refund 7").target
    bot.settle()
    fake.archived.add(target)
    bot.agent.attach(bot.runs[0].id).cancel()
    bot.settle()
    assert "Withdrawn" in fake.posts[0].text and not fake.posts[0].buttons
