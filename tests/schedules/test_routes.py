import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from broker_support import nats_server
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from schedule_support import run_of
from support import until

from bonnie import Dispatch, NatsApi, Principal, Schedule, allow_anonymous, owner_only
from bonnie.cli import main
from bonnie.errors import BadRequest
from bonnie.testing import call, last_said
from bonnie.views.api.schedule_shapes import TriggerBody

DIGEST = Schedule("digest", "30 7 * * 1", prompt="Report.")
AUDIT = Schedule(
    "audit é", "0  9 * * *", time_zone="Asia/Tokyo", revision="3", catch_up="latest", overlap="allow", run=id
)
TRIGGER = "/schedules/digest/trigger"


def by_name(request):
    return Principal("test", "user", request.headers["Authorization"].split()[1])


def test_definitions_are_listed_by_name(scheduled):
    assert scheduled([DIGEST, AUDIT]).ok("/schedules") == [
        {
            "name": "audit é",
            "cron": "0 9 * * *",
            "time_zone": "Asia/Tokyo",
            "revision": "3",
            "destination": {},
            "catch_up": "latest",
            "overlap": "allow",
        },
        {"name": "digest", "cron": "30 7 * * 1", "destination": {}},
    ]


def test_the_reply_precedes_the_work_and_a_repeat_returns_what_was_saved(scheduled):
    api = scheduled([DIGEST])
    assert api.trigger(id="x1", scheduled_at="2026-01-05T08:30:00+01:00") == {
        "fire": {"name": "digest", "id": "x1", "scheduled_at": "2026-01-05T07:30:00Z", "kind": "manual"},
        "state": "pending",
        "prepared": False,
    }
    saved = api.reaches("completed")
    assert api.trigger(id="x1") == api.trigger(id="x1", scheduled_at="2026-01-05T07:30:00Z") == saved
    run_id, turn_id = run_of(saved), api.run(run_of(saved))["turn_id"]
    usage = {"input_tokens": 10, "output_tokens": 5}
    result = {"ID": run_id, "TurnID": turn_id, "State": "completed", "Response": "The report."}
    assert saved["work"] == [
        {
            "dispatch": {"key": "default", "input": {"text": ""}, "destination": {}},
            "receipt": {"dispatch_id": run_id, "run_id": run_id, "address": ""},
            "reserved": True,
            "result": result | {"Suspend": None, "Usage": usage, "Err": None},
            "delivered": True,
        }
    ]
    assert len(api.model.prompts) == 1
    assert re.fullmatch("[0-9a-f]{32}", api.trigger()["fire"]["id"])


def test_simultaneous_repeats_run_once(scheduled):
    api = scheduled([Schedule("digest", "0 9 * * *", prompt="Report.", overlap="allow")])
    body = {"kind": "external", "id": "monday", "scheduled_at": "2030-01-07T09:00:00Z"}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: api.trigger(**body), range(8)))
    api.reaches("completed")
    assert (len(api.occurrences()), len(api.model.prompts)) == (1, 1)


@pytest.mark.parametrize("outside_at", ["07:29:57", "07:30:20", "07:45:00"])
def test_an_outside_cron_and_the_clock_never_both_fire(scheduled, outside_at):
    api = scheduled([DIGEST])
    for time in sorted([outside_at, "07:30:00"]):
        api.move(f"2030-01-07T{time}Z")
        if time == outside_at:
            api.trigger(kind="cron")
    assert api.times() == ["2030-01-07T07:30:00Z"]


def test_history_is_by_scheduled_time_and_can_be_limited(scheduled):
    api = scheduled([DIGEST])
    for time in ("00.5", "02", "00"):
        api.trigger(scheduled_at=f"2030-01-01T00:00:{time}Z")
    assert [time[17:] for time in api.times()] == ["00Z", "00.500000Z", "02Z"]
    assert api.ok("/schedules/digest?limit=1")["history"][0]["fire"]["scheduled_at"].endswith("02Z")
    assert [api.get(f"/schedules/digest?limit={limit}").status_code for limit in (0, 1001, "x")] == [400] * 3
    assert api.get("/schedules/other").status_code == 404


