"""Turns a typed function into a tool."""

import functools
import inspect
import json
import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, overload

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from bonnie.errors import ConfigError, ToolError
from bonnie.protocols import ToolSpec
from bonnie.tools.tool import Approval, OnCrash, Tool, ToolContext, as_approval
from bonnie.values import Json

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = "_bonnie_tool"


@overload
def tool(function: Function, /, **options: Any) -> Function: ...
@overload
def tool(
    *,
    name: str = "",
    description: str = "",
    approval: bool | Approval = False,
    on_crash: OnCrash = "ask",
    timeout: float | None = None,
    parallel: bool = False,
) -> Callable[[Function], Function]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str = "",
    description: str = "",
    approval: bool | Approval = False,
    on_crash: OnCrash = "ask",
    timeout: float | None = None,
    parallel: bool = False,
    **unknown: Any,
) -> Any:
    """Give a function its tool settings. It can still be called as before.

    `on_crash` is for a call that a crash cut off: `ask` a person, `retry` it with the same
    `ctx.idempotency_key`, or `report` to the model that its effect is unknown.
    """
    if unknown:
        raise ConfigError(
            f"@tool has no setting {min(unknown)}. "
            " It takes name, description, approval, on_crash, timeout and parallel."
        )
    options: Json = {"name": name, "description": description, "approval": approval, "on_crash": on_crash}
    options |= {"timeout": timeout, "parallel": parallel}

    def decorate(plain: Any) -> Any:
        # A wrapper, so that one function can be two tools with different settings.
        @functools.wraps(plain)
        def configured(*args: Any, **kwargs: Any) -> Any:
            return plain(*args, **kwargs)

        setattr(configured, _OPTIONS, options)
        return configured

    return decorate if function is None else decorate(function)


def from_function(function: Callable[..., Any]) -> Tool:
    """Types give the schema and the docstring gives the description."""
    options = getattr(function, _OPTIONS, {})
    name = options.get("name") or getattr(function, "__name__", "")
    if not callable(function) or not name:
        raise ConfigError(f"{function!r} is not a tool. Give a named function with typed parameters.")
    original = inspect.unwrap(function)
    if inspect.iscoroutinefunction(original) or inspect.isasyncgenfunction(original):
        raise ConfigError(f"The tool {name} is async. Make it a plain function: tools run on threads.")
    context_names, model, schema = _signature(name, function)

    def parse(arguments: Json) -> Json:
        try:
            checked = model.model_validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            raise ToolError(f"Bad arguments for {name}: {explain(error)}") from None
        return {str(field.alias): getattr(checked, key) for key, field in model.model_fields.items()}

    description = options.get("description") or inspect.getdoc(function) or ""
    return Tool(
        spec=ToolSpec(name, description, schema),
        parse=parse,
        run=lambda context, arguments: function(**arguments, **dict.fromkeys(context_names, context)),
        approval=as_approval(options.get("approval")),
        on_crash=options.get("on_crash", "ask"),
        timeout=options.get("timeout"),
        parallel=options.get("parallel", False),
    )


def explain(error: pydantic.ValidationError) -> str:
    """The first few faults, each with its place, and without the values."""
    faults = error.errors(include_url=False, include_input=False)[:5]
    return "; ".join(f"{'.'.join(map(str, f['loc']))[:100]}: {f['msg']}".removeprefix(": ") for f in faults)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _signature(name: str, function: Callable[..., Any]) -> tuple[list[str], type[pydantic.BaseModel], Json]:
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError) as error:
        raise ConfigError(f"The types of the tool {name} cannot be read: {error}. Import them.") from None
    context_names: list[str] = []
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"The tool {name} takes {parameter}. Give it plain named parameters only.")
        if (hint := hints.get(parameter.name)) is None:
            raise ConfigError(
                f"The tool {name} has no type for its parameter {parameter.name}."
                f" Add one, as in `{parameter.name}: str`."
            )
        if hint in (ToolContext, ToolContext | None):
            context_names.append(parameter.name)
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        if isinstance(default, FieldInfo):
            hint, default = Annotated[hint, default], ...
        # An alias lets a parameter be called `schema` or `_id`, which pydantic keeps for itself.
        described = Annotated[hint, pydantic.Field(alias=parameter.name)]  # type: ignore[valid-type]
        fields[f"field{index}"] = described if default is ... else (described, default)
    try:
        config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
        model = pydantic.create_model(name, __config__=config, **fields)
        schema = model.model_json_schema(schema_generator=_WithoutTitles)
    except pydantic.PydanticUserError:
        raise ConfigError(
            f"The tool {name} has a parameter whose type JSON cannot carry."
            " Use str, int, float, bool, lists, dicts, dataclasses or pydantic models."
        ) from None
    del schema["title"]
    return context_names, model, schema
