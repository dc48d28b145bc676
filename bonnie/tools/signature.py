"""Reads a callable's parameters: their types, defaults and descriptions."""

import inspect
import math
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from itertools import islice
from typing import Annotated, Any

import pydantic
import typing_extensions
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from bonnie.errors import ConfigError
from bonnie.tools.tool import ToolContext
from bonnie.values import Json

Parameters = Mapping[str, Parameter]

_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class Signature:
    model: type[pydantic.BaseModel]  # of the parameters that the model gives
    schema: Json
    context_names: list[str]
    positional_names: list[str]
    made_by_callee: dict[str, Any]  # placeholders for the defaults that a class's factories make


def layers(function: Any) -> Iterator[Any]:
    """A callable and each that it wraps, down to the code that was written."""
    for _ in range(100):
        yield function
        if isinstance(function, partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif callable(function) and not inspect.isroutine(function) and not inspect.isclass(function):
            function = function.__call__
            if not inspect.ismethod(function):
                return
        else:
            return


def read(name: str, function: Callable[..., Any], docstring: str) -> Signature:
    try:
        shown = inspect.signature(function).parameters
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"The parameters of the tool {name} cannot be read: {error}. Call it from a function of your own."
        ) from None
    # A call could override these, and the model must not.
    bound = {key for each in layers(function) if isinstance(each, partial) for key in each.keywords}
    supplied = _supplied_by_decorators(function)
    if not supplied <= shown.keys():
        raise _unclear_decorator(name)
    parameters = {key: each for key, each in shown.items() if key not in supplied}
    descriptions = _descriptions(docstring)
    context_names: list[str] = []
    fields: dict[str, Any] = {}
    for parameter in (each for each in parameters.values() if each.name not in bound):
        hint = _type_of(name, function, parameter)
        if _is_context(hint):
            context_names.append(parameter.name)
        else:
            fields[parameter.name] = _field(parameter, hint, descriptions.get(parameter.name))
    try:
        model, schema = _model(name, fields)
    except Exception:  # pydantic has many kinds of error for a type that it cannot use
        raise _unusable_type(name, fields) from None
    last_kind = Parameter.POSITIONAL_OR_KEYWORD if _refuses_keywords(function) else Parameter.POSITIONAL_ONLY
    positional = [key for key, each in parameters.items() if each.kind <= last_kind]
    if not _outer_decorator_takes(function, shown, supplied, positional):
        raise _unclear_decorator(name)
    placeholders = {
        key: each.default for key, each in parameters.items() if repr(each.default) == "<factory>"
    }
    return Signature(model, schema, context_names, positional, placeholders)


def _decorators(function: Any) -> Iterator[tuple[Any, inspect.Signature, Parameters]]:
    """Each wrapper of the author's, what it really takes, and the wrapped parameters that it shows."""
    for layer in layers(function):
        is_function = inspect.isfunction(getattr(layer, "__func__", layer))
        is_wrapper = is_function and hasattr(layer, "__wrapped__")
        if is_wrapper and layer.__globals__.get("__package__") != __package__:
            yield layer, inspect.signature(layer, follow_wrapped=False), inspect.signature(layer).parameters


def _supplied_by_decorators(function: Any) -> set[str]:
    """A wrapper that names only some of the parameters gives the others itself."""
    return {
        key
        for _, own, shown in _decorators(function)
        if own.parameters.keys() < shown.keys()
        for key in shown.keys() - own.parameters.keys()
    }


def _refuses_keywords(function: Any) -> bool:
    """A decorator shows the parameters of what it wraps, but may take them only by position."""
    for layer, own, shown in _decorators(function):
        takes_any = any(each.kind is each.VAR_KEYWORD for each in own.parameters.values())
        has_same_names = shown.keys() <= own.parameters.keys() or own.parameters.keys() <= shown.keys()
        if hasattr(layer, "dispatch") or not (takes_any or has_same_names):
            return True
    return False


def _outer_decorator_takes(
    function: Any, offered: Parameters, supplied: set[str], positional: list[str]
) -> bool:
    """Whether a call will fit. What that wrapper passes to the next cannot be seen."""
    for _, own, shown in islice(_decorators(function), 1):
        already_bound = [key for key in shown if key not in offered]  # such as `self`
        named = [key for key in offered if key not in supplied and key not in positional]
        try:
            own.bind(*already_bound, *positional, **dict.fromkeys(named))
        except TypeError:
            return False
    return True


def _unclear_decorator(name: str) -> ConfigError:
    return ConfigError(
        f"The tool {name} has a decorator that takes other parameters than the function below it."
        " Call it from a function of your own."
    )


