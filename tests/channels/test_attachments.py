import gzip

import pytest
from chat_support import WITH_FILES, echo

from bonnie import File
from bonnie.platforms import downloads
from bonnie.testing import call
from bonnie.testing.platforms import Reply

pytestmark = pytest.mark.parametrize("fake", WITH_FILES, indirect=True)

SALES = File("../sales.csv", "text/csv", b"day,total\n1,20\n")


def received(bot):
    """The last message's text and files, as the model got them."""
    bot.settle()
    message = bot.model.prompts[-1].messages[-1]
    return message.text, list(message.files)


def replace_download(fake, reply):
    [path] = fake.downloads
    fake.downloads[path] = reply


@pytest.mark.parametrize("text", ["Sum it", ""])
def test_a_file_reaches_the_model(fake, start, text):
    bot = start(fake)
    fake.say(text, files=[SALES])
    assert received(bot) == (text or "(no text)", [SALES])


@pytest.mark.any_platform
def test_the_download_follows_the_acknowledgement_and_survives_a_restart(fake, start):
    bot = start(fake)
    message = fake.message("Sum it", files=[SALES])
    replace_download(fake, Reply(b"", 503, {"Retry-After": "10"}))
    assert fake.deliver(message).status == 200
    fake.until(lambda: [each for each in fake.calls if each.path in fake.downloads])
    bot.agent.stop()
    replace_download(fake, Reply(SALES.data))
    assert received(start(fake)) == ("Sum it", [SALES])


def test_a_redirect_is_followed_on_the_platforms_own_host(fake, start):
    bot = start(fake)
    message = fake.message("Sum it", files=[SALES])
    replace_download(fake, Reply(b"", 302, {"Location": "/moved"}))
    fake.downloads["/moved"] = Reply(SALES.data)
    fake.deliver(message)
    assert received(bot)[1] == [SALES]


@pytest.mark.parametrize(
    "form", ["{other}/x", "{own}@{other_host}/x", "{other}\\@{own_host}/x", "//{other_host}/x"]
)
def test_a_redirect_to_another_host_is_not_followed(fake, start, make_fake, form):
    bot, other = start(fake), make_fake("telegram")
    places = {"own": fake.url, "other": other.url, "own_host": fake.url[7:], "other_host": other.url[7:]}
    message = fake.message("Sum it", files=[SALES])
    replace_download(fake, Reply(b"", 302, {"Location": form.format(**places)}))
    fake.deliver(message)
    text, files = received(bot)
    assert ("own hosts" in text, files, other.calls) == (True, [], [])


@pytest.mark.parametrize(
    ("reply", "note"),
    [
        (Reply(b"x" * 2000), "too large"),
        (Reply(gzip.compress(b"x" * 10**6), headers={"Content-Encoding": "gzip"}), "too large"),
        (Reply(b"", 404), "answered 404"),
        (Reply(b"", 302, {"Location": "http://["}), "own hosts"),
    ],
)
def test_a_file_that_cannot_be_had_becomes_a_note(fake, start, monkeypatch, reply, note):
    monkeypatch.setattr(downloads, "MAX_FILE_BYTES", 1500)
    bot = start(fake)
    message = fake.message("Sum it", files=[SALES])
    replace_download(fake, reply)
    fake.deliver(message)
    text, files = received(bot)
    assert text.startswith("Sum it\n\n[attachment] ../sales.csv") and note in text and files == []


def test_a_file_said_to_be_too_large_is_not_requested(fake, start, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_FILE_BYTES", 5)
    bot = start(fake)
    fake.say("Sum it", files=[SALES])
    assert "too large" in received(bot)[0]
    assert not any(each.path in fake.downloads for each in fake.calls)


def test_a_file_can_answer_a_question(fake, start):
    bot = start(fake, call("ask_human", question="Send the figures."), echo)
    target = fake.say("Sum them").target
    bot.settle()
    fake.say("", to=target, files=[SALES])
    assert received(bot)[1] == [SALES]
    assert len(bot.model.prompts) == 2
