"""Users' reward functions, called as TRL calls them.

A function is called once a batch, with keywords: `prompts`, `completions` and the like, and each column of the data as
a list. It gets only those that it accepts, each as a copy. It may be async, and runs under `reward_timeout`.
"""

import inspect
import json
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from reroll.data.rows import columns
from reroll.errors import USER_FAILURES, InputError, RewardError, excerpt, nearest
from reroll.images.image import Image
from reroll.images.values import copy_for_user
from reroll.records import Example
from reroll.rewards.base import Reward, RewardBatch
from reroll.rewards.functions.results import as_scores, listed_if_lazy
from reroll.usercode import event_loop
from reroll.usercode.signatures import function_name, parameters_of, reads_unnamed
from reroll.usercode.watchdog import RewardTimeout, Watchdog

_MAIN_ARGUMENTS = ("prompts", "completions", "completion_ids")
_BUILT_IN_ARGUMENTS = (
    *_MAIN_ARGUMENTS,
    "trainer_state",
    "log_metric",
    "log_extra",
    "loss_mask",
    "environments",
)
# As in TRL, a function gets `prompts` and `completions` in place of these columns.
_WITHHELD_COLUMNS = ("prompt", "completion")
_OUR_MODULES = ("reroll.rewards.", "reroll.usercode.")

_Builders = dict[str, Callable[[], Any]]  # For each keyword, a function that builds its value.


