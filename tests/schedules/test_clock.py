import hashlib
import threading
import time
from datetime import timedelta

import pytest
from schedule_support import moment
from support import until

from bonnie import ConfigError, Schedule


def digest(cron="0 9 * * *", **options):
    return [Schedule("digest", cron, **{"prompt": "Report."} | options)]


def walk(api, hours):
    for _ in range(hours * 4):
        api.move(api.now + timedelta(minutes=15))


def test_it_fires_once_at_its_local_time_with_the_documented_ids(scheduled):
    def derived(name):
        return "schedule-" + hashlib.sha256(f"{name}\0002030-01-01T03:30:00Z".encode()).hexdigest()[:32]

    api = scheduled(digest(time_zone="Asia/Kolkata"))
    api.move("2030-01-01T03:29:59.9Z")
    assert api.times() == []
    for second in ("00", "00.5", "01", "59"):
        api.move(f"2030-01-01T03:30:{second}Z")
    occurrence = api.reaches("completed")
    assert api.times() == ["2030-01-01T03:30:00Z"]
    assert (occurrence["fire"]["id"], occurrence["fire"]["kind"]) == (derived("digest"), "cron")
    assert occurrence["work"][0]["receipt"]["run_id"] == derived(derived("digest") + "/default")
    assert len(api.model.prompts) == 1


@pytest.mark.parametrize(
    ("zone", "cron", "start", "fired"),
    [
        ("Europe/London", "30 1 * * *", "2030-03-30T23:00Z", ["2030-03-31T01:00"]),
        ("Europe/London", "30 1 * * *", "2030-10-26T23:00Z", ["2030-10-27T00:30"]),
        ("Europe/London", "0,30 1,2 * * *", "2030-03-30T23:00Z", ["2030-03-31T01:00", "2030-03-31T01:30"]),
        ("America/New_York", "30 2 * * *", "2030-03-10T05:00Z", ["2030-03-10T07:00"]),
        ("America/New_York", "30 1 * * *", "2030-11-03T04:00Z", ["2030-11-03T05:30"]),
        ("America/Santiago", "0 0 * * *", "2030-09-08T02:00Z", ["2030-09-08T04:00"]),
        ("America/Santiago", "30 23 * * *", "2030-04-07T01:00Z", ["2030-04-07T02:30"]),
        ("Australia/Lord_Howe", "15 2 * * *", "2030-10-05T14:00Z", ["2030-10-05T15:30"]),
        ("Australia/Lord_Howe", "45 1 * * *", "2030-04-06T13:00Z", ["2030-04-06T14:45"]),
        ("Australia/Lord_Howe", "0 */4 * * *", "2030-10-05T14:00Z", ["2030-10-05T17:00"]),
        ("Europe/London", "0 * * * *", "2030-10-26T23:00Z", [f"2030-10-27T0{hour}:00" for hour in range(4)]),
    ],
)
def test_daylight_saving(scheduled, zone, cron, start, fired):
    api = scheduled(digest(cron, time_zone=zone, overlap="allow"), now=start)
    walk(api, hours=4)
    assert api.times() == [f"{each}:00Z" for each in fired]


@pytest.mark.parametrize("catch_up", ["skip", "latest"])
def test_a_restart_inside_the_repeated_hour_does_not_fire_again(scheduled, catch_up):
    schedules = digest("30 1 * * *", time_zone="Europe/London", catch_up=catch_up)
    first = scheduled(schedules, now="2030-10-27T00:00Z")
    walk(first, hours=1)
    first.agent.stop()
    second = scheduled(schedules, now="2030-10-27T01:15Z")
    walk(second, hours=2)
    assert second.times() == ["2030-10-27T00:30:00Z"]


def test_a_clock_set_back_doubles_nothing(scheduled):
    api = scheduled(digest(catch_up="latest", overlap="allow"))
    for now in ("01T09:00", "01T08:00", "01T09:00", "01T08:59", "01T11:00", "02T09:00"):
        api.move(f"2030-01-{now}Z")
    assert api.times() == ["2030-01-01T09:00:00Z", "2030-01-02T09:00:00Z"]


def test_the_tick_goes_on_when_the_machines_wall_time_falls_back(scheduled, monkeypatch):
    api = scheduled(digest("* * * * *", prompt=None, run=lambda: None))
    try:
        for count, zone in enumerate(["AHEAD-14", "BEHIND+11", "BEHIND+12"], 1):
            monkeypatch.setenv("TZ", zone)
            time.tzset()
            api.now += timedelta(minutes=1)  # and no `move`, which would do the tick's work
            until(lambda count=count: len(api.times()) == count)
            api.reaches("completed")
    finally:
        monkeypatch.delenv("TZ")
        time.tzset()


def test_a_clock_that_was_years_ahead_for_a_moment_stalls_nothing(scheduled, caplog):
    api = scheduled(digest())
    for now in ("2035-06-01T12:00Z", "2030-01-01T08:00Z", "2030-01-01T09:00Z"):
        api.move(now)
    assert api.times() == ["2030-01-01T09:00:00Z"]
    assert "schedule=digest time=2035-06-01T09:00:00Z state=missed" in caplog.text


