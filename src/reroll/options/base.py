"""Turning a recipe and keyword arguments into checked options.

Each command has one subclass of `Options`. A field holds all that is known of an option: its type, its default, its
help as the docstring below it, and its facts, which `facts.py` describes.
"""

import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from reroll.errors import InputError, excerpt, first_line, nearest
from reroll.options.facts import AlsoCalled, Fact, Named, Names

T = TypeVar("T")
Recipe = str | os.PathLike[str] | None


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Several = Annotated[list[T], BeforeValidator(_as_list)]  # One value stands for a list of one.
Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Source = Annotated[Any, BeforeValidator(_path_as_text)]  # A name or a path, or in Python the thing itself.
NonEmptyText = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]

# A hint must be this like what was typed. Among a hundred names, one is always half like it.
_LEAST_LIKENESS = 0.72


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    command: ClassVar[str]
    table: ClassVar[str] = ""  # The table of a recipe that it reads, where that is another command's.
    refused: ClassVar[dict[str, str]] = {}  # Names that other commands take, and why this one does not.
    commands: ClassVar[dict[str, type["Options"]]] = {}  # Every command's class, by the command's name.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Register each class that names a command of its own."""
        super().__init_subclass__(**kwargs)
        if "command" in vars(cls):
            Options.commands[cls.command] = cls

    @classmethod
    def resolve(cls, recipe: Recipe, overrides: Mapping[str, Any]) -> Self:
        """Check a recipe's options with the overrides on top. One `InputError` explains all that is wrong."""
        values = {} if recipe is None else cls._from_recipe(Path(recipe))
        values.update(overrides)
        try:
            return cls(**values)
        except ValidationError as error:
            # A mistyped name also makes its option look missing. It is the cause, so it comes first.
            problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            explanations = dict.fromkeys(cls._explain(problem) for problem in problems)
            raise InputError("\n".join(explanations)) from None

    def pick(self, record: type[T], **fixed: Any) -> T:
        """Build the config dataclass `record`, and any dataclass inside it, from the options of the same names.

        `fixed` gives the fields that are not options of this command, or that are to differ from the option. The
        dataclass's defaults are never used, so a field that matches nothing is an error.
        """
        unknown = fixed.keys() - _field_names(record)
        if unknown:
            raise TypeError(f"{record.__name__} has no field {', '.join(sorted(unknown))}.")
        return self._fill(record, fixed)

    def _fill(self, record: type[T], fixed: dict[str, Any]) -> T:
        """Build a dataclass, taking each field from `fixed` or else from the option of that name."""
        values: dict[str, Any] = {}
        for field in fields(record):  # type: ignore[arg-type]
            if field.name in fixed:
                values[field.name] = fixed[field.name]
            elif isinstance(field.type, type) and is_dataclass(field.type):
                values[field.name] = self._fill(field.type, fixed)
            elif hasattr(self, field.name):
                value = getattr(self, field.name)
                values[field.name] = tuple(value) if isinstance(value, list) else value
            else:
                raise TypeError(
                    f"{type(self).__name__} has no option for {record.__name__}.{field.name}. Pass it to `pick`."
                )
        return record(**values)

    @classmethod
    def facts(cls, option: str, kind: type[T]) -> list[T]:
        """Return the items of type `kind` in the `Annotated` metadata of an option's field, here or in a base class."""
        return [fact for fact in _metadata(cls, option) if isinstance(fact, kind)]

    @classmethod
    def having(cls, fact: Fact) -> list[str]:
        """Return the names of the options whose fields are annotated with `fact`, in the order of the fields."""
        return [option for option in cls.model_fields if fact in cls.facts(option, Fact)]

    @classmethod
    def named_by(cls, option: str) -> Names | None:
        """Return whether an option's value refers to a model, data, a file or a function, or None for a plain value."""
        facts = cls.facts(option, Names)
        return facts[0] if facts else None

    @classmethod
    def naming(cls, *kinds: Named) -> list[str]:
        """Return the options whose values refer to one of these kinds of thing, such as a model or a function."""
        options = []
        for option in cls.model_fields:
            names = cls.named_by(option)
            if names is not None and names.what in kinds:
                options.append(option)
        return options

    @classmethod
    def unknown(cls, name: str) -> str:
        """Return the message for a name that is no option of this command, with a hint at what was meant."""
        if name in cls.refused:
            return f"{name}: {cls.refused[name]}"
        our_name = _our_names().get(name)
        if our_name in cls.model_fields:
            hint = f" Did you mean {our_name}?"
        else:
            hint = nearest(name, cls.model_fields, _LEAST_LIKENESS)
        return f"{cls.command} has no option {name}.{hint} `reroll {cls.command} --help-all` lists them all."

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        """Turn one of Pydantic's errors into a message that names the option and the remedy."""
        reason = problem["msg"].removeprefix("Value error, ")
        is_about_several_options = not problem["loc"]
        is_our_own_message = isinstance(problem.get("ctx", {}).get("error"), InputError)
        if is_about_several_options or is_our_own_message:
            return reason

        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return cls.unknown(name)
        if problem["type"] == "missing":
            flag = "--" + name.replace("_", "-")
            about = str(cls.model_fields[name].description).removesuffix(" Repeatable.")
            return f"{name} is required: pass {flag}, or set it in a recipe. {about}"
        return f"{name}: {excerpt(problem['input'])} is not allowed. {reason.replace('Input', 'It', 1)}."

    @classmethod
    def _from_recipe(cls, path: Path) -> dict[str, Any]:
        """Read this command's options from a recipe.

        A flat recipe is all for one command. In a recipe with a table for each command, those at the top are shared.
        """
        recipe = read_toml(path)
        tables = {}
        for command in cls.commands:
            if isinstance(recipe.get(command), dict):
                tables[command] = recipe.pop(command)
        if not tables:
            return recipe

        table = cls.table or cls.command
        if table not in tables:
            raise InputError(f"{path} has no [{table}] table. It has: {', '.join(tables)}.")

        # Shared options that are for the recipe's other commands are dropped. One that no command knows is kept, so
        # that validation refuses it.
        known = {option for command in tables for option in cls.commands[command].model_fields}
        for_other_commands = (known - cls.model_fields.keys()) | set(cls.having(Fact.NOT_SHARED))
        shared = {name: value for name, value in recipe.items() if name not in for_other_commands}
        return shared | tables[table]


