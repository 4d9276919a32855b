"""The options that a run saved in its run.json, as a later command can take them in any working directory."""

import json
import os
from collections.abc import Collection
from typing import Any

from reroll.errors import InputError
from reroll.options import paths
from reroll.options.algorithms import ALGORITHMS
from reroll.options.base import Options
from reroll.options.facts import Fact
from reroll.runs.folder import Run
from reroll.runs.migrations import migrated_info, migrated_options


def options_class(run: Run) -> type[Options]:
    """Return the options class of the command that made a run."""
    return Options.commands[run.info["command"]]


def options_of(run: Run) -> dict[str, Any]:
    """Return the options with which a run can be repeated from any working directory.

    Left out are defaults, Python objects, what `auto` chose, and options that held for only one command, such as
    `overwrite`.
    """
    kind = options_class(run)
    saved = migrated_options(run.info)
    preset = ALGORITHMS.get(saved.get("algorithm") or "", {})
    left_out = {*kind.having(Fact.ONE_COMMAND_LINE), *python_objects(run), *run.info.get("auto_chooses", [])}

    options = {}
    for name, value in saved.items():
        if name not in kind.model_fields or name in left_out:
            continue
        # A default must be spelt out where the algorithm would otherwise set another value.
        if name in preset or value != kind.model_fields[name].default:
            options[name] = _anchored(name, value, run)
    return options


def tasks_of(run: Run) -> dict[str, dict[str, Any]]:
    """Return the options that each of a run's tasks set itself, by task, without those that were Python objects."""
    tasks = {}
    for task, table in run.info["options"]["tasks"].items():
        objects = run.info["tasks"][task]["python_objects"]
        named_options = {name: value for name, value in table.items() if name not in objects}
        tasks[task] = _anchored_table(named_options, run)
    return tasks


def python_objects(run: Run) -> list[str]:
    """Return the options that a run was given as Python objects, which its run.json cannot hold."""
    return list(migrated_info(run.info)["python_objects"])


def require_given(run: Run, needed: Collection[str], given: Collection[str], function: str) -> None:
    """Refuse a call of `reroll.<function>` that needs one of the run's Python objects and was not given it again."""
    missing = [name for name in python_objects(run) if name in needed and name not in given]
    if missing:
        arguments = ", ".join(f"{name}=..." for name in missing)
        raise InputError(
            f"{run.path} was given its {' and '.join(missing)} from Python, so it must be given again: "
            f"reroll.{function}({str(run.path)!r}, {arguments})."
        )


def _anchored_table(table: dict[str, Any], run: Run) -> dict[str, Any]:
    """Make the relative paths in one task's saved options start from the directory in which the run was started."""
    return {option: _anchored(option, value, run) for option, value in table.items()}


def _anchored(option: str, value: Any, run: Run) -> Any:
    """Make the relative paths in a saved option start from the directory in which the run was started."""
    if option == "tasks":
        return {task: _anchored_table(table, run) for task, table in value.items()}
    names = options_class(run).named_by(option)
    directory = run.info.get("directory", ".")
    is_hub_model = option == "model" and run.info.get("is_hub_model")
    if names is None or is_hub_model or os.path.realpath(directory) == os.getcwd():
        return value
    is_mapping_as_json = names.what == "data" and isinstance(value, str) and value.startswith('{"')
    if is_mapping_as_json:
        value = json.loads(value)
    return paths.anchored(names, value, directory)
