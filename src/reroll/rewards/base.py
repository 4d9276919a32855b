"""What every reward takes and gives.

A `Reward` turns a `RewardBatch` into a number for each completion, or None where it has no score. It is first checked
against the data, then loaded, then asked for scores round after round, and at last closed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from reroll.conversation.reasoning import without_reasoning
from reroll.records import Episode, Example, Text
from reroll.terminal import log


@dataclass(frozen=True)
class RunState:
    """How far training is, in the words of transformers' TrainerState."""

    global_step: int = 0
    max_steps: int | None = None
    epoch: float = 0.0
    num_train_epochs: int = 0

    def for_trl(self, is_read: bool) -> Any:
        """Return this state as a transformers TrainerState if the reward function reads it, and else as it is.

        Importing transformers takes seconds, which a function that ignores the state should not cost.
        """
        if not is_read:
            return self
        from reroll.distributed import ranks
        from reroll.models.interop import trainer_state

        is_main = ranks.is_main()
        return trainer_state(**asdict(self), is_world_process_zero=is_main, is_local_process_zero=is_main)


@dataclass(frozen=True)
class RewardBatch:
    """Completions to score, group by group, each with the example that prompted it."""

    examples: list[Example]
    completions: list[Text]  # A completion is a chat where its prompt is one.
    ids: list[list[int]] | None = None  # under the policy's tokenizer
    group_size: int = 1
    as_chat: bool = False  # whether the policy got plain prompts as user messages
    state: RunState = RunState()
    # The rewards fill these two: `logged` with metrics, where an int is a count, and `extras` with columns that
    # have a value for each completion.
    logged: dict[str, float] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    episodes: list[Episode] | None = None
    environments: list[Any] | None = None
    # The completions as the model wrote them, before reasoning and tool calls were set apart.
    texts: list[str] | None = None
    # The completions without their reasoning. Sampled ones need this, since a prompt may have opened the reasoning.
    final_texts: list[str] | None = None

    def answers(self) -> list[str]:
        """Return what the model said in each completion, outside its reasoning. This is what a verifier reads."""
        return self.final_texts or [without_reasoning(completion) for completion in self.completions]

    def select(self, rows: Sequence[int]) -> "RewardBatch":
        """Return a batch that has only these completions, as one group. It logs its metrics to this batch."""

        def selected(values: list[Any] | None) -> Any:
            return [values[row] for row in rows] if values else values

        return replace(
            self,
            examples=selected(self.examples),
            completions=selected(self.completions),
            ids=selected(self.ids),
            episodes=selected(self.episodes),
            environments=selected(self.environments),
            texts=selected(self.texts),
            final_texts=selected(self.final_texts),
            group_size=len(rows),
            extras={},
        )


@dataclass(frozen=True)
class Scores:
    """Rewards for a batch's completions. None means that a completion could not be scored."""

    total: list[float | None]
    parts: dict[str, list[float | None]]  # each reward by itself, before weighting
    correct: list[bool] | None  # None where no reward says what is correct
    logged: dict[str, float]  # the metrics that reward functions asked to have logged
    extras: dict[str, list[Any]]  # the columns that they logged, with a value for each completion


@dataclass(frozen=True)
class JudgeConfig:
    judge_model: str | None
    rubric: str
    judge_concurrency: int
    judge_timeout: float
    judge_temperature: float
    judge_max_tokens: int | None


class Reward:
    """The base of all rewards. A subclass needs only a name and `score`."""

    name: str
    pass_mark: float | None = None  # the score from which a completion counts as correct, if there is one
    is_verifier = False
    _has_noted_images = False

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse data that could not be scored. This runs before any model loads."""

    def note_unseen_images(self, examples: Sequence[Example]) -> None:
        """Warn, once, that this reward reads only the text of rows that have images."""
        if not self._has_noted_images and any(example.images for example in examples):
            log.warning("The reward %s reads only text, and will not see the rows' images.", self.name)
            self._has_noted_images = True

    def named_columns(self) -> set[str] | None:
        """Return the checked data's columns that it reads, beside the gold answer, or None if it may read any."""
        return set()

    def load(self) -> None:
        """Load whatever is slow to load, such as a model. This runs once the input is known to be good."""

    def unsharded(self) -> AbstractContextManager[object]:
        """Return a context that gathers any sharded weights. All ranks enter it together, and may then score alone."""
        return nullcontext()

    def metadata(self) -> dict[str, Any]:
        """Return what the run folder should record about this reward."""
        return {}

    def fingerprint(self) -> str | None:
        """Return a digest of the loaded reward's weights, or None if it has none."""
        return None

    def score(self, batch: RewardBatch) -> list[float | None]:
        """Return a score for each completion, with None where there is none."""
        raise NotImplementedError

    def begin(self, batch: RewardBatch) -> Callable[[], list[float | None]]:
        """Start scoring, if that can go on in the background, and return a function that waits for the scores."""
        return partial(self.score, batch)

    def close(self) -> None:
        """End any processes and connections."""


class NoReward(Reward):
    """Gives every completion 0, for a run whose advantages come from elsewhere."""

    name = "none"

    def score(self, batch: RewardBatch) -> list[float | None]:
        return [0.0] * len(batch.completions)


class OwnReward(Reward):
    """Passes on the reward that each episode's environment or agent gave."""

    pass_mark = 1.0

    def __init__(self, name: str) -> None:
        self.name = name

    def score(self, batch: RewardBatch) -> list[float | None]:
        episodes = batch.episodes or []
        return [episode.own_reward for episode in episodes]