@cache
def _metadata(options: type[Options], option: str) -> tuple[Any, ...]:
    """Collect the `Annotated` metadata of an option from a class and all its bases, each item once."""
    collected = []
    for base in options.__mro__:
        if not issubclass(base, Options) or option not in base.model_fields:
            continue
        for item in base.model_fields[option].metadata:
            if item not in collected:
                collected.append(item)
    return tuple(collected)


def _our_names() -> dict[str, str]:
    """Map other trainers' names to ours, as `learning_rate` to `lr`. What one command declares holds for all."""
    our_names: dict[str, str] = {}
    for options in Options.commands.values():
        for option in options.model_fields:
            for fact in options.facts(option, AlsoCalled):
                our_names |= dict.fromkeys(fact.names, option)
    return our_names


def _field_names(record: type) -> set[str]:
    """Return the names of a dataclass's fields, with those of the dataclasses inside it."""
    names = set()
    for field in fields(record):
        names.add(field.name)
        if isinstance(field.type, type) and is_dataclass(field.type):
            names |= _field_names(field.type)
    return names


def read_toml(path: Path) -> dict[str, Any]:
    """Read a recipe, or raise an `InputError`. Like JSON, it may be in UTF-8, UTF-16 or UTF-32."""
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Check its path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"The recipe {path} is not valid TOML: {first_line(error)}. "
            'Write one `name = "value"` a line; a data file goes after --data.'
        ) from None
