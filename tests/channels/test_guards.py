"""Guards on every chat channel."""

import pytest
from chat_support import WITH_BUTTONS, refund_tool
from guard_support import CARD, MAIL, NO_CARDS, Messages, Replies, leaks

from bonnie import Declined, Destination, RateLimit


def test_a_declined_message_gets_one_reply_and_no_later_turn_reads_it(fake, start):
    bot = start(fake, guards=[Messages()])
    declined = fake.deliver(fake.say(f"Pay with {CARD}"))
    bot.settle()
    fake.say(f"Then write to {MAIL}", to=declined.target)
    bot.settle()
    assert fake.texts() == [NO_CARDS, "re: Then write to (mail)"]
    assert leaks(bot.agent) == [] and CARD not in str(bot.heard)
    assert bot.reasons == ["The guard Messages declined it."]
    assert not getattr(fake, "loading", None)


def test_a_typed_answer_is_checked_and_a_bare_verdict_is_not_counted(fake, start):
    bot = start(fake, tools=[refund_tool(done := [])], guards=[Messages(), RateLimit(2, per=600)])
    target = fake.say("refund 7").target
    for text in (f"reject: it is {CARD}", "/help", "approve", "Thanks", "And again"):
        bot.settle()
        fake.say(text, to=target)
    bot.settle()
    assert (len(done), leaks(bot.agent)) == (1, []) and NO_CARDS in fake.texts()
    assert fake.texts()[-2] == "re: Thanks" and "too quickly" in fake.texts()[-1]


@pytest.mark.parametrize("fake", WITH_BUTTONS, indirect=True)
def test_a_button_works_for_someone_over_their_limit(fake, start):
    bot = start(fake, tools=[refund_tool(done := [])], guards=[RateLimit(1, per=600)])
    fake.say("refund 7")
    [question] = fake.wait_for(1)
    bot.settle()
    fake.press(question, "Approve")
    bot.settle()
    assert len(done) == 1


def test_a_reply_is_posted_as_the_guard_left_it(fake, start):
    bot = start(fake, f"Write to {MAIL}", guards=[Replies()])
    fake.say("Who?")
    bot.settle()
    assert fake.texts() == ["Write to (mail)"]


def test_a_hand_off_is_checked(fake, start):
    bot = start(fake, guards=[Messages()])
    place = Destination(fake.name, fake.place(), installation_id=getattr(fake, "installation_id", None))
    with pytest.raises(Declined, match=NO_CARDS):
        bot.agent.hand_off(place, CARD)
    bot.agent.hand_off(place, f"Tell {MAIL}", context=[CARD])
    bot.settle()
    assert (fake.texts()[-1], leaks(bot.agent)) == ("re: Tell (mail)", [])
