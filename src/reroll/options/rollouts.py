"""Options for drawing episodes and scoring them: sampling, tools, environments, rewards and judges."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from reroll.options import needs
from reroll.options.base import (
    Count,
    Location,
    Natural,
    NonEmptyText,
    NonNegative,
    Options,
    Positive,
    Several,
)
from reroll.options.facts import AlsoCalled, Displaces, Fact, Names


class JudgeOptions(Options):
    topic: ClassVar[str] = "Judge"

    judge_model: Annotated[str | None, needs.A_JUDGE_SERVER, Fact.PER_TASK] = None
    """The model that a judge server should use. Needed unless the server has just one."""
    rubric: Annotated[
        Location, Names("file", built_in=("dialogue", "summary")), needs.A_JUDGE_SERVER, Fact.PER_TASK
    ] = "dialogue"
    """What a judge looks for: `dialogue`, `summary`, or a text file of your own."""
    judge_concurrency: Annotated[Count, needs.A_JUDGE_SERVER, Fact.MAY_CHANGE, Fact.PER_TASK] = 8
    """Calls to a judge server that are in flight at once."""
    judge_timeout: Annotated[Positive, needs.A_JUDGE_SERVER, Fact.MAY_CHANGE, Fact.PER_TASK] = 120.0
    """Seconds that one call to a judge may take before it is tried again."""
    judge_temperature: Annotated[NonNegative, needs.A_JUDGE_SERVER, Fact.PER_TASK] = 0.0
    """The judge's sampling temperature. A server that refuses it uses its own."""
    judge_max_tokens: Annotated[Count | None, needs.A_JUDGE_SERVER, Fact.MAY_CHANGE, Fact.PER_TASK] = None
    """The longest reply of a judge, with its reasoning. By default, the server's own limit."""


class RewardOptions(JudgeOptions):
    topic: ClassVar[str] = "Reward"

    reward: Annotated[
        Several[Any],
        Field(min_length=1),
        Names("function"),
        Fact.STUDY_INPUT,
        Fact.IN_MODEL_CARD,
        AlsoCalled("reward_funcs"),
        Fact.PER_TASK,
        Displaces("reward_weights", "pass_reward", "pass_threshold"),
    ]
    """`math`, `choice`, `exact`, `json`, `code`, `countdown`, `model:NAME`, `judge:URL`, `file.py:function` or `module:function`. Repeatable."""  # noqa: E501
    reward_weights: Annotated[Several[float] | None, Fact.PER_TASK] = None
    """One weight for each reward. By default they are added up."""
    reward_timeout: Annotated[Positive, needs.SAMPLING, Fact.MAY_CHANGE, Fact.PER_TASK] = 600.0
    """Seconds that a reward function may take on one batch before it is named and stopped."""
    on_reward_error: Annotated[Literal["stop", "skip"], needs.SAMPLING, Fact.MAY_CHANGE, Fact.PER_TASK] = (
        "stop"
    )
    """When a reward function fails or hangs: stop, or leave just the completions that it fails on unscored."""
    pass_reward: Annotated[str | None, needs.PASS_AT_K, Fact.PER_TASK] = None
    """Among several rewards, the name of the one that says what is correct, for pass@k."""
    pass_threshold: Annotated[float | None, needs.PASS_AT_K, Fact.PER_TASK] = None
    """The score from which a completion passes, under a reward that is no verifier. 1 for a function."""

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"reward_weights has {len(self.reward_weights)} values for {len(self.reward)} rewards. "
                "Give one weight for each reward."
            )
        return self


class SamplingOptions(Options):
    topic: ClassVar[str] = "Sampling"

    max_new_tokens: Annotated[
        Count | None,
        needs.SAMPLING,
        Fact.KEPT_FOR_CHAT,
        Fact.STUDY_INPUT,
        Fact.IN_MODEL_CARD,
        AlsoCalled("max_completion_length"),
        Fact.PER_TASK,
    ] = None
    """The longest completion. By default 256, or half of a shorter context."""
    temperature: Annotated[NonNegative, needs.SAMPLING, Fact.KEPT_FOR_CHAT] = 1.0
    """The sampling temperature. 0 is greedy, which only evaluation allows."""
    stop: Annotated[
        Several[NonEmptyText], needs.SAMPLING, Fact.KEPT_FOR_CHAT, Fact.FREE_TEXT, Fact.PER_TASK
    ] = []
    """Text that ends a completion, and stays in it. Repeatable."""


