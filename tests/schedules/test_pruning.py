import time
from datetime import UTC, datetime, timedelta

from support import until

from bonnie import Schedule
from bonnie.journal import Journal
from bonnie.operations import erasure
from bonnie.testing import call

LONG_AGO = datetime(2020, 1, 1, 9, tzinfo=UTC)


def test_old_occurrences_go_with_their_runs_and_never_fire_again(scheduled, tmp_path):
    schedule = Schedule("digest", "0 9 * * *", prompt="Write it.", overlap="allow", catch_up="skip")
    api = scheduled([schedule], "One.", "Two.", "Three.", call("ask_human", question="Which team?"))
    for day, (kind, ending) in enumerate(
        [("cron", "completed"), ("external", "completed"), ("cron", "completed"), ("external", "waiting")]
    ):
        api.trigger(id=f"day-{day}", kind=kind, scheduled_at=(LONG_AGO + timedelta(day)).isoformat())
        api.reaches(ending)
    journal = Journal(tmp_path / "journal")

    def history():
        return [each["fire"]["id"] for each in api.ok("/schedules/digest")["history"]]

    assert erasure.prune(journal, time.time() - 3600, dry_run=False).occurrences == 0  # their runs are new
    assert erasure.prune(journal, time.time(), dry_run=True).occurrences == 2
    assert len(history()) == 4
    until(lambda: erasure.prune(journal, time.time(), dry_run=False) and history() == ["day-2", "day-3"])
    again = {"id": "day-1", "kind": "external", "scheduled_at": (LONG_AGO + timedelta(1)).isoformat()}
    assert api.post("/schedules/digest/trigger", again).status_code == 409
    assert len(api.model.prompts) == 4
