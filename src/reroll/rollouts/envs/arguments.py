"""The arguments that an environment's factory, and its `reset`, get from the row."""

import inspect
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from reroll.data.rows import columns
from reroll.images.values import copy_for_user
from reroll.usercode import event_loop
from reroll.usercode.signatures import parameters_of


def arguments_from_row(names: Iterable[str], row: dict[str, Any], seed: int) -> dict[str, Any]:
    """Return a copy of the row's value for each name that is a column.

    The name `seed` gets the row's seed if it has one, and else `seed`, which all episodes of a group share.
    """
    arguments: dict[str, Any] = {}
    for name in names:
        column = columns.find(row, name)
        if column is not None:
            arguments[name] = copy_for_user(row[column])
        if name == "seed" and arguments.get(name) is None:
            arguments[name] = seed
    return arguments


def factory_arguments(factory: Any, row: dict[str, Any], seed: int, max_turns: int | None) -> dict[str, Any]:
    """Return the columns that a factory names, and skyrl-gym's `extras` and `env_config` if it names those."""
    named = parameters_of(factory).named
    bound = factory.keywords if isinstance(factory, partial) else {}
    arguments = arguments_from_row([name for name in named if name not in bound], row, seed)
    if "extras" in named:
        arguments["extras"] = _extras(row, bound.get("extras") or {}, max_turns)
    if "env_config" in named and "env_config" not in arguments and _lacks_config(factory):
        arguments["env_config"] = _empty_config()
    return arguments


def reset_with_row(instance: Any, row: dict[str, Any], seed: int) -> Any:
    """Call an object's `reset` with the columns that it names, or with all if it takes `**kwargs`."""
    if not hasattr(instance, "reset"):
        return None
    parameters = parameters_of(instance.reset)
    arguments = {}
    if parameters.var_keyword and _is_gymnasium_wrapper(instance):
        # It hands its keywords on to a game, which would refuse a column that it does not know.
        arguments = arguments_from_row(["seed"], row, seed)
    elif parameters.var_keyword:
        arguments = copy_for_user(row)
    arguments |= arguments_from_row(parameters.named, row, seed)
    return event_loop.resolved(instance.reset(**arguments))


def _is_gymnasium_wrapper(instance: Any) -> bool:
    """Whether an object wraps another environment. In Gymnasium and GEM, `unwrapped` is the innermost one."""
    return getattr(instance, "unwrapped", instance) is not instance


def _extras(row: dict[str, Any], bound: Mapping[str, Any], max_turns: int | None) -> dict[str, Any]:
    """Return skyrl-gym's `extras`: a copy of the row, with the values that the user has bound, and `max_turns`.

    That is the lower of the run's limit and the row's. Many environments give a reward only on what they take to be
    the last turn, so they must know when the run will stop them.
    """
    extras = copy_for_user(row) | dict(bound)
    if max_turns is not None:
        row_limit = extras.get("max_turns")
        if row_limit is None and isinstance(extras.get("extra_info"), Mapping):
            row_limit = extras["extra_info"].get("max_turns")
        extras["max_turns"] = min(max_turns, int(row_limit or max_turns))
    return extras


def _lacks_config(factory: Any) -> bool:
    """Whether `env_config` is neither bound nor given a default by the user."""
    parameter = inspect.signature(factory).parameters.get("env_config")
    return parameter is None or parameter.default is None or parameter.default is parameter.empty


def _empty_config() -> Any:
    """Return an empty config. skyrl-gym's own environments expect OmegaConf's, and bring that library with them."""
    if find_spec("omegaconf") is None:
        return {}
    from omegaconf import DictConfig

    return DictConfig({})
