"""A user's function as a tool: describing it to the model, and calling it with the model's arguments.

The model sends JSON, and Pydantic turns each value into the type that the function names. Given
`def book(day: date, room: Room)`, the arguments `{"day": "2025-03-01", "room": {"beds": 2}}` arrive as a `date` and
a `Room`. Arguments that `functools.partial` has bound are neither shown to the model nor open to it.
"""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import docstring_parser
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from reroll.errors import InputError, first_line
from reroll.models.interop import describes_any_class_as_object, tool_schema
from reroll.records import Message
from reroll.rollouts.tools.described import MOST_PROBLEMS, BadArguments, DescribedTool
from reroll.rollouts.tools.hints import Hint, hint_of
from reroll.rollouts.tools.outputs import as_reply
from reroll.rollouts.tools.partials import bound_keywords, problems_with_bound, without_partials
from reroll.usercode import event_loop
from reroll.usercode.signatures import function_name

Tool = Callable[..., Any]


def by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    """Return the tools by their names, and refuse two that share one."""
    named = {function_name(tool): tool for tool in tools}
    if len(named) < len(tools):
        names = ", ".join(map(function_name, tools))
        raise InputError(f"tools: two have the same name, among {names}. Rename one.")
    return named


def describe_tools(tools: Mapping[str, Tool]) -> list[dict[str, Any]]:
    """Return each tool's JSON schema: its own if it has one, and else one from its hints and its docstring."""
    return [
        tool.schema if isinstance(tool, DescribedTool) else _describe_function(name, tool)
        for name, tool in tools.items()
    ]


def call_tool(tool: Tool, arguments: Mapping[str, Any], sees_images: bool = False) -> Message:
    """Run a tool on a copy of the model's arguments, and return its reply's `content` and any `images`."""
    result = tool(arguments) if isinstance(tool, DescribedTool) else _call_function(tool, arguments)
    return as_reply(event_loop.resolved(result), sees_images)


def _describe_function(name: str, tool: Tool) -> dict[str, Any]:
    """Write a function's schema. It is transformers' wherever that can write one, so prompts are the same as in TRL."""
    try:
        schema = _described_by_transformers(tool)
        if schema is None:
            schema = _described_by_pydantic(tool)
    except Exception as error:
        raise InputError(
            f"tools: {name} cannot be described to the model: {first_line(error)}. A tool needs type hints and a "
            "docstring, and functools.partial binds what the model is not to pass. An environment's helpers "
            "begin with an underscore."
        ) from None
    schema["function"]["name"] = name
    return schema


def _call_function(tool: Tool, arguments: Mapping[str, Any]) -> Any:
    """Convert the model's arguments, and pass them by name, or by position where the function demands that."""
    parameters = _open_parameters(tool)
    keywords = _converted(tool, parameters, arguments)
    positional = []
    for name, parameter in parameters.items():
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            break
        if name not in keywords and parameter.default is parameter.empty:
            raise BadArguments(f"The argument {name} is required.")
        positional.append(keywords.pop(name, parameter.default))
    return tool(*positional, **keywords)


