"""An agent that is a Python function. A plain one gets a thread for each episode, and `async` ones share a loop."""

import inspect
import ssl
import threading
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

import openai

from reroll.data.rows import columns
from reroll.errors import InputError, excerpt, first_line, nearest
from reroll.images.image import Image
from reroll.images.marks import with_parts
from reroll.images.values import copy_for_user
from reroll.records import Example
from reroll.rollouts.agents.base import Assignment, Finish, Outcome, Stop, outcome_of
from reroll.rollouts.interaction import has_prompt
from reroll.usercode import event_loop
from reroll.usercode.signatures import function_name, parameters_through_decorators

_CONNECTION = ("client", "base_url", "api_key")
_ALWAYS_GIVEN = ("prompt", "seed", *_CONNECTION)


class FunctionAgent:
    default_concurrency = 1024

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parameters = parameters_through_decorators(function)
        self._is_async = _is_async(function)
        # Loading the certificates takes longer than all the rest of making a client, so it is done once.
        self._http_settings: dict[str, Any] = {"verify": ssl.create_default_context(), "trust_env": False}

        accepts = self._parameters.accepts
        if not (accepts("client") or (accepts("base_url") and accepts("api_key"))):
            raise InputError(
                f"agent: {function_name(function)} could not reach the model. "
                "Give it the parameter `client`, or the parameters `base_url` and `api_key`."
            )

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse a row that lacks a column for one of the function's required parameters."""
        if "prompt" in self._parameters.required and not any(map(has_prompt, examples)):
            raise InputError(
                f"agent: {function_name(self._function)} takes `prompt`, and the data has none. Its columns are "
                f"{excerpt(list(examples[0].columns), 200)}. Pass --prompt-column NAME, or take a column by its name."
            )
        required = [name for name in self._parameters.required if name not in _ALWAYS_GIVEN]
        for example in examples:
            available = self._row_values(example)
            for name in required:
                if name not in available:
                    names = [str(column) for column in example.columns]
                    raise InputError(
                        f"agent: {function_name(self._function)} takes `{name}`, and {example.where} has no such "
                        f"column.{nearest(name, names)} It has {excerpt(names, 200)}."
                    )

    def named_columns(self, example: Example) -> set[str]:
        """Return the columns of a row that the function may read, which is all of them if it takes **kwargs."""
        if self._parameters.var_keyword:
            return set(example.columns)
        return self.parameter_columns(example)

    def parameter_columns(self, example: Example) -> set[str]:
        """Return the columns of a row that match one of the function's parameters, in any letter case."""
        return {column for column in example.columns if columns.find([column], *self._parameters.named)}

    def start(self, assignment: Assignment, finish: Finish) -> Stop:
        """Start one episode in the background, and return a function that tries to stop it.

        A plain function gets a thread of its own, and an `async` one runs on the shared event loop. Either way,
        `finish` is called with the outcome.
        """
        if not self._is_async:
            thread = threading.Thread(
                target=self._run, args=[assignment, finish], name="reroll-agent", daemon=True
            )
            thread.start()
            # A thread cannot be ended. It is left behind, with a key that no longer works.
            return lambda: None

        future = event_loop.start(self._run_async(assignment, finish))

        def cancel() -> None:
            future.cancel()
            event_loop.replace_if_blocked()  # A coroutine that never awaits would hold up all later episodes.

        return cancel

    def _run(self, assignment: Assignment, finish: Finish) -> None:
        """Call a plain agent function with an OpenAI client of its own, and pass its reward or error to `finish`."""
        try:
            with ExitStack() as stack:
                arguments = self._arguments(assignment)
                if self._parameters.accepts("client"):
                    http_client = openai.DefaultHttpxClient(**self._http_settings)
                    client = openai.OpenAI(**_connection(assignment), http_client=http_client)
                    arguments["client"] = stack.enter_context(client)
                outcome = outcome_of(event_loop.resolved(self._function(**arguments)))
        except BaseException as error:
            outcome = _raised(error)
        finish(outcome)

    async def _run_async(self, assignment: Assignment, finish: Finish) -> None:
        """Await an `async` agent function with an OpenAI client of its own, and pass its outcome to `finish`."""
        try:
            async with AsyncExitStack() as stack:
                arguments = self._arguments(assignment)
                if self._parameters.accepts("client"):
                    http_client = openai.DefaultAsyncHttpxClient(**self._http_settings)
                    client = openai.AsyncOpenAI(**_connection(assignment), http_client=http_client)
                    arguments["client"] = await stack.enter_async_context(client)
                outcome = outcome_of(await self._function(**arguments))
        except BaseException as error:  # Even SystemExit must not end the loop that all episodes share.
            outcome = _raised(error)
        finish(outcome)

    def _arguments(self, assignment: Assignment) -> dict[str, Any]:
        """Return the keyword arguments for one episode's call of the function, all but the client.

        A column named `seed`, or a seed that `functools.partial` has bound, wins over the group's seed.
        """
        offered = self._without_bound({"seed": assignment.seed}) | self._row_values(assignment.example)
        if isinstance(offered.get("prompt"), list):
            offered["prompt"] = with_parts(offered["prompt"], _openai_part)
        offered |= {"base_url": assignment.base_url, "api_key": assignment.api_key}
        return {
            name: copy_for_user(value) for name, value in offered.items() if self._parameters.accepts(name)
        }

    def _row_values(self, example: Example) -> dict[str, Any]:
        """Return a row's values by the names under which the function may take them."""
        values = {str(name): value for name, value in example.columns.items()}
        if example.answer is not None and "answer" in self._parameters.named:
            values["answer"] = example.answer
        if example.images:
            by_name = {"image": example.images[0], "images": list(example.images)}
            values |= {name: value for name, value in by_name.items() if name in self._parameters.named}
        for name in self._parameters.named:
            column = columns.find(example.columns, name)  # It may be spelt in another case.
            if column is not None:
                values[name] = example.columns[column]
        # A plain prompt that was wrapped as a chat is given as its text, since the agent writes its own messages.
        values["prompt"] = example.prompt if example.plain_prompt is None else example.plain_prompt
        return self._without_bound(values)

    def _without_bound(self, values: dict[str, Any]) -> dict[str, Any]:
        """Leave out the arguments that `functools.partial` has bound, so that they keep the user's values."""
        bound = getattr(self._function, "keywords", {})
        return {name: value for name, value in values.items() if name not in bound}


def _openai_part(image: Image) -> dict[str, Any]:
    """Return an image as a part of a message that an agent can send as it is."""
    return {"type": "image_url", "image_url": {"url": image.as_url()}}


def _is_async(function: Callable[..., Any]) -> bool:
    """Whether a function or a callable object is `async`, under any decorators and `functools.partial`."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return True
    inner = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return inner is not None and _is_async(inner)


def _connection(assignment: Assignment) -> dict[str, Any]:
    """Return a client's settings. It has no time-out, since a reply may wait behind those of many other episodes."""
    return {"base_url": assignment.base_url, "api_key": assignment.api_key, "timeout": None}


def _raised(error: BaseException) -> Outcome:
    return Outcome(failure=f"the agent raised {type(error).__name__}: {first_line(error)}")
