"""Finds runs by a phrase, or by words: in any order and in any case, in any script."""

from typing import Any

from bonnie.errors import BadRequest
from bonnie.store.transaction import ReadTransaction, contains, searchable

MAX_WORDS = 20
MIN_ID_PREFIX = 8  # a shorter word, such as "bad", would be found in hexadecimal IDs by chance
MAX_FOLDED_LETTERS = 16  # of one word, since SQLite limits how deeply calls may nest


def words(search: str) -> list[str]:
    found = list(dict.fromkeys(searchable(search).split()))
    if len(found) > MAX_WORDS:
        raise BadRequest(f"A search has at most {MAX_WORDS} words.")
    return found


def with_phrase(phrase: str) -> tuple[str, list[Any]]:
    """The run API's search, which is for the text as it is given, also within an ID."""
    in_run = contains("lower(id || ' ' || address || ' ' || title || ' ' || response)", "lower(?)")
    in_message = contains("lower(text)", "lower(?)")
    where = f"({in_run} OR EXISTS (SELECT 1 FROM inputs WHERE run_id = runs.id AND {in_message}))"
    return where, [searchable(phrase)] * 2


def with_words(search: str) -> tuple[str, list[Any]]:
    """SQL over `runs`, with its parameters: every word is somewhere in the run."""
    conditions, parameters = ["1 = 1"], []
    for word in words(search):
        in_run, in_message = _holds("address || ' ' || title || ' ' || response", word), _holds("text", word)
        length = len(word) if len(word) >= MIN_ID_PREFIX else 1000
        conditions.append(
            f"(substr(id, 1, {length}) = ? OR substr(id, 1, {length + 4}) = ? OR {in_run}"
            f" OR EXISTS (SELECT 1 FROM inputs WHERE run_id = runs.id AND {in_message}))"
        )
        parameters += [word, f"run-{word}", _folded(word), _folded(word)]
    return " AND ".join(conditions), parameters


def first_message(db: ReadTransaction, run_id: str, word: str) -> str:
    """The run's first message that has the word, if any has."""
    row = db.one(
        f"SELECT text FROM inputs WHERE run_id = ? AND {_holds('text', word)} ORDER BY number LIMIT 1",
        (run_id, _folded(word)),
    )
    return str(row[0]) if row else ""


def _replacements(word: str) -> dict[str, str]:
    """The other cases of the word's letters outside ASCII, which SQLite's `lower` leaves alone."""
    found: dict[str, str] = {}
    for letter in word:
        cases = {
            each for each in (letter, letter.lower(), letter.upper(), letter.casefold()) if len(each) == 1
        }
        if not letter.isascii() and len(found) < MAX_FOLDED_LETTERS:
            usual = letter.casefold() if letter.casefold() in cases else letter
            cases |= {"ς"} if usual == "σ" else set()  # the one letter with two small forms
            found |= {each: usual for each in sorted(cases) if each != usual and not each.isascii()}
    return found


def _folded(word: str) -> str:
    return word.translate(str.maketrans(_replacements(word)))


def _holds(expression: str, word: str) -> str:
    # Only characters that have a case get into the SQL, so never a quote.
    for other, usual in _replacements(word).items():
        expression = f"replace({expression}, '{other}', '{usual}')"
    return contains(f"lower({expression})", "lower(?)")
