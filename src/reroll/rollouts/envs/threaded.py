"""An environment as an episode awaits it. The user's code runs on the episode's own thread, under the time-out."""

from functools import partial
from typing import Any

from reroll import seeds
from reroll.models.devices import seed_everything
from reroll.records import Message
from reroll.rollouts.envs.base import Step
from reroll.rollouts.envs.environment import Environment
from reroll.rollouts.loop import EpisodeLoop
from reroll.rollouts.tools.functions import Tool, call_tool


class ThreadedEnv:
    """An environment whose calls are awaited. Each raises `CallFailed` if the user's code raises or hangs."""

    def __init__(self, environment: Environment, loop: EpisodeLoop, seed: int, seeds_each_step: bool) -> None:
        """Wrap an environment. With `seeds_each_step`, each step first seeds the global generators from `seed`."""
        self.seed = seed
        self._environment = environment
        self._loop = loop
        self._seeds_each_step = seeds_each_step
        self._steps = 0

    @property
    def exists(self) -> bool:
        """Whether there is an environment at all. A run may have only tools."""
        return self._environment.factory is not None

    @property
    def instance(self) -> Any:
        """The user's own object, which a reward function may look at."""
        return self._environment.env.instance

    @property
    def tools(self) -> dict[str, Tool]:
        return self._environment.tools

    @property
    def has_steps(self) -> bool:
        return self._environment.env.has_steps

    @property
    def takes_text(self) -> bool:
        return self._environment.env.takes_text

    @property
    def may_draw_in_steps(self) -> bool:
        return self._environment.env.may_draw_in_steps

    @property
    def has_reward(self) -> bool:
        return self._environment.env.has_reward

    async def reset(self, prompt: list[Message]) -> list[Message]:
        """Make the environment, begin its episode, and return the prompt as the environment wants it."""

        def create_and_reset() -> list[Message]:
            self._environment.create()
            return self._environment.env.reset(prompt)

        return await self._loop.call(self, create_and_reset)

    async def step(self, text: str) -> Step:
        """Send the text of one turn to the environment, and return its answer."""
        self._steps += 1

        def seed_and_step() -> Step:
            if self._seeds_each_step:
                seed_everything(seeds.derive(self.seed, "step", self._steps))
            return self._environment.env.step(text)

        return await self._loop.call(self, seed_and_step)

    def step_from_replies(self, replies: list[Message]) -> Step:
        return self._environment.env.step_from_replies(replies)

    async def call_tool(self, name: str, arguments: dict[str, Any], sees_images: bool) -> Message:
        """Call a tool with the model's arguments, and return its reply's `content` and any `images`."""
        return await self._loop.call(self, partial(call_tool, self.tools[name], arguments, sees_images))

    async def final_reward(self) -> float | None:
        return await self._loop.call(self, self._environment.env.final_reward)

    def close(self) -> None:
        """Close the environment. The runner closes a wave's together, whether their episodes have ended or not."""
        self._environment.close()
