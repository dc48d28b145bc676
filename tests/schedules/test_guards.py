from guard_support import CARD, MAIL, Messages, leaks, traced

from bonnie import Dispatch, Schedule
from bonnie.testing import last_said


def test_a_declined_dispatch_is_left_out_and_the_others_run(scheduled):
    batches = [[Dispatch(CARD, key="a"), Dispatch(f"Tell {MAIL}", key="b")], [Dispatch(CARD, key="a")]]
    api = scheduled(
        [Schedule("digest", "0 9 * * *", prepare=lambda fire: batches.pop(0))], last_said, guards=[Messages()]
    )
    api.trigger()
    assert [work["result"]["Response"] for work in api.reaches("completed")["work"]] == ["Tell (mail)"]
    api.trigger()
    assert api.reaches("skipped")["error"] == "A guard declined its work."
    assert leaks(api.agent) == [] and [stage for stage, _ in traced(api.agent)].count("declined") == 2
