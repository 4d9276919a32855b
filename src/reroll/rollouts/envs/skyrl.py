"""An environment in skyrl-gym's protocol: `init` takes the prompt, and `step` answers the text of each turn."""

from collections.abc import Mapping
from typing import Any

from reroll.errors import excerpt
from reroll.images.values import copy_for_user
from reroll.records import Message
from reroll.rollouts.envs.base import Env, Step, as_reward, has_methods
from reroll.rollouts.tools.outputs import as_messages
from reroll.usercode import event_loop


class SkyrlEnv(Env):
    has_steps = True

    @staticmethod
    def fits(instance: Any) -> bool:
        """Whether an object has the methods of skyrl-gym's protocol."""
        return has_methods(instance, "init", "step")

    def reset(self, prompt: list[Message]) -> list[Message]:
        """Give `init` a copy of the prompt, and return the messages that it makes of it."""
        messages, _ = event_loop.resolved(self.instance.init(copy_for_user(prompt)))
        return as_messages(messages)

    def step(self, text: str) -> Step:
        """Send a turn's text, and read skyrl-gym's dict of observations, reward and done."""
        result = event_loop.resolved(self.instance.step(text))
        if not isinstance(result, Mapping) or "done" not in result:
            raise TypeError(
                f"step returned {excerpt(result)}, and not a dict of observations, reward and done"
            )
        return Step(
            observations=as_messages(result.get("observations") or []),
            reward=as_reward(result.get("reward") or 0),
            done=bool(result["done"]),
        )