@pytest.mark.parametrize("by_restart", [True, False])
@pytest.mark.parametrize(("catch_up", "days"), [("skip", ["01"]), ("latest", ["01", "04"])])
def test_catch_up(scheduled, by_restart, catch_up, days):
    api = scheduled(digest(catch_up=catch_up))
    api.move("2030-01-01T09:00Z")
    api.reaches("completed")
    if by_restart:
        api.agent.stop()
        api = scheduled(digest(catch_up=catch_up), now="2030-01-04T15:00Z")
    api.move("2030-01-04T15:00:01Z")
    assert api.times() == [f"2030-01-{day}T09:00:00Z" for day in days]
    api.reaches("completed")


def test_a_firing_dated_years_ahead_does_not_end_catching_up(scheduled):
    api = scheduled(digest(catch_up="latest", overlap="allow"))
    for now in ("2030-01-01T09:00Z", "2035-06-01T12:00Z", "2030-01-01T10:00Z", "2030-01-04T15:00Z"):
        api.move(now)
    assert [each[:10] for each in api.times()] == ["2030-01-01", "2030-01-04", "2035-06-01"]


def test_catch_up_needs_earlier_cron_history(scheduled):
    first = scheduled(digest(catch_up="latest"))
    first.trigger(id="by-hand")
    first.agent.stop()
    second = scheduled(digest(catch_up="latest"), now="2030-01-04T15:00Z")
    assert [each["fire"]["id"] for each in second.occurrences()] == ["by-hand"]


@pytest.mark.parametrize(("back_at", "times"), [("09:00:59", ["2030-01-01T09:00:00Z"]), ("09:01:00", [])])
def test_a_restart_across_its_minute_still_fires(scheduled, back_at, times):
    scheduled(digest(), now="2030-01-01T08:59:55Z").agent.stop()
    assert scheduled(digest(), now=f"2030-01-01T{back_at}Z").times() == times


def test_a_new_schedule_is_owed_nothing_from_before_it_existed(scheduled):
    scheduled(digest(), now="2030-01-01T09:00:10Z").agent.stop()
    assert scheduled(digest(), now="2030-01-01T09:00:20Z").times() == []


def test_a_slow_callback_delays_no_other_schedule_and_is_called_once_a_firing(scheduled):
    release, calls = threading.Event(), []

    def slow(fire):
        calls.append(fire.scheduled_at)
        release.wait(60)

    api = scheduled([Schedule("slow", "* * * * *", run=slow, overlap="allow"), *digest("50 0 * * *")])
    try:
        for minute in range(31, 51):
            api.move(f"2030-01-01T00:{minute}Z")
        api.reaches("completed")
        until(lambda: len(calls) == 16)
        assert [each["state"] for each in api.occurrences("slow")] == ["running"] * 16 + ["pending"] * 4
    finally:
        release.set()
    until(lambda: [each["state"] for each in api.occurrences("slow")] == ["completed"] * 20)
    assert sorted(calls) == [moment(f"2030-01-01T00:{minute}Z") for minute in range(31, 51)]


@pytest.mark.parametrize(
    ("variables", "fires"),
    [
        ({}, True),
        ({"BONNIE_DEV_ROOT": "."}, False),
        ({"BONNIE_DEV_ROOT": ".", "BONNIE_DEV_SCHEDULE_CLOCK": "1"}, True),
        ({"BONNIE_SCHEDULE_CLOCK": "Off"}, False),
    ],
)
def test_the_clock_can_be_off_and_triggers_still_run(scheduled, monkeypatch, variables, fires):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    api = scheduled(digest(overlap="allow"))
    api.move("2030-01-01T09:00Z")
    assert len(api.times()) == fires
    api.trigger()
    assert api.reaches("completed")["fire"]["kind"] == "manual"


def test_an_unknown_clock_setting_is_refused(make_agent, monkeypatch):
    monkeypatch.setenv("BONNIE_SCHEDULE_CLOCK", "never")
    with pytest.raises(ConfigError, match="Use on or off"):
        make_agent(schedules=digest())


def test_a_call_in_a_script_keeps_no_clock(make_agent):
    agent = make_agent("Hello.", schedules=digest("* * * * *"))
    looks = []
    agent._mount_context.clock.now = lambda: looks.append(1)
    assert agent.at("desk").send("Hi").response == "Hello."
    assert looks == []


def test_a_real_clock_fires_once_under_three_workers(gunicorn, tmp_path):
    source = """
        import os
        from bonnie import Bonnie, Dispatch, Schedule

        def prepare(fire):
            with open("fired", "a") as log:
                print(fire.id, os.getpid(), file=log)
            return [Dispatch("Report.")]

        app = Bonnie(model="demo", schedules=[Schedule("digest", "* * * * *", prepare=prepare)]).create_app()
    """
    server = gunicorn(source, "-w", "3", "--threads", "4")
    api = server.start()

    def completed():
        history = api.ok("/schedules/digest")["history"]
        return history and history[0]["state"] == "completed" and history[0]

    first = until(lambda: threading.Event().wait(0.5) or completed(), 120)
    assert server.log.count("Booting worker") == 3
    assert first["fire"]["scheduled_at"].endswith(":00Z")
    fired = [line.split() for line in (tmp_path / "fired").read_text().splitlines()]
    assert [int(pid) for fire_id, pid in fired if fire_id == first["fire"]["id"]] == server.owner_pids()
    assert [role for role, _ in api.history(first["work"][0]["receipt"]["run_id"])] == ["user", "assistant"]