def test_bad_triggers_name_their_cause_and_save_nothing(scheduled):
    api = scheduled([DIGEST, AUDIT])
    api.trigger("audit é", id="taken")
    api.trigger(id="mine", scheduled_at="2030-01-01T00:00:00Z")
    for body, cause in [
        ("", "empty"),
        ("{} {}", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"prompt": "x"}', "prompt"),
        ('{"id": 7}', "id"),
        ('{"id": "a\\u0000"}', "printable"),
        ('{"kind": "daily"}', "kind must be"),
        ('{"kind": "external", "id": "x"}', "needs id and scheduled_at"),
        ('{"scheduled_at": "2030-01-01T09:00:00"}', "offset"),
        ('{"scheduled_at": "0001-01-01T00:00:00+10:00"}', "from 1970"),
        ('{"id": "taken"}', "conflict"),
        ('{"id": "mine", "kind": "cron"}', "conflict"),
        ('{"id": "mine", "scheduled_at": "2030-01-01T00:00:01Z"}', "conflict"),
        (json.dumps({"id": "schedule-" + "0" * 32}), "the clock's own"),
    ]:
        response = api.request("POST", TRIGGER, data=body)
        assert (response.status_code, cause in response.json()["error"]) == (400, True), body
    assert api.post(TRIGGER, {"id": "x" * 70_000}).status_code == 413
    assert api.post("/schedules/other/trigger", {}).status_code == 400
    assert len(api.occurrences()) == 1


@given(
    st.one_of(
        st.text(), st.from_regex(r"\d{4}-[01]\d-[0-3]\dT\d\d:\d\d:\d\d(Z|[+-]\d\d:\d\d)", fullmatch=True)
    )
)
def test_any_time_is_read_or_refused(text):
    try:
        read = TriggerBody(scheduled_at=text).moment()
    except BadRequest:
        return
    assert read.utcoffset().total_seconds() == 0 if text else read is None


def test_the_routes_exist_only_with_a_schedule_and_trigger_only_with_an_authorizer(scheduled, serve):
    response = scheduled([DIGEST], trigger_authorizer=None, journal="other").post(TRIGGER, {})
    assert (response.status_code, "trigger_authorizer" in response.text) == (404, True)
    assert serve().get("/schedules").status_code == 404


def test_the_authenticator_comes_before_the_trigger_authorizer(scheduled, monkeypatch):
    monkeypatch.setenv("BONNIE_API_TOKEN", "the-operators-token")
    asked = []
    api = scheduled([DIGEST], trigger_authorizer=lambda *question: asked.append(question))
    assert [api.get("/schedules").status_code, api.post(TRIGGER, {}).status_code, asked] == [401, 401, []]
    operator = api.as_user("the-operators-token")
    assert "trigger_authorizer refuses" in operator.post(TRIGGER, {}).text
    assert [(principal.name, name) for principal, name in asked] == [("token:operator", "digest")]
    assert operator.ok("/schedules/digest")["history"] == []


def test_authorize_guards_the_schedules_and_each_result(scheduled):
    def prepare():
        return [Dispatch("Report.", key=name, principal=Principal("test", "user", name)) for name in "ab"]

    api = scheduled(
        [Schedule("digest", "0 9 * * *", prepare=prepare), AUDIT],
        authenticator=by_name,
        authorize=owner_only,
        trigger_authorizer=lambda principal, name: (principal.id, name) == ("a", "digest"),
    )
    api.headers = api.as_user("a").headers
    api.trigger(id="one")
    assert [work["dispatch"]["key"] for work in api.reaches("completed")["work"]] == ["a"]
    assert len(api.trigger(id="one")["work"]) == 1
    assert [each["name"] for each in api.ok("/schedules")] == ["digest"]
    assert api.get("/schedules/audit é").status_code == 404
    assert {api.as_user("b").get(path).status_code for path in ("/schedules", "/schedules/digest")} == {403}


