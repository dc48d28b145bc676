"""Tool schemas in the form that providers accept."""

from collections.abc import Collection
from typing import Any

from bonnie.values import Json

_COMBINERS = ("oneOf", "anyOf", "allOf")
_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties")
_SCHEMAS = (*_COMBINERS, "items", "prefixItems", "additionalProperties", "not")


def portable(schema: Json, *, without: Collection[str] = ()) -> Json:
    """An object at the root, and `items` for each array. It may allow more: the tool checks the call."""
    root: Json = _mended(schema, without)
    properties: Json = {}
    for combiner in _COMBINERS:
        for branch in root.pop(combiner, ()):
            properties |= branch.get("properties", {}) if isinstance(branch, dict) else {}
    return root | {"type": "object", "properties": properties | (root.get("properties") or {})}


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