class FilterOptions(SamplingOptions):
    topic: ClassVar[str] = "Sampling"

    top_p: Annotated[float, Field(gt=0, le=1), needs.A_TEMPERATURE] = 1.0
    """Sample from the likeliest tokens that make up this much probability."""
    top_k: Annotated[Natural, needs.A_TEMPERATURE] = 0
    """Sample from this many of the likeliest tokens. 0 is all."""


class AgentOptions(Options):
    topic: ClassVar[str] = "Agents, tools and environments"

    tools: Annotated[
        Several[Any], Names("function"), Fact.IN_MODEL_CARD, Fact.PER_TASK, Displaces("agent")
    ] = []
    """A function that the model may call, as `file.py:name`, or a server: `mcp:COMMAND` or `mcp:URL`. Repeatable."""
    environment: Annotated[
        Any,
        Names("function"),
        Fact.IN_MODEL_CARD,
        AlsoCalled("environment_factory"),
        Fact.PER_TASK,
        Displaces("agent"),
    ] = None
    """What makes a Gymnasium, TextArena, TRL or skyrl-gym environment, as `file.py:name`. Or `openenv:URL`."""
    agent: Annotated[
        Any, Names("function"), Fact.IN_MODEL_CARD, Fact.PER_TASK, Displaces("tools", "environment")
    ] = None
    """An agent that calls an OpenAI-style API and returns its reward: `file.py:function`, or `command:PROGRAM`."""
    max_turns: Annotated[
        Count | None, needs.EPISODES, AlsoCalled("max_tool_calling_iterations"), Fact.PER_TASK
    ] = None
    """The most turns of the model in an episode. An agent has 128 by default."""
    max_turn_tokens: Annotated[Count | None, needs.EPISODES, Fact.PER_TASK] = None
    """The most tokens that the model may write in one turn."""
    max_observation_tokens: Annotated[Count, needs.OBSERVATIONS, Fact.PER_TASK] = 1024
    """A longer reply of a tool or an environment is cut."""
    episode_concurrency: Annotated[Count | None, needs.EPISODES, Fact.MAY_CHANGE, Fact.PER_TASK] = None
    """The most episodes that are open at once. By default 1,024, or four for each core if the agent is a command."""
    tool_timeout: Annotated[Positive, needs.EPISODES, Fact.MAY_CHANGE, Fact.PER_TASK] = 60.0
    """Seconds for a call to a tool or an environment, or between an agent's requests. Then the episode fails."""
    tool_concurrency: Annotated[Natural, needs.OBSERVATIONS, Fact.MAY_CHANGE, Fact.PER_TASK] = 64
    """Calls that may run at once. 0 makes them one at a time on the main thread, for code that needs it."""

    @model_validator(mode="after")
    def _agent_stands_alone(self) -> Self:
        if self.agent is not None and (self.tools or self.environment is not None):
            raise ValueError(
                "agent: it brings its own tools and environment. Remove the options tools and environment."
            )
        return self

    @model_validator(mode="after")
    def _has_problems(self) -> Self:
        if self.needs_data and getattr(self, "data", None) is None:
            raise ValueError(
                "data is required: pass --data, or set it in a recipe. A data file, a saved datasets folder or a "
                "Hub name (`owner/name:split`)."
            )
        return self

    @property
    def needs_data(self) -> bool:
        """Whether `data` must be given. An environment may make its own problems."""
        return self.environment is None

    @property
    def has_episodes(self) -> bool:
        """Whether a rollout may have several turns, through tools, an environment or an agent."""
        return bool(self.tools) or self.environment is not None or self.has_agent

    @property
    def has_agent(self) -> bool:
        return self.agent is not None


class RolloutOptions(AgentOptions, RewardOptions):
    reward: Several[Any] = []
    """`math`, `choice`, `exact`, `json`, `code`, `countdown`, `model:NAME`, `judge:URL`, `file.py:function` or `module:function`. Repeatable."""  # noqa: E501

    @property
    def needs_reward(self) -> bool:
        """Whether `reward` must be given. An environment or an agent may bring its own."""
        return self.environment is None and self.agent is None

    @model_validator(mode="after")
    def _has_a_reward(self) -> Self:
        if self.needs_reward and not self.reward:
            about = type(self).model_fields["reward"].description
            raise ValueError(f"reward is required: pass --reward, or set it in a recipe. {about}")
        return self