class FunctionReward(Reward):
    """A user's reward function with TRL's signature, which scores a whole batch in one call."""

    pass_mark = 1.0

    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self.name = function_name(function)
        self._function = function
        self._timeout = timeout
        self._parameters = parameters_of(function)
        self._reads_unnamed = reads_unnamed(function)
        self._columns: list[str] = []  # of all the data that has been checked
        if self._parameters.var_keyword is None and not self._parameters.takes_completions:
            raise InputError(
                f"reward: {self.name} takes no `completions`. Write it as "
                "`def reward(prompts, completions, **columns)`, returning one number for each completion."
            )

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse data that lacks a column which the function requires, and remember the columns that it has."""
        available = list(dict.fromkeys(column for example in examples for column in example.columns))
        for name in self._parameters.required:
            is_column = name not in _WITHHELD_COLUMNS and columns.find(available, name)
            is_gold_answer = name == "answer" and _has_gold_answers(examples)
            is_image = name in columns.IMAGES and any(example.images for example in examples)
            if name in _BUILT_IN_ARGUMENTS or is_column or is_gold_answer or is_image:
                continue

            offered = [*_MAIN_ARGUMENTS, *(column for column in available if column not in _WITHHELD_COLUMNS)]
            source, _, _ = examples[0].where.rpartition(",")  # "data.jsonl, line 1" gives "data.jsonl".
            raise InputError(
                f"reward: {self.name} needs `{name}`, which is not given for {source}."
                f"{nearest(name, offered)} Add that column, or take one of {excerpt(offered, 300)}."
            )
        self._columns = list(dict.fromkeys([*self._columns, *available]))

    def named_columns(self) -> set[str] | None:
        """Return the columns that the function's parameters name, or None if it may read any through its **kwargs."""
        if self._reads_unnamed:
            return None
        return set(self._columns_by_parameter().values())

    def score(self, batch: RewardBatch) -> list[float | None]:
        wait = self.begin(batch)
        return wait()

    def begin(self, batch: RewardBatch) -> Callable[[], list[float | None]]:
        """Call the function, and return a function that gives its checked scores. An async one runs on meanwhile."""
        count = len(batch.completions)
        watchdog = Watchdog(self.name, self._timeout)
        result = watchdog.call(partial(self._call_naming_errors, batch))
        if not inspect.iscoroutine(result):
            return lambda: as_scores(result, count, self.name)

        future = event_loop.start(self._await_naming_errors(result))
        return lambda: as_scores(self._wait_for(future), count, self.name)

    def _wait_for(self, future: Future[Any]) -> Any:
        """Return an async reward's result, or cancel it and raise if it takes longer than the time-out."""
        try:
            return future.result(self._timeout)
        except TimeoutError:
            event_loop.replace_if_blocked()
            raise RewardTimeout(self.name, self._timeout) from None
        finally:
            future.cancel()

    def _call(self, batch: RewardBatch) -> Any:
        """Call the user's function on the batch, building only those of TRL's arguments that it accepts."""
        builders = self._column_builders(batch) | self._built_in_builders(batch)
        arguments = {name: build() for name, build in builders.items() if self._parameters.accepts(name)}
        return self._function(**arguments)

    def _call_naming_errors(self, batch: RewardBatch) -> Any:
        """Call the user's function, and turn whatever it raises into an error that names this reward."""
        try:
            result = self._call(batch)
            # A generator does its work, and raises its errors, only as it is read.
            return listed_if_lazy(result, len(batch.completions))
        except USER_FAILURES as error:
            raise self._failure(error, batch) from error

    async def _await_naming_errors(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Await the user's coroutine, and turn whatever it raises into an error that names this reward."""
        try:
            return await coroutine
        except USER_FAILURES as error:
            raise self._failure(error) from error

    def _failure(self, error: BaseException, batch: RewardBatch | None = None) -> Exception:
        """Build the error to report for an exception of the user's function, with a hint if it lacked token ids."""
        _drop_our_frames(error)
        message = f"The reward {self.name} raised {type(error).__name__}: {error}"

        lacks_ids = batch is not None and batch.ids is None
        wants_ids = "completion_ids" in self._parameters.named
        tripped_on_none = isinstance(error, TypeError) and "NoneType" in str(error)
        if lacks_ids and wants_ids and tripped_on_none:
            return InputError(f"{message}. A file of texts has no completion_ids. Try it with `reroll eval`.")
        return RewardError(message)

    def _columns_by_parameter(self) -> dict[str, str]:
        """Map each parameter that names a column to the data's spelling of it, as `gold_answer` to "Gold Answer"."""
        matches = {name: columns.find(self._columns, name) for name in self._parameters.named}
        return {name: column for name, column in matches.items() if column}

    def _column_builders(self, batch: RewardBatch) -> _Builders:
        """Map each keyword under which a column can be passed to a function that lists its values in the batch."""

        def values_of(column: str) -> list[Any]:
            return [copied(example.columns.get(column)) for example in batch.examples]

        # A column can be passed under its normalised name, its name in the data, or a matching parameter's name. Where
        # two columns would get one keyword, the later rule wins.
        column_by_keyword = {columns.normal(column): column for column in self._columns}
        column_by_keyword |= {column: column for column in self._columns}
        column_by_keyword |= self._columns_by_parameter()
        builders: _Builders = {
            keyword: partial(values_of, column)
            for keyword, column in column_by_keyword.items()
            if keyword not in _WITHHELD_COLUMNS
        }

        # Where no column has that name, `answer` is the gold answer, wherever the data keeps it.
        wants_gold = "answer" in self._parameters.named and "answer" not in builders
        if wants_gold and ("answer" in self._parameters.required or _has_gold_answers(batch.examples)):
            builders["answer"] = lambda: [copied(example.answer) for example in batch.examples]
        return self._image_builders(batch) | builders

    def _image_builders(self, batch: RewardBatch) -> _Builders:
        """Offer each row's `images`, and its first as `image`, to a function that names them."""
        builders: _Builders = {
            "images": lambda: [copied(list(example.images)) for example in batch.examples],
            "image": lambda: [copied(next(iter(example.images), None)) for example in batch.examples],
        }
        has_images = any(example.images for example in batch.examples)
        wanted = self._parameters.named if has_images else self._parameters.required
        return {name: build for name, build in builders.items() if name in wanted}

    def _built_in_builders(self, batch: RewardBatch) -> _Builders:
        """Map each of TRL's keywords that is not a column of the data to a function that builds its value."""
        named = self._parameters.named
        count = len(batch.completions)
        reads_state = self._reads_unnamed or "trainer_state" in named

        builders: _Builders = {
            "prompts": lambda: [copied(example.prompt) for example in batch.examples],
            "completions": lambda: [copied(completion) for completion in batch.completions],
            "completion_ids": lambda: [list(ids) for ids in batch.ids] if batch.ids else [None] * count,
            "trainer_state": lambda: batch.state.for_trl(reads_state),
            "log_metric": lambda: partial(_log_metric, batch, self.name),
            "log_extra": lambda: partial(_log_extra, batch),
        }
        if batch.episodes or "loss_mask" in named:
            builders["loss_mask"] = lambda: _loss_masks(batch)
        if batch.environments or "environments" in named:
            builders["environments"] = lambda: list(batch.environments or [None] * count)
        return builders


def copied(value: Any) -> Any:
    """Deep-copy a list, a dict or an image, so that a function which changes its arguments does not change the data."""
    return copy_for_user(value) if isinstance(value, list | dict | Image) else value


def _has_gold_answers(examples: Sequence[Example]) -> bool:
    return any(example.answer is not None for example in examples)


def _loss_masks(batch: RewardBatch) -> list[list[int]]:
    """Mark each completion's tokens with 1 where the model wrote them, and 0 where a tool or an environment did."""
    if batch.episodes:
        return [list(map(int, episode.loss_mask)) for episode in batch.episodes]
    if batch.ids:
        return [[1] * len(ids) for ids in batch.ids]
    return [[] for _ in batch.completions]


def _log_metric(batch: RewardBatch, reward_name: str, name: str, value: float) -> None:
    """Record a reward function's own metric on the batch, as REWARD/NAME."""
    batch.logged[f"{reward_name}/{name}"] = float(value)


def _log_extra(batch: RewardBatch, name: str, values: Sequence[Any]) -> None:
    """Record a reward function's own column on the batch, as plain JSON values. Other objects become their text."""
    listed = values.tolist() if hasattr(values, "tolist") else list(values)
    as_json = json.dumps(listed, default=str, skipkeys=True)
    batch.extras[name] = json.loads(as_json)


def _drop_our_frames(error: BaseException) -> None:
    """Cut reroll's own frames from the start of an error's traceback, so that it begins in the user's code."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        module = entry.tb_frame.f_globals.get("__name__", "")
        if not module.startswith(_OUR_MODULES):
            break
        entry = entry.tb_next
    error.__traceback__ = entry