def _converted(
    tool: Tool, parameters: Mapping[str, inspect.Parameter], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a copy of the arguments, each as the type of its hint, or raise `BadArguments`.

    Unknown and missing arguments are left for Python to report, when the tool is called.
    """
    keywords = json.loads(json.dumps(arguments))
    problems = problems_with_bound(tool, arguments)
    for name, parameter in parameters.items():
        default = parameter.default
        if name in keywords:
            try:
                keywords[name] = _hint(tool, name).convert(keywords[name])
            except ValidationError as error:
                problems += _problems(name, error)
        # Where the default is Pydantic's `Field(...)`, Python would pass that object itself, so it is resolved here.
        elif isinstance(default, FieldInfo) and default.is_required():
            problems.append(f"{name}: this argument is required")
        elif isinstance(default, FieldInfo):
            keywords[name] = default.get_default(call_default_factory=True, validated_data=keywords)
    if problems:
        raise BadArguments(f"Wrong arguments. {'; '.join(problems[:MOST_PROBLEMS])}.")
    return keywords


def _problems(name: str, error: ValidationError) -> list[str]:
    """Return Pydantic's complaints, each with its place, as in `box.width: Field required`."""
    problems = []
    for problem in error.errors():
        # The value was validated inside a tuple of one, so each location begins with the index 0.
        place = ".".join([name, *map(str, problem["loc"][1:])])
        problems.append(f"{place}: {problem['msg']}")
    return problems


def _described_by_transformers(tool: Tool) -> dict[str, Any] | None:
    """Return the schema that transformers writes for a function, or None where it cannot write a true one."""
    function = without_partials(tool)
    if not inspect.isroutine(function):
        return None
    # An older transformers would describe an enum or a date only as "object", which tells the model nothing.
    if describes_any_class_as_object() and _takes_a_class(tool):
        return None
    try:
        schema = tool_schema(function)
    except Exception:  # It refuses in many ways. If Pydantic also does, the user is told its reason.
        return None
    if isinstance(tool, partial):
        _remove_bound_arguments(schema["function"]["parameters"], tool)
    return schema


def _remove_bound_arguments(parameters: dict[str, Any], tool: Tool) -> None:
    """Take the arguments that `functools.partial` has bound out of the schema of a tool's parameters."""
    bound = parameters["properties"].keys() - _open_parameters(tool).keys()
    for name in bound:
        del parameters["properties"][name]
    if bound:
        parameters["required"] = [name for name in parameters.get("required", []) if name not in bound]


def _takes_a_class(tool: Tool) -> bool:
    """Whether some argument has a type that JSON lacks, such as an enum or a date."""
    return any(_hint(tool, name).has_class for name in _open_parameters(tool))


def _described_by_pydantic(tool: Tool) -> dict[str, Any]:
    """Write a schema from any types that Pydantic takes, and a docstring in Google's, NumPy's or Sphinx's style."""
    docstring = docstring_parser.parse(_docstring_of(tool))
    descriptions = {entry.arg_name: entry.description for entry in docstring.params}

    properties = {}
    required = []
    for name, parameter in _open_parameters(tool).items():
        properties[name] = _hint(tool, name).schema()
        # Some chat templates fail on an argument that has no description.
        description = descriptions.get(name) or properties[name].get("description", "")
        properties[name]["description"] = " ".join(description.split())
        if _is_required(parameter):
            required.append(name)

    parameters: dict[str, Any] = {"type": "object", "properties": properties}
    if required:
        parameters["required"] = required
    summary = (docstring.description or "").strip()
    described = {"name": function_name(tool), "description": summary, "parameters": parameters}
    return {"type": "function", "function": described}


def _docstring_of(tool: Tool) -> str:
    """Return the docstring of a function, or of an object that is called like one. A tool without one is refused."""
    function = without_partials(tool)
    if inspect.isroutine(function):
        text = inspect.getdoc(function)
    else:
        text = type(function).__call__.__doc__ or type(function).__doc__
    if not text:
        raise ValueError("it has no docstring")
    return text


def _is_required(parameter: inspect.Parameter) -> bool:
    """Whether a parameter has no default, either of its own or in a Pydantic `Field`."""
    if isinstance(parameter.default, FieldInfo):
        return parameter.default.is_required()
    return parameter.default is parameter.empty


def _open_parameters(tool: Tool) -> dict[str, inspect.Parameter]:
    """Return the parameters that the model may fill: all but *args, **kwargs and those that a partial has bound."""
    bound = bound_keywords(tool)
    parameters = {}
    for name, parameter in inspect.signature(tool).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in bound and not is_variadic:
            parameters[name] = parameter
    return parameters


def _hint(tool: Tool, name: str) -> Hint:
    """Return an argument's hint. It is cached by the plain function, which all episodes' bound methods share."""
    function = without_partials(tool)
    if not inspect.isroutine(function) and not hasattr(function, "__wrapped__"):
        function = type(function).__call__
    return hint_of(getattr(function, "__func__", function), name)