def test_a_caller_who_may_start_nothing_cannot_trigger(scheduled):
    api = scheduled([DIGEST], authorize=lambda principal, action, run: action == "read")
    assert (api.post(TRIGGER, {}).status_code, api.occurrences()) == (403, [])


def test_the_commands(scheduled):
    api = scheduled([DIGEST, AUDIT])

    def bonnie(*arguments, status=0):
        result = CliRunner().invoke(main, ["schedules", *arguments, "--url", api.url])
        assert result.exit_code == status, result.output
        return result.output

    assert re.search(
        r"audit é +0 9 \* \* \* +Asia/Tokyo +\w+ \S+ 09:00 JST +\w+ \S+ 09:00 JST", bonnie("list")
    )
    assert json.loads(bonnie("list", "--json"))[0]["next"][0].endswith("T09:00:00+09:00")
    assert bonnie("history", "digest") == "The schedule has not fired yet.\n"
    when = ["--scheduled-at", "2030-01-07T07:30:00Z", "--kind", "external"]
    assert bonnie("trigger", "digest", "--id", "x1", *when) == "x1 is pending.\n"
    run_id = run_of(api.reaches("completed"))
    row = f"Mon 2030-01-07 07:30 UTC  external  completed  x1  {run_id}"
    assert bonnie("history", "digest").splitlines()[1] == row
    assert f"Latest:      {row.replace('  ', ' ')}\n" in bonnie("show", "digest")
    assert "Catch-up:    latest\n" in bonnie("show", "audit é")
    assert json.loads(bonnie("history", "digest", "--json")) == api.occurrences()
    assert bonnie("show", "other", status=3) == "Error: There is no such schedule.\n"
    assert "needs id and scheduled_at" in bonnie("trigger", "digest", "--kind", "external", status=2)


def test_listing_an_agent_without_schedules(serve):
    result = CliRunner().invoke(main, ["schedules", "list", "--addr", serve().url])
    assert (result.exit_code, result.output) == (0, "The agent has no schedules.\n")


def test_history_outlives_a_deleted_run_without_its_text(scheduled, tmp_path):
    api = scheduled([DIGEST])
    api.trigger()
    arguments = ["runs", "delete", run_of(api.reaches("completed")), "--journal", str(tmp_path / "journal")]
    deleted = CliRunner().invoke(main, arguments, input="y\n")
    assert deleted.exit_code == 0, deleted.output
    [occurrence] = api.occurrences()
    assert (occurrence["state"], occurrence["work"][0]["delivered"]) == ("completed", True)
    assert "The report." not in json.dumps(occurrence)


def test_deleting_a_finished_dispatchs_run_does_not_fail_the_rest(scheduled, tmp_path):
    def step(prompt):
        is_asking = prompt.messages[-1].role == "user" and last_said(prompt) == "Ask."
        return call("ask_human", question="Sure?") if is_asking else "The report."

    api = scheduled([Schedule("digest", "0 9 * * *", prepare=lambda: map(Dispatch, ["Go.", "Ask."]))], step)
    api.trigger()
    done, asking = (each["receipt"]["run_id"] for each in api.reaches("waiting")["work"])
    api.settled(done)
    arguments = ["runs", "delete", done, "--journal", str(tmp_path / "journal")]
    assert CliRunner().invoke(main, arguments, input="y\n").exit_code == 0
    api.answer(asking, "Yes")
    assert api.reaches()["state"] == "completed"


def test_the_commands_over_nats(scheduled, tmp_path, monkeypatch):
    with nats_server(tmp_path) as broker:
        monkeypatch.setenv("NATS_URL", broker.url)
        api = scheduled([DIGEST], channels=[NatsApi(subject="agent", authenticator=allow_anonymous)])
        arguments = ["schedules", "trigger", "digest", "--id", "x1", "--nats", "agent"]
        until(lambda: CliRunner().invoke(main, arguments).exit_code == 0)
        assert api.reaches("completed")["fire"]["id"] == "x1"
        api.agent.stop()
