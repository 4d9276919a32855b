"""An episode on an OpenEnv server. The model acts through tools: the server's own, or one that takes its action."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from reroll.conversation.reasoning import without_reasoning
from reroll.records import Message
from reroll.rollouts.envs.base import Env, Step, as_reward
from reroll.rollouts.envs.openenv_server import Session
from reroll.rollouts.tools.described import DescribedTool, ServerError
from reroll.rollouts.tools.functions import Tool
from reroll.rollouts.tools.mcp import read_result
from reroll.rollouts.tools.outputs import ServerReply, as_observation, with_opening

_ACTION_TOOL = "step"
_AFTER_THE_END = "The episode is over."


class OpenEnv(Env):
    has_steps = True

    def __init__(self, session: Session, reset_once: Callable[[], Any]) -> None:
        super().__init__(session)
        self._session = session
        self._opening = _as_text(reset_once()["observation"])
        self._tools = self._make_tools()
        self._reward_this_turn = 0.0
        self._is_done = False

    @property
    def takes_text(self) -> bool:
        return self._session.server.takes_text

    @property
    def tools(self) -> list[Tool]:
        return self._tools

    def reset(self, prompt: list[Message]) -> list[Message]:
        return with_opening(prompt, as_observation(self._opening)) if self._opening else prompt

    def step(self, text: str) -> Step:
        """Send a turn's text as the action's one field. This is for a model that cannot call tools."""
        field = self._session.server.text_field
        assert field is not None
        observation = self._take_action({field: without_reasoning(text)})
        return self.step_from_replies(as_observation(observation))

    def step_from_replies(self, replies: list[Message]) -> Step:
        """Combine a turn's replies into one step, whose reward is the sum over the actions of that turn."""
        reward = self._reward_this_turn
        self._reward_this_turn = 0.0
        return Step(replies, as_reward(reward), self._is_done)

    def _make_tools(self) -> list[Tool]:
        """Return the tools through which the model acts: the server's MCP tools, or one that takes its action."""
        server = self._session.server
        if server.takes_text:  # The model cannot call tools, so each turn's text is sent as the action.
            return []
        if not server.serves_mcp_tools:
            description = server.action_schema.get("description") or "Act in the environment."
            return [DescribedTool(_ACTION_TOOL, description, server.action_schema, self._take_action)]

        tools: list[Tool] = []
        for tool in self._session.list_tools():
            call = partial(self._call_mcp_tool, tool["name"])
            tools.append(DescribedTool(tool["name"], tool.get("description"), tool["input_schema"], call))
        return tools

    def _take_action(self, action: dict[str, Any]) -> str:
        """Send an action to the server, and return the observation as the model will read it."""
        observation = self._send(action)
        return _AFTER_THE_END if observation is None else _as_text(observation)

    def _call_mcp_tool(self, name: str, arguments: dict[str, Any]) -> str | ServerReply:
        """Call one of the server's MCP tools, and return its result. An error in the result is raised."""
        observation = self._send({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if observation is None:
            return _AFTER_THE_END
        if observation.get("error"):
            raise ServerError(observation["error"]["message"])
        if "result" not in observation:  # The environment has answered with an observation of its own.
            return _as_text(observation)
        return read_result(observation["result"])

    def _send(self, action: dict[str, Any]) -> dict[str, Any] | None:
        """Take a step, keep its reward, and return its observation.

        Once the episode is done, this sends nothing and returns None, since a server would give its reward again.
        """
        if self._is_done:
            return None
        reply = self._session.step(action)
        self._reward_this_turn += reply.get("reward") or 0
        self._is_done = bool(reply.get("done"))
        return dict(reply["observation"])


def _as_text(observation: dict[str, Any]) -> str:
    """Write an observation's filled fields as JSON, or as the text itself where that is the only one.

    `metadata` may hold what the model is not to see. It is shown only where the observation has no other field.
    """
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    if not fields:
        fields = observation.get("metadata") or {}
    filled = {name: value for name, value in fields.items() if value not in (None, "")}
    values = list(filled.values())
    if not values:
        return ""
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return json.dumps(filled, ensure_ascii=False)