def _type_of(name: str, function: Any, parameter: Parameter) -> Any:
    """One at a time, since the return type and a bound parameter's need not exist at run time."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise ConfigError(
            f"The tool {name} takes {parameter}. Give it plain named parameters only,"
            " and use functools.wraps in a decorator."
        )
    if parameter.annotation is parameter.empty:
        if parameter.name in ("self", "cls"):
            raise ConfigError(f"The tool {name} is a method of a class. Take it from an instance.")
        likely = "ToolContext" if parameter.name == "ctx" else "str"
        if isinstance(parameter.default, int | float):
            likely = type(parameter.default).__name__
        raise ConfigError(
            f"The tool {name} has no type for its parameter {parameter.name}."
            f" Add one, as in `{parameter.name}: {likely}`."
        )
    *_, written = layers(function)
    module = sys.modules.get(getattr(written, "__module__", ""))
    names = {"ToolContext": ToolContext} | getattr(written, "__globals__", vars(module) if module else {})
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, names, include_extras=True)["it"]
        if not hasattr(hint, "__module__"):
            raise ConfigError(f"The parameter {parameter.name} of the tool {name} has {hint!r} for a type.")
        return _portable(hint, {})
    except (NameError, TypeError, AttributeError, SyntaxError) as error:
        raise ConfigError(
            f"The type of the parameter {parameter.name} of the tool {name} cannot be read: {error}."
            " Import it at the top of the module, outside `if TYPE_CHECKING`."
        ) from None


def _is_context(hint: Any) -> bool:
    if typing.get_origin(hint) is Annotated:
        hint = hint.__origin__
    return hint in (ToolContext, ToolContext | None)


def _portable(hint: Any, made: dict[Any, Any]) -> Any:
    """Before Python 3.12, pydantic takes only the TypedDict of typing_extensions."""
    if sys.version_info >= (3, 12):
        return hint
    if typing.is_typeddict(hint):
        if hint not in made:
            twin = made[hint] = typing_extensions.TypedDict(hint.__name__, {})  # type: ignore[operator]
            fields = typing.get_type_hints(hint, include_extras=True)
            twin.__annotations__ = {key: _portable(each, made) for key, each in fields.items()}
            twin.__required_keys__, twin.__optional_keys__ = hint.__required_keys__, hint.__optional_keys__
            twin.__doc__ = hint.__doc__
        return made[hint]
    before = getattr(hint, "__args__", ())
    if not isinstance(before, tuple) or (after := tuple(_portable(each, made) for each in before)) == before:
        return hint
    if isinstance(hint, types.UnionType):
        return typing.Union[after]  # noqa: UP007
    return hint.copy_with(after) if hasattr(hint, "copy_with") else hint.__origin__[after]


def _descriptions(docstring: str) -> dict[str, str]:
    if "\n" not in docstring:
        return {}
    import docstring_parser

    try:
        parameters = docstring_parser.parse(docstring).params
    except Exception:  # the model still gets the docstring whole
        return {}
    return {each.arg_name: " ".join(each.description.split()) for each in parameters if each.description}


def _field(parameter: Parameter, hint: Any, description: str | None) -> Any:
    default = ... if parameter.default is parameter.empty else parameter.default
    if isinstance(default, FieldInfo):
        hint, default = Annotated[hint, default], ...
    notes = getattr(hint, "__metadata__", ())
    for note in notes:
        if isinstance(text := getattr(note, "documentation", note), str):
            description = text
    # An alias lets a parameter be called `schema` or `_id`, which pydantic keeps for itself.
    described: Any = Annotated[hint, pydantic.Field(alias=parameter.name)]
    if description and not any(getattr(note, "description", None) for note in notes):
        described = Annotated[described, pydantic.Field(description=description)]
    return described if default is ... else (described, default)


class _Schema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Any:
        found = super().default_schema(schema)
        if isinstance(found.get("default"), float) and not math.isfinite(found["default"]):
            del found["default"]  # JSON has no infinity
        return found


def _model(name: str, fields: dict[str, Any]) -> tuple[type[pydantic.BaseModel], Json]:
    numbered = {f"field{index}": field for index, field in enumerate(fields.values())}
    model = pydantic.create_model(name, __config__=_CONFIG, **numbered)
    schema = model.model_json_schema(schema_generator=_Schema)
    del schema["title"]
    return model, schema


def _unusable_type(name: str, fields: dict[str, Any]) -> ConfigError:
    for key, field in fields.items():
        try:
            _model(name, {key: field})
        except pydantic.PydanticUserError as error:
            if error.code in ("typed-dict-version", "class-not-fully-defined"):
                cause = error.message.splitlines()[0]
                return ConfigError(f"The parameter {key} of the tool {name} is not usable: {cause}")
            break
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2].strip()
            return ConfigError(f"The type of the parameter {key} of the tool {name} is not usable: {cause}")
    return ConfigError(
        f"The tool {name} has a parameter, {key}, whose type JSON cannot carry. Use str, int, float, bool,"
        " lists, dicts, dataclasses or pydantic models, or bind it with functools.partial."
    )
