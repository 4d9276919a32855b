"""An environment in Gymnasium's form, whose actions are text, and whose observations are text or images."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from reroll.errors import excerpt
from reroll.images.values import is_picture
from reroll.records import Message
from reroll.rollouts.envs.base import Env, Step, as_reward, has_methods
from reroll.rollouts.envs.step_tool import step_is_a_tool
from reroll.rollouts.tools.outputs import as_observation, is_observation_with_info, with_opening
from reroll.usercode import event_loop

_VALUES_OF_A_STEP = ("observation", "reward", "terminated", "truncated", "info")


class GymnasiumEnv(Env):
    has_steps = True
    may_draw_in_steps = True

    def __init__(self, instance: Any, reset_once: Callable[[], Any]) -> None:
        super().__init__(instance)
        observation, info = reset_once()
        self._opening = _as_shown(observation, info)

    @staticmethod
    def fits(instance: Any, reset_once: Callable[[], Any]) -> bool:
        """Whether an object is in Gymnasium's form: its `step` is no tool, and `reset` gives (observation, info)."""
        if not has_methods(instance, "reset", "step") or step_is_a_tool(instance):
            return False
        return is_observation_with_info(reset_once())

    def reset(self, prompt: list[Message]) -> list[Message]:
        """Return the prompt, followed by the game's first observation unless that is empty."""
        has_said_something = any(message["content"] for message in self._opening)
        return with_opening(prompt, self._opening) if has_said_something else prompt

    def step(self, text: str) -> Step:
        """Send a turn's text as the action, and read Gymnasium's five values."""
        result = event_loop.resolved(self.instance.step(text))
        if not isinstance(result, tuple | list) or len(result) != len(_VALUES_OF_A_STEP):
            raise TypeError(
                f"step returned {excerpt(result)}, and not Gymnasium's five values: {', '.join(_VALUES_OF_A_STEP)}"
            )
        observation, reward, terminated, truncated, info = result
        return Step(
            observations=_as_shown(observation, info),
            reward=as_reward(reward or 0),
            done=bool(terminated or truncated),
        )


def _as_shown(observation: Any, info: Any) -> list[Message]:
    """Return the messages that show an observation to the model.

    GEM keeps a game's board in `info["suffix"]`, so that and `info["prefix"]` stand around a text. The rest of `info`
    may hold the answer, and is never shown.
    """
    items = observation if isinstance(observation, tuple) else [observation]
    if isinstance(observation, Number | np.ndarray | tuple) and not any(map(is_picture, items)):
        raise TypeError(f"its observation is {excerpt(observation)}, and not text or an image")
    if not isinstance(observation, str) or not isinstance(info, Mapping):
        return as_observation(observation)
    parts = [info.get("prefix"), observation, info.get("suffix")]
    texts = [part for part in parts if isinstance(part, str) and part]
    return as_observation("\n".join(texts))
