"""Case files as people write them."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from bonnie import ConfigError, evals
from bonnie.evals import files


def load(text):
    Path("case.yaml").write_bytes(text if isinstance(text, bytes) else text.encode(errors="surrogatepass"))
    return evals.load("case.yaml")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "empty"),
        ("name: a\nmesages: hi", 2, "`mesages` is not a key"),
        ("messages: hi\nexpect:\n  contains: a\n  contains: b", 4, "given twice"),
        ("messages:\n  - Where is order #1042?", 2, "would drop the text"),
        ("messages:\n  - hi\n  - Note: it broke", 3, "quotes"),
        ("messages: hi\nexpect:\n\tcontains: a", 3, "Indent with spaces"),
        ('messages: "hi\nexpect:\n  contains: a', 1, "not YAML"),
        ("messages: hi\n---\nmessages: hi\nexpect:\n  matches: (", 5, "not a regular expression"),
        ("messages: hi\nexpect:\n  schema: {$ref: other.json}", 3, "cannot be used"),
        ("messages: hi\nexpect:\n  max_steps: few", 3, "max_steps"),
        ("messages: hi\ntools:\n  refund: {paid: true}", 3, "`returns`"),
        ("messages:\n  text: hi\n  files: none.png", 3, "none.png cannot be read"),
        ("messages: hi\ntools: {a: b}\nreal: a", 1, "both"),
        ("messages:\n  - text:\xa0hi", 2, "no-break space"),
        ("messages: &a [*a]", 1, "too deep"),
    ],
)
def test_a_malformed_case_is_named_with_its_line(text, line, cause):
    with pytest.raises(ConfigError, match=f"case.yaml, line {line}: .*{re.escape(cause)}"):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_keep_their_spelling(encoding):
    text = (
        "messages: [no, 1.10]\r\ntools:\r\n  a:\r\n    returns: [007, 12:30, 2026-01-02, no, 7, true, né]\r\n"
    )
    (case,) = load(text.encode(encoding))
    assert [each.text for each in case.messages] == ["no", "1.10"]
    assert case.tools["a"][0].returns == ["007", "12:30", "2026-01-02", "no", 7, True, "né"]


SAMPLE = (ROOT / "evals/refunds.yaml").read_text()
PIECES = [*"\n\t:-#&*!|>[]{}'\"\\%?,\0", "  ", "---\n", "<<: ", "&a ", "*a", "!!set ", '"\\U', "1e999"]
PIECES += [f"\n{key}: " for key in ("principal", "real", "  schema", "  max_cost", "  matches", "    files")]
EDITS = st.tuples(
    st.integers(0, len(SAMPLE)), st.integers(0, 30), st.sampled_from(PIECES) | st.text(max_size=4)
)


@given(st.lists(EDITS, min_size=1, max_size=4))
def test_any_file_loads_or_is_refused_with_a_line(edits):
    text = SAMPLE
    for at, length, piece in edits:
        text = text[:at] + piece + text[at + length :]
    try:
        assert all(case.messages for case in load(text))
    except ConfigError as error:
        assert re.match(r"case\.yaml(, line \d+: | is not UTF-8)", str(error))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.text().filter(str.strip), VALUES)
def test_a_recorded_case_reads_back_the_same(text, value):
    results = {"a": {"arguments": {"b": value}, "returns": value}}
    case = evals.Case.model_validate({"name": "n", "messages": text, "tools": results})
    assert load(files.dump(case)) == [case]
