"""Tool schemas in the form that providers accept."""

import json
from collections.abc import Collection
from typing import Any

from bonnie.protocols import ToolSpec
from bonnie.values import Json

MAX_UNION_DEPTH = 8

_COMBINERS = ("oneOf", "anyOf", "allOf")
_NOT_AT_ROOT = (*_COMBINERS, "$ref", "if", "then", "else", "not", "enum", "const", "discriminator")
_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties")
_SCHEMAS = (*_COMBINERS, "items", "prefixItems", "additionalProperties", "not", "then", "else")


def portable(schema: Json, *, without: Collection[str] = ()) -> Json:
    """An object at the root, and `items` for each array. It may allow more: the tool checks the call."""
    mended: Json = _mended(schema, without)
    properties, required = _arguments(mended, mended, MAX_UNION_DEPTH)
    root = {keyword: value for keyword, value in mended.items() if keyword not in _NOT_AT_ROOT}
    return root | {"type": "object", "properties": properties} | ({"required": required} if required else {})


def in_words(spec: ToolSpec) -> ToolSpec:
    """The tool with its schema moved into its description, for a provider that refuses the schema."""
    schema = json.dumps(spec.parameters, ensure_ascii=False)
    description = f"{spec.description}\n\nIts arguments, as JSON Schema: {schema}".strip()
    return ToolSpec(spec.name, description, {"type": "object", "additionalProperties": True})


def _arguments(schema: Any, root: Json, depth: int) -> tuple[Json, list[str]]:
    """Every property that any branch of the schema has, and the names that all of its forms require."""
    if not isinstance(schema, dict) or not depth:
        return {}, []
    branches, required = [], list(_as(list, schema.get("required")))
    for part in [_target(schema.get("$ref"), root), *_as(list, schema.get("allOf"))]:
        branches.append(_arguments(part, root, depth - 1))
        required += branches[-1][1]
    conditional = [schema.get("then"), schema.get("else")] if "if" in schema else []
    for union in (_as(list, schema.get("oneOf")), _as(list, schema.get("anyOf")), conditional):
        if forms := [_arguments(part, root, depth - 1) for part in union]:
            branches += forms
            required += [name for name in forms[0][1] if all(name in names for _, names in forms)]
    choices: dict[str, list[Any]] = {}
    for properties, _ in branches:
        for name, choice in properties.items():
            if choice not in choices.setdefault(name, []):
                choices[name].append(choice)
    merged = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in choices.items()}
    return merged | _as(dict, schema.get("properties")), list(dict.fromkeys(map(str, required)))


def _target(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: Any = root
    for name in reference.split("/")[1:]:
        target = _as(dict, target).get(name.replace("~1", "/").replace("~0", "~"))
    return target


def _as(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else kind()


def _mended(schema: Any, without: Collection[str]) -> Any:
    if isinstance(schema, list):
        return [_mended(each, without) for each in schema]
    if not isinstance(schema, dict):
        return schema
    mended = {keyword: value for keyword, value in schema.items() if keyword not in without}
    for keyword, value in mended.items():
        if keyword in _SCHEMAS:
            mended[keyword] = _mended(value, without)
        elif keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            mended[keyword] = {name: _mended(each, without) for name, each in value.items()}
    if "array" in str(mended.get("type")):
        mended.setdefault("items", {})
    return mended
