"""Guards that the tests of several channels share."""

from bonnie import Declined, Guard

CARD, NO_CARDS = "4111111111111111", "Please leave out card numbers."
MAIL = "ada@example.com"


def screened(text):
    if CARD in text:
        raise Declined(NO_CARDS)
    return text.replace(MAIL, "(mail)") if MAIL in text else None


class Messages(Guard):
    def on_message(self, run, principal, text):
        return screened(text)


class Calls(Guard):
    def on_tool_call(self, run, principal, name, arguments):
        if CARD in str(arguments):
            raise Declined(NO_CARDS)


class Results(Guard):
    def on_tool_result(self, run, principal, name, text):
        return screened(text)


class Replies(Guard):
    def on_reply(self, run, principal, text):
        return screened(text)


def leaks(agent):
    """Which of the two secrets any run's records, any input, any post or the trace holds."""
    with agent._journal.read() as db:
        tables = ("runs", "records", "inputs", "posts", "turned_away", "quota_usage")
        saved = repr([list(map(tuple, db.all(f"SELECT * FROM {table}"))) for table in tables])
    return [secret for secret in (CARD, MAIL) if secret in saved]


def traced(agent):
    """The stage and detail of each step in the trace, the oldest message first."""
    from bonnie.operations.trace import Filter, Trace

    entries, _ = Trace(agent._journal, Filter()).page(100)
    return [(step.stage, step.detail) for entry in reversed(entries) for step in entry.steps]
