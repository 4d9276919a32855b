"""A command's options as Cyclopts parameters, from which it parses the flags and writes `--help`.

Values stay text here. The options check and convert them, so a flag fails just as a recipe does.
"""

from collections.abc import Sequence
from functools import cache
from inspect import Parameter
from typing import Annotated, Any, NamedTuple

import cyclopts
from pydantic.fields import FieldInfo

from reroll.options import listing
from reroll.options.base import Options
from reroll.options.facts import Fact


class Positional(NamedTuple):
    """A command's argument without a flag: the option that it gives, and its help."""

    option: str
    help: str


_RECIPE = Positional("recipe", "A TOML recipe. Flags override it.")
_POSITIONALS = {
    "inspect": Positional("data", "The data, or a TOML recipe."),
    "split": Positional("data", "The data, or a TOML recipe."),
    "resume": Positional("run", "The run folder."),
    "export": Positional("run", "The run folder."),
    "chat": Positional("model", "A run folder, one of its checkpoints, a model folder or a Hub name."),
    "eval": Positional("recipe", "A run folder, which needs no flags, or a TOML recipe."),
    "study": Positional("file", "The study's TOML file."),
    "report": Positional("runs", "Run folders, or the folder of a study or a demo."),
}
_METAVAR_OF_TYPE = {int: "INT", float: "NUMBER", dict: "JSON"}


def positional_of(command: str) -> Positional:
    return _POSITIONALS.get(command, _RECIPE)


def with_bare_flags_filled(arguments: Sequence[str]) -> list[str]:
    """Add a value to each flag whose value is optional and was left out, since Cyclopts requires one.

    `--curriculum` becomes `--curriculum=true` at the end of the line, and before another flag or a recipe.
    `--no-curriculum` becomes `--curriculum=false`.
    """
    filled = list(arguments)
    if not arguments or arguments[0] not in Options.commands:
        return filled

    for option in Options.commands[arguments[0]].having(Fact.BARE_FLAG):
        name = option.replace("_", "-")
        for index, argument in enumerate(arguments):
            following = arguments[index + 1] if index + 1 < len(arguments) else None
            has_value = (
                following is not None and not following.startswith("-") and not following.endswith(".toml")
            )
            if argument == f"--{name}" and not has_value:
                filled[index] = f"--{name}=true"
            elif argument == f"--no-{name}":
                filled[index] = f"--{name}=false"
    return filled


def parameters_of(options: type[Options], with_flags: bool, is_brief: bool) -> list[Parameter]:
    """Return a command's parameters: its positional argument, a flag for each option if asked for, and `--json`.

    With `is_brief`, the help shows only the essential flags. The others work all the same.
    """
    positional = positional_of(options.command)
    parameters = [_positional_parameter(positional)]

    if with_flags:
        for name in listing.in_order(options):
            # `--data` and `--model` work in every command that has them, also where they may come without a flag.
            if name != positional.option or options.named_by(name) is not None:
                is_shown = not is_brief or name in listing.ESSENTIALS
                parameters.append(_keyword(name, _flag_annotation(options, name, is_shown)))

    json_flag = cyclopts.Parameter(
        negative="", show_default=False, help="Print one JSON object and nothing else."
    )
    parameters.append(_keyword("json", Annotated[bool, json_flag], default=False))
    if positional.option in ("recipe", "data"):  # These commands also take a hidden `--recipe FILE`.
        parameters.append(_keyword("recipe", Annotated[str | None, cyclopts.Parameter(show=False)]))
    return parameters


def _keyword(name: str, annotation: Any, default: Any = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _positional_parameter(positional: Positional) -> Parameter:
    """Describe a command's argument without a flag to Cyclopts. Only `runs` takes several values."""
    value_type: Any = list[str] if positional.option == "runs" else str
    settings = cyclopts.Parameter(name=positional.option.upper(), help=positional.help, negative="")
    annotation = Annotated[value_type | None, settings]
    return Parameter("first", Parameter.POSITIONAL_ONLY, default=None, annotation=annotation)


def _flag_annotation(options: type[Options], name: str, is_shown: bool) -> Any:
    """Describe an option's flag to Cyclopts, as a switch, a text or a list of texts, with its help."""
    field = options.model_fields[name]
    facts = options.facts(name, Fact)
    is_switch = field.annotation in (bool, bool | None)
    is_repeatable = "list[" in repr(field.annotation) or Fact.REPEATABLE in facts

    value_type: Any = str
    if is_switch:
        value_type = bool
    elif is_repeatable:
        value_type = list[str]

    settings = cyclopts.Parameter(
        help=_help_with_default(field),
        show=is_shown,
        group=_group(options, listing.topic_of(options, name)),
        metavar=None if is_switch else _metavar(options, name),
        negative=None if is_switch else "",  # Only a switch has a `--no-` form.
        negative_none="",
        show_default=False,
        allow_leading_hyphen=Fact.FREE_TEXT in facts,
        json_list=False,
        json_dict=False,
    )
    return Annotated[value_type | None, settings]


def _help_with_default(field: FieldInfo) -> str:
    """Return an option's help, followed by its default unless that is empty or false."""
    text = listing.help_text(field)
    if field.is_required() or field.default is False or field.default in (None, []):
        return text
    return f"{text} Default: {field.default}."


@cache
def _group(options: type[Options], title: str) -> cyclopts.Group:
    """Return a command's section of this title. It is cached, since all of a section's flags must share one object."""
    return cyclopts.Group(title, sort_key=listing.topic_rank(title))


def _metavar(options: type[Options], name: str) -> str:
    """Return the word that stands for a flag's value in `--help`, such as `INT` or `PATH`."""
    field = options.model_fields[name]
    if listing.choices(field):
        return "CHOICE"
    for part in listing.type_parts(field.annotation):
        if part in _METAVAR_OF_TYPE:
            return _METAVAR_OF_TYPE[part]
    if Fact.BARE_FLAG in options.facts(name, Fact):
        return "[TEXT]"
    if name in options.naming("model"):
        return "MODEL"
    if name in options.naming("data") or name == "out":
        return "PATH"
    return "TEXT"
