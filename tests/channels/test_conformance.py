"""What every chat channel must do on the way in. It runs for the four built-in ones and the example."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from chat_support import channel_of, echo
from support import until

from bonnie import ConfigError, Destination, Limits
from bonnie.errors import BadRequest, ModelError
from bonnie.store import rejections

POSTING = ("bot_token", "token", "private_key")
VERIFYING = ("signing_secret", "public_key", "secret", "webhook_secret", "webhook_token")


def test_a_message_is_answered_where_it_was_sent(fake, start):
    bot = start(fake)
    sent = fake.say("Is 1 + 1 two?")
    assert sent.status == 200
    assert [(post.target, post.text) for post in fake.wait_for(1)] == [(sent.target, "re: Is 1 + 1 two?")]
    [run] = bot.runs
    assert (run.address, run.owner) == (f"{fake.name}/{sent.target}", f"{fake.name}:{fake.users[0]}")
    assert run.title == "Is 1 + 1 two?"


@pytest.mark.any_platform
def test_the_acknowledgement_waits_for_no_model_and_no_platform(fake, start):
    thinking = threading.Event()
    bot = start(fake, thinking, "done")
    fake.fail("hang")
    assert fake.say("hello").status == 200
    assert [run.state for run in bot.runs] == ["running"]
    thinking.set()


def test_redeliveries_start_nothing_even_at_once_or_after_a_restart(fake, start):
    bot = start(fake)
    message = fake.message("hello")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: fake.deliver(replace(message)).status, range(4))) == {200}
    bot.settle()
    bot.agent.stop()
    bot = start(fake)
    assert fake.deliver(message).status == 200
    bot.settle()
    assert (fake.texts(), bot.model.prompts) == (["re: hello"], [])


@pytest.mark.parametrize("header", [None, "", "é" * 64, "0" * 400, "v0=" + "0" * 64])
def test_a_bad_signature_is_401_and_is_counted(fake, start, header):
    bot = start(fake)
    message = fake.message("hello")
    signed = [name for name in message.headers if "Signature" in name or "Secret" in name]
    headers = {name: header if name in signed else value for name, value in message.headers.items()}
    forged = replace(message, headers={name: value for name, value in headers.items() if value is not None})
    forged.body = forged.body.replace(b"mattermost-webhook-token", b"guess")
    assert fake.deliver(forged).status == 401
    [counted] = bot.read(rejections.counted)
    assert (bot.runs, counted.channel) == ([], fake.name)
    assert f"Check {fake.name.upper()}_" in counted.reason


@pytest.mark.parametrize("fake", ["slack", "discord", "github"], indirect=True)
def test_a_changed_body_is_401(fake, start):
    start(fake)
    message = fake.message("hello")
    assert fake.deliver(replace(message, body=message.body.replace(b"hello", b"jello"))).status == 401


@pytest.mark.parametrize("fake", ["slack", "discord"], indirect=True)
@pytest.mark.parametrize("at", [1_700_000_000, 9_000_000_000])
def test_a_stale_signature_is_401(fake, start, at):
    bot = start(fake)
    assert fake.deliver(fake.webhook(fake.message("hello").body, at=at)).status == 401
    assert "clock" in bot.read(rejections.counted)[0].reason


def test_an_oversized_body_is_413(fake, start):
    start(fake)
    assert fake.deliver(replace(fake.message("hello"), body=b" " * (26 * 2**20))).status == 413


@pytest.mark.parametrize("left_out", [POSTING, VERIFYING])
def test_a_missing_credential_stops_start_up(fake, make_agent, left_out):
    settings = {key: value for key, value in fake.settings.items() if key not in left_out}
    with pytest.raises(ConfigError, match=f"needs {fake.name.upper()}_"):
        make_agent(channels=[channel_of(fake.name, **settings)])


def test_credentials_come_from_a_dot_env_file_unless_the_code_gives_them(fake, start, tmp_path):
    env = fake.env | {f"{fake.name.upper()}_API_URL": "not used"}
    lines = [f'{name}="{value}"'.replace("\n", "\\n") for name, value in env.items()]
    (tmp_path / ".env").write_text("\r\n".join(lines), encoding="utf-8-sig")
    start(fake, channel=dict.fromkeys(set(fake.settings) - {"api_url", "bot_name"}))
    fake.say("hello")
    assert fake.wait_for(1)[0].text == "re: hello"


@pytest.mark.any_platform
def test_receive_only_runs_the_turn_and_posts_nothing(fake, start):
    settings = {key: None for key in POSTING if key in fake.settings} | {"receive_only": True}
    bot = start(fake, channel=settings | ({"username": fake.username} if fake.name == "telegram" else {}))
    assert fake.say("hello").status == 200
    bot.settle()
    assert ([run.response for run in bot.runs], bot.outbox, fake.posts) == (["re: hello"], [], [])
    with pytest.raises(BadRequest, match="only receives"):
        bot.agent.hand_off(Destination(fake.name, fake.place()), "Report.")


@pytest.mark.parametrize(
    "setting", [{"turn_policy": "later"}, {"allow": "U1"}, {"path": "/<x>"}, {"api_url": "x"}]
)
@pytest.mark.any_platform
def test_a_wrong_setting_is_named(fake, make_agent, setting):
    with pytest.raises(ConfigError, match=f"(?i){next(iter(setting))}"):
        make_agent(channels=[channel_of(fake.name, **fake.settings | setting)])


@pytest.mark.any_platform
def test_the_path_is_a_setting(fake, start):
    start(fake, channel={"path": "/hooks/in"})
    assert fake.say("hello").status == 404
    assert fake.deliver(replace(fake.message("hello"), path="/hooks/in")).status == 200


def test_a_shared_conversation_keeps_its_history_and_names_each_speaker(fake, start):
    bot = start(fake)
    target = fake.say("one").target
    fake.wait_for(1)
    fake.say("two", to=target, by=fake.users[1])
    fake.wait_for(2)
    said = [text.partition(",")[0] for text in bot.heard if not text.startswith("[context]")]
    first, second = (f"[speaker] {fake.name}:{user}" for user in fake.users[:2])
    assert said == [first, "one", "re: one", second, "two"]


@pytest.mark.parametrize(("policy", "replies"), [("steer", ["re: two"]), ("queue", ["first", "re: two"])])
@pytest.mark.any_platform
def test_a_message_during_a_turn_follows_the_policy(fake, start, policy, replies):
    thinking = threading.Event()
    bot = start(fake, thinking, "first", echo, channel={"turn_policy": policy})
    target = fake.say("one").target
    until(lambda: bot.model.prompts)
    fake.say("two", to=target)
    thinking.set()
    bot.settle()
    assert [text for text in fake.texts() if "together" not in text] == replies
    assert not getattr(fake, "loading", None)


def test_the_five_controls_reply_in_the_conversation(fake, start):
    bot = start(fake)
    target = fake.conversation()

    def say(text):
        fake.say(text, to=target)
        bot.settle()
        return fake.texts(target)[-1]

    assert all(f"/{name}" in say(" /HELP ") for name in ("new", "cancel", "clear", "compact", "help"))
    assert (say("/clear"), bot.runs) == ("There is no conversation here yet.", [])
    say("secret")
    assert say("/cancel") == "Nothing is running."
    assert say("/compact").startswith("Compacted.")
    assert say("/clear").startswith("Cleared.")
    assert say("/new things") == "re: /new things"
    assert "secret" not in "".join(bot.heard)
    assert say("/new").startswith("A fresh conversation")
    say("hello")
    assert [run.state for run in bot.runs] == ["retired", "completed"]


@pytest.mark.any_platform
def test_cancel_stops_the_turn(fake, start):
    bot = start(fake, threading.Event())
    target = fake.say("think").target
    until(lambda: bot.model.prompts)
    fake.say("/cancel", to=target)
    bot.settle()
    assert fake.texts(target) == ["Cancellation is requested.", "Cancelled."]


@pytest.mark.parametrize("form", ["ids", "names", "function"])
@pytest.mark.any_platform
def test_allow_keeps_others_out(fake, start, form):
    friend = fake.users[1]
    allow = {"ids": [friend], "names": {f"{fake.name}:{friend}"}, "function": lambda who: who.id == friend}
    bot = start(fake, channel={"allow": allow[form]})
    assert fake.say("let me in").status == 200
    fake.say("hello", by=friend)
    bot.settle()
    assert fake.texts() == ["re: hello"]
    assert ["not allowed" in reason for reason in bot.reasons] == [True]
    assert b"let me in" not in bot.saved_bytes()


@pytest.mark.any_platform
def test_an_allow_function_that_raises_acknowledges_nothing(fake, start):
    bot = start(fake, channel={"allow": lambda who: 1 / 0})
    assert fake.say("hello").status == 500
    assert (bot.runs, bot.reasons) == ([], ["The channel's allow function raised ZeroDivisionError."])


@pytest.mark.any_platform
def test_a_full_inbox_refuses_and_the_retry_is_answered(fake, start):
    thinking = threading.Event()
    bot = start(fake, thinking, echo, limits=Limits(inbox=1))
    fake.say("one")
    refused = fake.say("two")
    if fake.name == "discord":  # it never retries
        assert "try again" in fake.private[0][1]
    else:
        assert (refused.status, refused.response.headers["Retry-After"]) == (503, "2")
    thinking.set()
    bot.settle()
    assert fake.deliver(refused).status == 200
    assert fake.wait_for(1, refused.target)[0].text == "re: two"


@pytest.mark.any_platform
def test_a_failure_is_told_without_its_detail(fake, start):
    bot = start(fake, ModelError("db.internal refused the password"))
    fake.say("hello")
    [post] = fake.wait_for(1)
    assert post.text.startswith("Sorry, that failed.") and bot.runs[0].id in post.text
    assert "db.internal" not in post.text


@pytest.mark.parametrize("fake", ["slack", "discord", "telegram", "github"], indirect=True)
def test_a_running_turn_gives_a_sign_of_life(fake, start):
    start(fake, threading.Event())
    sent = fake.say("think")
    signs = fake.until(lambda: fake.activity or [each.channel for each in getattr(fake, "loading", ())])
    assert signs[0] in (sent.target, sent.id)


def test_a_hand_off_starts_work_once_and_people_can_follow_it_up(fake, start):
    bot = start(fake)
    place = Destination(fake.name, fake.place())
    assert len({bot.agent.hand_off(place, "Report.", key="monday").id for _ in range(2)}) == 1
    bot.settle()
    reply = fake.posts[-1]
    assert fake.texts() == ["Report."] * (fake.name == "slack") + ["re: Report."]
    fake.say("more", to=reply.target)
    assert fake.wait_for(2, reply.target)[1].text == "re: more"
    assert len(bot.runs) == 1
    with pytest.raises(BadRequest, match="is not a target"):
        bot.agent.hand_off(Destination(fake.name, "#general/../x"), "Report.")


def test_no_credential_reaches_a_prompt_a_post_the_journal_or_a_log(fake, start, caplog):
    caplog.set_level(logging.DEBUG)
    secrets = [value for key, value in fake.settings.items() if key in POSTING + VERIFYING]
    bot = start(fake, f"It is {secrets[0]}")
    fake.fail("drop")
    fake.fail("error")
    fake.say(f"private words {' '.join(secrets)}")
    bot.settle()
    seen = "".join([*bot.heard, *fake.texts(), caplog.text]).encode() + bot.saved_bytes()
    secrets += [*getattr(fake, "tokens", ()), *getattr(fake, "interactions", ())]
    assert [secret for secret in secrets if secret.strip()[-40:].encode() in seen] == []
    assert "private words" not in caplog.text and "tried again" in caplog.text
