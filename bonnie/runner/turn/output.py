"""Replies that must fit a JSON Schema."""

import json
import os
import re
import subprocess
import sys
import threading
from functools import lru_cache
from typing import Any, NamedTuple

from bonnie import wire
from bonnie.errors import BadRequest, Overloaded
from bonnie.values import Json

MAX_SCHEMA = 64 * 1024
CHILD_SECONDS = 60  # the child limits its own CPU time; this is for a machine that gives it none

_children = threading.Semaphore(2)


class CheckedOutput(NamedTuple):
    value: Any = None
    problem: str = ""


def check_schema(schema: Json) -> None:
    """Refuse a schema that is invalid, costly, or refers to anything outside itself."""
    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        size = len(text.encode())
    except (ValueError, TypeError, RecursionError):
        raise BadRequest("output_schema is not JSON.") from None
    if size > MAX_SCHEMA:
        raise BadRequest(f"output_schema is over {MAX_SCHEMA} bytes.")
    if fault := _schema_fault(text):
        raise BadRequest(f"output_schema cannot be used: {fault}.")


@lru_cache(maxsize=32)  # a batch sends one schema many times
def _schema_fault(text: str) -> str:
    return _fault(json.loads(text))


def instruction(schema: Json) -> str:
    shown = json.dumps(schema, ensure_ascii=False)
    return f"Your final reply must be one JSON value and nothing else, valid under this JSON Schema: {shown}"


def check_reply(schema: Json, text: str) -> CheckedOutput:
    fenced = re.fullmatch(r"```(?:json)?\s(.*)```", text.strip(), re.DOTALL | re.IGNORECASE)
    if not (bare := fenced[1] if fenced else text).strip():
        return CheckedOutput(problem="it is empty")
    try:
        value = wire.decode(bare.encode(), allow_trailing=False)
    except BadRequest as error:
        return CheckedOutput(problem=str(error).replace("The body", "it").rstrip("."))
    return CheckedOutput(problem=fault) if (fault := _fault(schema, value)) else CheckedOutput(value)


def _fault(schema: Json, *value: Any) -> str:
    """What is wrong with the value or, given none, with the schema."""
    from bonnie.runner.turn import schema_check

    if not re.search(r'"pattern(Properties)?": ', json.dumps(schema)):
        return schema_check.fault(schema, *value)
    # A regular expression holds the interpreter's lock until it ends, and only a signal can stop it.
    try:
        with _children:
            child = subprocess.run(
                [sys.executable, "-P", schema_check.__file__],
                input=json.dumps([schema, *value]).encode(),
                capture_output=True,
                timeout=CHILD_SECONDS,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # a Ctrl-C meant for the server must not fail a turn
                check=True,
            )
    except (OSError, subprocess.SubprocessError):
        raise Overloaded("The process that checks output_schema's patterns could not run.") from None
    return str(json.loads(child.stdout))
