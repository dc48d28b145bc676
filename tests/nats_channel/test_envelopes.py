"""Properties of the decoders, and of the checks that stand between a request and the views."""

import base64
import json
import posixpath
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.test import EnvironBuilder

from bonnie.nats.api import frames
from bonnie.nats.api.frames import Control, Frame, Request
from bonnie.nats.tasks import messages
from bonnie.nats.tasks.messages import StatusRequest, Task, TaskAnswer, TaskRejected

SHAPES = [Request, Frame, Control, Task, TaskAnswer, StatusRequest]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)
PIECES = [".", "..", "/", "%2e", "%2F", "%5c", "%0a", "%", "%25", "\\", "#", "?", "a", "é", " ", "\t", "%ff"]


def request(**fields):
    names = {
        "version": 1,
        "request_id": "a" * 32,
        "secret": "b" * 64,
        "method": "GET",
        "path": "/bonnie/v1/info",
    }
    return Request.decode(json.dumps(names | fields).encode())


def refusal(decoded):
    return decoded.refusal(frames.REQUEST_HEADERS, 1 << 20)


@pytest.mark.parametrize("shape", SHAPES)
@given(data=st.data())
def test_any_message_is_decoded_and_checked_or_refused(shape, data):
    fields = st.dictionaries(st.sampled_from(list(shape.model_fields)), VALUES)
    raw = data.draw(st.binary() | (fields | VALUES).map(lambda value: json.dumps(value).encode()))
    if (decoded := shape.decode(raw)) is None:
        return
    assert set(map(str.lower, json.loads(raw))) <= set(shape.model_fields)
    if shape is Request:
        assert refusal(decoded) in ("unsupported_version", "invalid_request")
    elif shape is TaskAnswer:
        with pytest.raises(TaskRejected):
            decoded.check("an-agent-that-no-draw-names")


@pytest.mark.parametrize("shape", SHAPES)
@given(key=st.text(), value=VALUES, trailing=st.text(min_size=1).filter(str.strip))
def test_an_unknown_key_or_trailing_data_never_passes(shape, key, value, trailing):
    assert shape.decode(b'{"version":1}').version == 1
    assert shape.decode(json.dumps({"version": 1, f"x{key}": value}).encode()) is None
    assert shape.decode(b'{"version":1}' + trailing.encode()) is None


@given(text=st.text(), context=st.lists(st.text()), is_ascii=st.booleans())
def test_a_task_loses_no_text(text, context, is_ascii):
    task = Task.read(json.dumps({"text": text, "context": context}, ensure_ascii=is_ascii).encode())
    assert (task.text, task.context) == (text, context)


@given(body=st.binary(), sequence=st.integers(0, 2**64 - 1))
def test_bytes_survive_a_request_and_a_frame(body, sequence):
    assert request(body=base64.b64encode(body).decode()).body == body
    frame = Frame.decode(frames.frame("id", sequence, "data", data=frames.to_base64(body)))
    assert (frame.data, frame.sequence) == (body, sequence)


@given(st.lists(st.sampled_from(PIECES), max_size=6))
def test_an_accepted_path_stays_under_the_api_as_the_router_sees_it(pieces):
    decoded = request(path="/bonnie/v1/" + "".join(pieces))
    if not refusal(decoded):
        routed = EnvironBuilder(decoded.path).get_environ()["PATH_INFO"]
        assert f"{posixpath.normpath(routed)}/".startswith("/bonnie/v1/")
        assert not {".", ".."} & set(routed.split("/")) and not set("\\\n\t") & set(routed)


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters=".\\"), max_size=200))
def test_an_escaped_address_is_accepted(address):
    assert refusal(request(path=f"/bonnie/v1/addresses/{quote(address, safe='')}")) == ""


@given(response=st.text(max_size=2000), limit=st.integers(1024, 3000))
def test_a_result_always_fits_and_is_whole_or_says_why_not(response, limit):
    outcome = {"task_id": "t", "run_id": "r", "state": "completed", "response": response * 20}
    raw = messages.fitted(outcome, limit)
    assert len(raw) <= limit - 512
    assert json.loads(raw) in (
        outcome,
        {"task_id": "t", "run_id": "r", "state": "failed", "error": "result too large"},
    )


@pytest.mark.parametrize(
    "raw",
    [b"[" * 2**20, b'{"version":' + b"9" * 10**6 + b"}", b'{"text":"\\ud800"}'],
    ids=["deep", "long number", "half a pair"],
)
def test_hostile_json_is_refused(raw):
    with pytest.raises(TaskRejected, match="invalid JSON"):
        Task.read(raw)
