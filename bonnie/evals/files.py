"""Cases as YAML files. A fault is named with its line."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import yaml

from bonnie.errors import ConfigError
from bonnie.evals.cases import Case, Unquoted
from bonnie.settings import read_text

SUFFIXES = (".yaml", ".yml")
MOST_VALUES = 100_000  # aliases can make a small file endless
_QUOTE = "Put quotes round text that has a colon or a # in it"


class _Malformed(Exception):
    def __init__(self, node: yaml.Node, cause: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {cause}")


def load(path: str | os.PathLike[str]) -> list[Case]:
    """The cases of a file, or of every .yaml file below a folder. Raises `ConfigError`."""
    path = Path(path)
    files = sorted(filter(_is_case_file, path.rglob("*"))) if path.is_dir() else [path]
    if not (cases := [case for file in files for case in _read(file)]):
        raise ConfigError(f"{path} holds no case. Write one in a .yaml file.")
    return cases


def _is_case_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith((".", "~")) and path.is_file()


def dump(case: Case) -> str:
    plain = case.model_dump(by_alias=True, exclude_unset=True)
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_prose = data.replace("\n", "").isprintable()
        style = '"' if not is_prose else "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _read(path: Path) -> Iterator[Case]:
    text = read_text(path)
    if pasted := re.search(r"^[ -]*(\w+:)?\xa0", text, re.MULTILINE):  # YAML takes it for a letter
        line = text.count("\n", 0, pasted.end()) + 1
        raise ConfigError(f"{path}, line {line}: replace the no-break space there with a plain one.")
    try:
        loader = yaml.BaseLoader(text)
        documents = []
        while loader.check_node():
            if (node := loader.get_node()) and node.value:
                documents.append(node)
        if not documents:
            raise ConfigError(f"{path}, line 1: the file is empty. A case needs `messages`.")
        for number, document in enumerate(documents, 1):
            case = _case(document, text, path.parent)
            name = case.name or path.with_suffix("").as_posix() + (f" #{number}" if documents[1:] else "")
            yield case.model_copy(update={"name": name})
    except _Malformed as error:
        raise ConfigError(f"{path}, {error}.") from None
    except yaml.MarkedYAMLError as error:
        # An open quote or bracket is noticed only at the end of the file.
        is_unclosed = error.context_mark and re.search("quoted|flow|simple key", error.context or "")
        mark = error.context_mark if is_unclosed else error.problem_mark
        line = mark.line + 1 if mark else 1
        cause = f"{error.problem}. Indent with spaces. {_QUOTE}"
        raise ConfigError(f"{path}, line {line}: this is not YAML: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: remove the control character there.") from None
    except (RecursionError, ValueError, OverflowError):
        raise ConfigError(
            f"{path}, line {loader.line + 1}: an escape is wrong, or it nests too deep."
        ) from None


def _case(document: yaml.Node, text: str, folder: Path) -> Case:
    try:
        return Case.model_validate(
            _value(document, text, iter(range(MOST_VALUES))), context={"folder": folder}
        )
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling says more.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    names = [each for each in fault["loc"] if isinstance(each, str)]
    name = f"`{names[-1]}`" if names else "the case"
    cause = {
        "extra_forbidden": f"{name} is not a key that belongs here. Check its spelling and indent. {_QUOTE}",
        "missing": f"{name} is missing",
        "string_type": f"{name} must be text. {_QUOTE}",
        "model_type": f"{name} must be written as `key: value` lines",
        "dict_type": f"{name} must be written as `key: value` lines",
    }.get(fault["type"], f"{name}: {fault['msg'].removeprefix('Value error, ')}")
    if fault["type"] == "extra_forbidden" and "tools" in names:
        cause = f"{name} is not a key of a result. Put what the tool gives under `returns`"
    raise _Malformed(_node_at(document, fault["loc"]), cause)


def _value(node: yaml.Node, text: str, allowance: Iterator[int]) -> Any:
    if next(allowance, None) is None:
        raise _Malformed(node, f"the case has over {MOST_VALUES} values")
    if isinstance(node, yaml.SequenceNode):
        return [_value(each, text, allowance) for each in node.value]
    if isinstance(node, yaml.MappingNode):
        found = {}
        for key, each in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _Malformed(key, "a key must be text")
            if key.value in found:
                raise _Malformed(key, f"`{key.value}` is given twice. Use one list")
            found[key.value] = _value(each, text, allowance)
        return found
    assert isinstance(node, yaml.ScalarNode)
    if node.style:
        return node.value
    if re.compile(r"[ \t]+#[^\s#]").match(text, node.end_mark.index):  # as in: Where is order #1042?
        raise _Malformed(
            node, f"YAML would drop the text from # on. {_QUOTE}, or a space after a comment's #"
        )
    return Unquoted(node.value)


def _node_at(node: yaml.Node, place: tuple[int | str, ...]) -> yaml.Node:
    """The nearest node to a place. Short forms leave out some of its steps."""
    nearest = node
    for step in place:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            nearest = node = node.value[step]
        elif isinstance(node, yaml.MappingNode):
            nearest, node = next((pair for pair in node.value if pair[0].value == step), (nearest, node))
    return nearest
