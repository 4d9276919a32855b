"""Starting episodes: making and resetting their environments, and encoding the prompts that those want."""

import json
from dataclasses import dataclass, replace
from typing import Any

from reroll.errors import InputError
from reroll.models.devices import seed_everything
from reroll.models.setup import ModelSetup
from reroll.records import Episode, Example, Message, Prompt
from reroll.rollouts.envs.base import AtCapacity
from reroll.rollouts.envs.generators import generator_states
from reroll.rollouts.envs.threaded import ThreadedEnv
from reroll.rollouts.episode import fail
from reroll.rollouts.loop import CallFailed, EpisodeLoop
from reroll.rollouts.tools.described import DescribedTool
from reroll.rollouts.tools.functions import describe_tools

# Token ids are kept by a prompt's JSON, so that none is encoded twice.
_EncodedPrompts = dict[str, list[int]]


@dataclass(eq=False)
class Attempt:
    """An episode that is being played: its environment, its prompt, and at last its result."""

    group: int  # the index of its prompt
    index_in_group: int
    row_prompt: Prompt  # the prompt of its row of data, before the environment has added to it
    env: ThreadedEnv
    prompt: Prompt | None = None  # its own, which is set once its environment has started
    episode: Episode | None = None  # set when it has ended, or has failed to start
    max_sessions: int | None = None  # the server's capacity, which is set only if a full server refused it


class Starter:
    """Starts a runner's environments, and remembers whether they draw from the global generators."""

    def __init__(self, setup: ModelSetup) -> None:
        self._setup = setup
        self._resets_use_global_rng = False
        self._schemas: dict[tuple[Any, ...], list[dict[str, Any]]] = {}  # by the kind of environment

    def start_all(self, attempts: list[Attempt], loop: EpisodeLoop) -> bool:
        """Make and reset the environments of a batch of episodes, and give each episode its prompt.

        They are reset in parallel, unless they use the global random generators. Then they are reset one at a time,
        each from its group's seed, so that a run repeats and a group shares its problem. The first is always reset
        alone, to find that out. Returns False if another used the generators after all, while they ran in parallel.
        The caller must then make them all again.
        """
        first, *others = attempts
        if not first.env.exists:  # There are only tools, so nothing needs a reset.
            for attempt in attempts:
                attempt.prompt = self._as_chat(attempt.row_prompt)
            return True

        encoded: _EncodedPrompts = {}
        self._start_alone(first, loop, encoded)
        if self._resets_use_global_rng:
            for attempt in others:
                self._start_alone(attempt, loop, encoded)
            return True

        states = generator_states()
        loop.run(self._start(attempt, encoded) for attempt in others)
        self._resets_use_global_rng = generator_states() != states
        return not self._resets_use_global_rng

    def _start_alone(self, attempt: Attempt, loop: EpisodeLoop, encoded: _EncodedPrompts) -> None:
        """Seed the global random generators, reset one environment, and note whether it has used them."""
        seed_everything(attempt.env.seed)
        states = generator_states()
        loop.run([self._start(attempt, encoded)])
        self._resets_use_global_rng |= generator_states() != states

    async def _start(self, attempt: Attempt, encoded: _EncodedPrompts) -> None:
        """Reset an attempt's environment, and give the attempt its own prompt, or else a failed episode."""
        example = attempt.row_prompt.example
        try:
            opening = await attempt.env.reset(self._chat(example))
            attempt.prompt = self._own_prompt(attempt, opening, encoded)
        except CallFailed as failure:
            attempt.episode = Episode(example.prompt)
            fail(attempt.episode, "the environment failed to start", failure)
            if isinstance(failure.error, AtCapacity):
                attempt.max_sessions = failure.error.max_sessions
        except (InputError, IndexError) as error:
            attempt.episode = Episode(example.prompt)
            fail(attempt.episode, "the environment's prompt cannot be used", error)

    def _chat(self, example: Example) -> list[Message]:
        """Return a row's prompt as messages, with any system prompt of the run."""
        chat = self._setup.encoder.conversation(example.prompt)
        assert not isinstance(chat, str)
        return chat

    def _as_chat(self, prompt: Prompt) -> Prompt:
        """Return a row's prompt with its text as messages, for an episode that has only tools."""
        return replace(prompt, example=replace(prompt.example, prompt=self._chat(prompt.example)))

    def _own_prompt(self, attempt: Attempt, opening: list[Message], encoded: _EncodedPrompts) -> Prompt:
        """Tokenize `opening`, the chat with which an environment begins an episode, along with its tools' schemas.

        `encoded` caches the token ids, since the episodes of a group mostly have the same prompt.
        """
        row_example = attempt.row_prompt.example
        template_kwargs = dict(row_example.template_kwargs or {})
        if attempt.env.tools:
            template_kwargs["tools"] = self._schemas_of(attempt.env)
        example = replace(row_example, prompt=opening, template_kwargs=template_kwargs)

        key = json.dumps([opening, template_kwargs], default=repr)
        if key not in encoded:
            (encoded[key],) = self._setup.encoder.prompts([example])
        ids = encoded[key]

        limit = self._longest_prompt()
        if limit is not None and len(ids) > limit:
            raise InputError(f"it has {len(ids)} tokens, and at most {limit} fit")
        return Prompt(example, ids)

    def _longest_prompt(self) -> int | None:
        """Return the most tokens that a prompt may have: `max_prompt_tokens`, and one less than the context."""
        limits = []
        if self._setup.config.max_prompt_tokens:
            limits.append(self._setup.config.max_prompt_tokens)
        if self._setup.source.context:
            limits.append(self._setup.source.context - 1)
        return min(limits, default=None)

    def _schemas_of(self, env: ThreadedEnv) -> list[dict[str, Any]]:
        """Describe an environment's tools. Methods are described once for each class, since that is slow."""
        own_schemas = [tool.schema for tool in env.tools.values() if isinstance(tool, DescribedTool)]
        # Two objects of one class have the same schemas, unless some of their tools come from a server.
        kind = (type(env.instance), *env.tools, repr(own_schemas))
        if kind not in self._schemas:
            self._schemas[kind] = describe_tools(env.tools)
        return self._schemas[kind]
