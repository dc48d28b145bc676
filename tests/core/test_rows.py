"""A transaction sees what is on disk, and its JSON columns hold any value."""

import json
from contextlib import suppress

import pytest

from bonnie.journal import Journal
from bonnie.runner.state import lifecycle
from bonnie.store import inbox, runs
from bonnie.store.records import HistoryCleared, UserMessage, read_records
from bonnie.store.transaction import dumps, loads


@pytest.fixture
def journal(tmp_path):
    """A journal whose last commit made the run `r` ready."""
    journal = Journal(tmp_path)
    with journal.transaction() as tx:
        run = tx.rows["r"] = runs.RunRow("r", "http", title="first")
        run.record(tx, UserMessage("hello"))
        run.make_ready(tx)
    return journal


def title(journal):
    with journal.transaction() as tx:
        return (run := runs.find(tx, "r")) and run.title


def retitle(journal):
    with journal.transaction() as tx:
        runs.get(tx, "r").title = "second"


def test_another_writers_change_is_seen(journal, tmp_path):
    retitle(Journal(tmp_path))
    assert title(journal) == "second"


def test_a_change_that_was_rolled_back_is_forgotten(journal):
    with suppress(ValueError), journal.transaction() as tx:
        runs.get(tx, "r").title = "second"
        tx.flush()
        raise ValueError
    assert title(journal) == "first"


def test_an_erased_run_is_forgotten(journal):
    with journal.transaction() as tx:
        runs.erase(tx, runs.get(tx, "r"))
    assert title(journal) is None


def test_a_steer_is_seen_though_it_changes_no_column(journal):
    with journal.transaction() as tx:
        run = runs.get(tx, "r")
        steer = inbox.InputRow("i", "r", "http", "message", "steer", "queued", tx.now, None, {})
        lifecycle.start_or_queue(tx, run, steer)
    with journal.transaction() as tx:
        assert [row.id for row in inbox.steers(tx, runs.get(tx, "r"))] == ["i"]


def test_a_transaction_has_one_object_for_a_run_and_sees_its_own_records(journal):
    with journal.transaction() as tx:
        run = runs.get(tx, "r")
        run.record(tx, HistoryCleared())
        assert runs.newest(tx, limit=1)[0] is run
        assert [record.type for record in read_records(tx, "r")] == ["message", "clear"]


@pytest.mark.parametrize("text", ["a\0b", "\ud83d", "\\\udc80", "日本 😀", "Infinity"])
def test_any_text_survives_in_a_record(journal, text):
    with journal.transaction() as tx:
        runs.get(tx, "r").record(tx, UserMessage(text))
    with journal.read() as db:
        assert read_records(db, "r")[-1].body.text == text
    assert b"\0" not in dumps(text).encode()


def test_numbers_that_json_lacks_are_written_as_null_and_still_read():
    written = dumps({"n": [float("inf"), float("nan"), 1.5], "text": "NaN\ud83d"})
    assert json.loads(written, parse_constant=pytest.fail) == {"n": [None, None, 1.5], "text": "NaN\ud83d"}
    assert loads("[Infinity]") == [float("inf")]
