"""What each kind of post says, in Markdown, and the buttons that go with a question."""

import re

from bonnie.platforms.base import Button, Platform
from bonnie.store.outbox import Post
from bonnie.values import Answer, Json, Principal

MAX_BUTTONS = 25
NOTHING = "(The agent had nothing to add.)"

_ACTIONS = {
    "done": "An action was already carried out, so check what happened before you ask for it again.",
    "begun": "An action was begun and may have been carried out, so check before you ask for it again.",
}
_VERDICTS = {
    "answered": "Answered",
    "approved": "Approved",
    "rejected": "Rejected",
    "happened": "Marked as done",
    "again": "Run again",
    "stop": "Stopped",
    "unclear": "Not understood as an answer, given",
    "expired": "Expired: nobody answered in time",
    "withdrawn": "Withdrawn",
}


def markdown(post: Post, platform: Platform) -> list[str]:
    """The post's text, in sections that never share a message."""
    if post.kind == "failure":
        # A provider's or a host's error is for the operator: a conversation may be public.
        limit = re.fullmatch(r"The (turn|run) reached its limit of [\d.e+]+ \w+\.", post.text)
        said = " ".join(filter(None, [limit and limit[0], _ACTIONS.get(post.actions)]))
        return [f"Sorry, that failed. {said or 'Please try again.'} ({_code(post.run_id)})"]
    if post.kind == "question" and post.question:
        asking = f"{_prompt(post.question)}\n\n{_how_to_answer(post, post.question, platform)}".strip()
        # Markup that the model leaves open must not change how the question reads.
        return [post.text, asking] if re.search(r"[`~|<\[]", post.text) else [f"{post.text}\n\n{asking}"]
    return [post.text]


def _prompt(question: Json) -> str:
    prompt: str = question["prompt"]
    if "tool" not in question or "\n" not in prompt:
        return prompt
    # The call is shown exactly. In JSON a backtick has another spelling, which cannot end the block.
    lead, _, call = prompt.rpartition("\n")
    return "{}\n\n```\n{}\n```".format(lead, call.replace("`", "\\u0060"))


def _how_to_answer(post: Post, question: Json, platform: Platform) -> str:
    options, prefix = question.get("options", ()), platform.answer_prefix
    if question["kind"] == "question":
        listed = "\n".join(f"- {option}" for option in options)
        return f"{listed}\n\nAnswer with {_code(prefix + '…')}" if prefix else listed
    number = f" {post.number}" if question.get("elsewhere") else ""
    answers = " or ".join(_code(f"{prefix}{option}{number}") for option in options)
    origin = f"Asked in {_code(question.get('asked_in') or post.run_id)}. " if number else ""
    return f"{origin}Reply {answers}." if options else origin


def _code(text: str) -> str:
    return f"`{' '.join(text.replace('`', ' ').split())}`"


def buttons(post: Post) -> list[Button]:
    if post.kind != "question" or not post.question:
        return []
    if post.question["kind"] == "approval":
        return [Button("Approve", f"{post.id}|a", "yes"), Button("Reject", f"{post.id}|r", "no")]
    options = post.question.get("options", ())[:MAX_BUTTONS]
    return [Button(_label(option), f"{post.id}|o{at}") for at, option in enumerate(options)]


def _label(option: str) -> str:
    label = " ".join(option.split()) or "(blank)"
    units = label.encode("utf-16-le", "replace")
    return label if len(units) <= 150 else units[:148].decode("utf-16-le", "ignore") + "…"


def pressed(post: Post, value: str) -> Answer | None:
    """The answer that one of the post's buttons stands for."""
    for at, button in enumerate(buttons(post)):
        if button.value == value and post.question:
            return (
                Answer(approved=button.style == "yes")
                if button.style
                else Answer(post.question["options"][at])
            )
    return None


def verdict(ending: Json, platform: Platform) -> str:
    """How a question ended and who decided, in the platform's markup."""
    said = _VERDICTS.get(ending.get("verdict", ""), "Settled")
    by = Principal.from_json(ending.get("by"))
    if not by.verified:
        return f"{said.removesuffix(', given')}."
    is_local = by.authenticator == platform.name
    return f"{said} by {platform.mention(by) if is_local else platform.render(_code(by.name[:60]))}."
