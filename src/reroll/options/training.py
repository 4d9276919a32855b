"""Options of the training commands."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from reroll.errors import InputError
from reroll.options import needs
from reroll.options.base import Count, Location, Natural, NonNegative, Positive, Several, Source
from reroll.options.data import CompletionOptions, DataOptions, PairOptions
from reroll.options.facts import AlsoCalled, Fact, Names
from reroll.options.objective import ObjectiveOptions
from reroll.options.rollouts import RewardOptions, SamplingOptions
from reroll.options.stage import TrainingOptions
from reroll.options.tasks import TaskListOptions, TaskSpec, weight_of
from reroll.reuse_setting import ReuseSetting, parse_reuse

_WHY_NO_FILTERS = (
    "training must sample from the whole distribution, or its gradient is that of another policy. "
    "Remove the option; `reroll eval` takes it."
)


def _switch_or_column(value: Any) -> bool | str:
    """Read `curriculum`. A flag gives only text, so the words `true` and `false` are not taken for a column's name."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, str) or not value.strip():
        raise ValueError("It should be true, false, or the name of a column")
    return {"true": True, "false": False}.get(value.lower(), value)


class TrainOptions(ObjectiveOptions, SamplingOptions, TrainingOptions, TaskListOptions, DataOptions):
    """Train a model by RL."""

    command: ClassVar[str] = "train"
    refused: ClassVar[dict[str, str]] = {"top_p": _WHY_NO_FILTERS, "top_k": _WHY_NO_FILTERS}
    base_lr: ClassVar[float] = 1e-5
    task_settings: ClassVar[tuple[str, ...]] = ("weight",)

    data: Source = None
    """A data file, a saved datasets folder or a Hub name (`owner/name:split`). An environment may need none."""
    reference: Annotated[Source, Names("model"), Fact.STARTING_MODEL] = None
    """A model to measure the KL from, in place of the starting one."""
    reference_every: Annotated[Count | None, needs.A_REFERENCE] = None
    """Rounds after which the reference becomes the present policy."""
    teacher: Annotated[Source, Names("model"), Fact.STARTING_MODEL, Fact.IN_MODEL_CARD] = None
    """A model to distil from: minus the reverse KL to it, at each sampled token, is added to the advantage."""
    teacher_coef: Annotated[Positive, needs.A_TEACHER] = 1.0
    """The weight of that term."""
    credit: Annotated[Literal["episode", "turn"], needs.AN_ENVIRONMENT] = "episode"
    """In an environment whose steps have rewards, `turn` compares each turn by the return from that turn on."""
    truncated: Annotated[
        Literal["keep", "mask", "penalize"], AlsoCalled("mask_truncated_completions"), Fact.PER_TASK
    ] = "keep"
    """For a completion that reaches `max_new_tokens`: train on it, leave it out, or lower its reward."""
    truncation_penalty: Annotated[Positive, needs.PENALIZING, Fact.PER_TASK] = 1.0
    """What `penalize` takes off."""
    length_penalty: Annotated[float, Field(ge=0, le=1), Fact.IN_MODEL_CARD, Fact.PER_TASK] = 0.0
    """DAPO's soft penalty: over this last share of `max_new_tokens`, the reward falls linearly by 1."""
    prompts_per_round: Annotated[
        Count, Fact.IN_MODEL_CARD, AlsoCalled("generation_batch_size", "batch_size")
    ] = 16
    """Prompts in a round."""
    group_size: Annotated[Count, Fact.IN_MODEL_CARD, AlsoCalled("num_generations")] = 8
    """Completions for each prompt."""
    refill: Annotated[Natural, Fact.IN_MODEL_CARD] = 0
    """Times a round may draw new prompts in place of groups whose rewards are all equal."""
    curriculum: Annotated[
        bool | str, BeforeValidator(_switch_or_column), Fact.BARE_FLAG, Fact.IN_MODEL_CARD, Fact.PER_TASK
    ] = False
    """Draw the prompts whose rewards are likely to differ. Given a column's name, learn this by its values."""
    mini_batches: Annotated[Count, AlsoCalled("steps_per_generation")] = 1
    """Updates into which one pass over a round is cut. `reuse` and `max_reuse` then count passes."""
    reuse: Annotated[
        ReuseSetting,
        PlainValidator(parse_reuse),
        Fact.MAY_BE_STEERED,
        Fact.IN_MODEL_CARD,
        AlsoCalled("num_iterations"),
    ] = Field(default="auto", validate_default=True)
    """Updates a round: `auto`, a count (`4`), a schedule (`4..1`) or a drift budget (`ess:0.5`, `kl:25`)."""
    max_reuse: Annotated[Count, needs.MEASURED_REUSE] = 16
    """The most updates that `auto` or a drift budget may make on one round."""
    replay: Annotated[Natural, needs.SECOND_PASS, Fact.CORE_OF_ALGORITHM, Fact.IN_MODEL_CARD] = 0
    """Earlier rounds to keep. Every second update on a round is then made on one of them."""
    lr_boost: Annotated[
        float, Field(ge=1), needs.AUTO_REUSE, Fact.CORE_OF_ALGORITHM, Fact.MAY_BE_STEERED, Fact.IN_MODEL_CARD
    ] = 1.0
    """`reuse = auto` may raise the rate to this many times `lr`, or its default, where updates are too small."""
    updates: Count | None = None
    """Optimiser steps to make. 100, unless `rounds` or `epochs` is given."""
    rounds: Annotated[Count | None, Fact.RUN_LENGTH, Fact.MAY_RISE, Fact.MAY_BE_STEERED] = None
    """Rounds to sample. With `updates` too, the run ends at whichever comes first."""
    epochs: Annotated[
        Count | None,
        Fact.RUN_LENGTH,
        Fact.MAY_RISE,
        Fact.MAY_BE_STEERED,
        Fact.NOT_SHARED,
        AlsoCalled("num_train_epochs"),
    ] = None
    """Passes over the prompts, in place of `rounds`."""
    eval_samples: Annotated[Count, needs.HELD_OUT_ROWS, Fact.PER_TASK] = 4
    """Completions for each held-out prompt."""
    sampler: Annotated[Location, Fact.MAY_CHANGE, AlsoCalled("use_vllm")] = "builtin"
    """`builtin`, or the URL of a vLLM server that `reroll serve-command` describes."""
    sampler_timeout: Annotated[Positive, needs.A_SAMPLING_SERVER, Fact.MAY_CHANGE] = 600.0
    """Seconds for which a server may be silent, or away, before the run saves and stops."""
    overlap: bool = False
    """With a server, sample the next round while training on this one. Rounds are then one round old."""

    @property
    def needs_reference(self) -> bool:
        return super().needs_reference or self.reference is not None

    @property
    def credits_turns(self) -> bool:
        """Whether turns are compared one by one. Without an environment, no turn has a reward of its own."""
        return self.credit == "turn" and self.environment is not None

    @property
    def needs_reward(self) -> bool:
        return super().needs_reward and self.teacher is None

    @property
    def is_off_policy(self) -> bool:
        """Whether some updates are made on samples of an earlier policy."""
        return not self.reuse.is_single_pass or self.mini_batches > 1 or self.overlap

    def _task_spec(self, name: str, table: dict[str, Any]) -> TaskSpec[Self]:
        """Merge one task's own options, in `table`, with the top-level ones, and return them with its weight.

        A task with a weight of 0 is evaluated and never trained on, so it must have held-out rows.
        """
        weight = weight_of(table)
        own_values = {option: value for option, value in table.items() if option != "weight"}
        values = self._defaults_for(own_values) | own_values
        if weight == 0 and values.get("eval_data") is not None:
            values["data"] = values["eval_data"]  # `data` is required, though such a task never reads it.
        elif weight == 0 and not values.get("holdout"):
            raise InputError(
                "with a weight of 0 it is only watched, so it needs eval_data or holdout. Give one, or remove the task."
            )
        return TaskSpec(name, self.resolve(None, values), weight, tuple(own_values))

    @model_validator(mode="after")
    def _no_contradictions(self) -> Self:
        if self.epochs and self.rounds:
            raise ValueError("epochs and rounds both say how many prompts to draw. Pass one of them.")
        if self.reference is not None and self.reference_every:
            raise ValueError(
                "reference and reference_every both say what the reference is. Pass one of them."
            )
        return self

    @model_validator(mode="after")
    def _groups_can_teach(self) -> Self:
        """Refuse settings under which a round's groups give no gradient, or cannot be formed."""
        if self.temperature == 0:
            raise ValueError(
                "temperature: at 0 every completion of a group is the same and the gradient is biased. "
                "Use a value above 0; `reroll eval` takes 0."
            )
        if self.mini_batches > self.prompts_per_round:
            raise ValueError(
                f"mini_batches: a group stays whole, so a round of {self.prompts_per_round} prompts has at most that "
                "many. Lower it, or raise prompts_per_round."
            )

        has_reward = bool(self.reward) or self.environment is not None or self.agent is not None
        # Tasks are checked one by one, and `serve-command`, which inherits this check, needs no reward.
        if self.refill and not has_reward and not self.tasks and self.command == "train":
            raise ValueError("refill: without a reward every group would be drawn again. Pass --refill 0.")
        compares = self.compares_within_groups and self.teacher is None
        if self.group_size < 2 and (compares or self.refill):
            raise ValueError(
                "group_size: a group of 1 has nothing to compare. Use 2 or more, "
                "or --advantage reinforce++ without refill."
            )
        return self

    @model_validator(mode="after")
    def _curriculum_can_learn(self) -> Self:
        """Refuse a curriculum where a group's rewards cannot differ. With `tasks`, each is checked by itself."""
        if not self.curriculum or self.tasks or self.command != "train":
            return self
        if not self.reward and self.environment is None and self.agent is None:
            raise ValueError("curriculum: it learns from rewards, and there are none. Remove the option.")
        if self.group_size < 2:
            raise ValueError("curriculum: the rewards of a group of 1 cannot differ. Raise group_size.")
        return self

    @model_validator(mode="after")
    def _can_overlap(self) -> Self:
        """Refuse `overlap`, which samples while training, unless a server samples and each episode is one turn."""
        if self.overlap and self.sampler == "builtin":
            raise ValueError("overlap: the built-in sampler takes turns with training. Pass --sampler URL.")
        if self.overlap and self.has_episodes:
            raise ValueError(
                "overlap: episodes are not sampled ahead, since their tools run here. Remove the option."
            )
        return self


class ServeOptions(TrainOptions):
    """Print the `vllm serve` command for a run. It takes the recipe and the flags of `train`."""

    command: ClassVar[str] = "serve-command"
    table: ClassVar[str] = "train"

    data: Source = None
    """Not used here."""
    reward: Several[Any] = []
    """Not used here."""

    @property
    def needs_data(self) -> bool:
        return False

    @property
    def needs_reward(self) -> bool:
        return False


class SupervisedOptions(TrainingOptions):
    epochs: Annotated[Count | None, Fact.RUN_LENGTH, Fact.MAY_RISE, Fact.MAY_BE_STEERED] = None
    """Passes over the data. 1, unless `updates` is given; with both, the run ends at whichever comes first."""
    batch_size: Annotated[Count, Fact.IN_MODEL_CARD] = 32
    """Rows in an update."""
    max_length: Annotated[Annotated[int, Field(ge=2)] | None, needs.PAIRS_FROM_DATA] = None
    """The most tokens in a prompt and completion together. By default, the model's context."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the rate falls over the run."""


class SftOptions(SupervisedOptions, CompletionOptions):
    """Fine-tune a model on completions."""

    command: ClassVar[str] = "sft"
    base_lr: ClassVar[float] = 5e-5


class PreferOptions(SupervisedOptions, SamplingOptions, RewardOptions, PairOptions):
    """Train a model on preference pairs, by IPO or DPO."""

    command: ClassVar[str] = "prefer"
    base_lr: ClassVar[float] = 5e-6

    loss: Annotated[Literal["ipo", "dpo"], Fact.IN_MODEL_CARD] = "ipo"
    """The preference loss."""
    beta: Annotated[Positive, Fact.IN_MODEL_CARD] = 0.1
    """How strongly the model is held to the one it started from."""
    aggregate: Annotated[Literal["sequence-sum", "sequence-mean"], Fact.IN_MODEL_CARD] = "sequence-sum"
    """Add up a completion's token log-ratios, as the papers do, or average them, as TRL's IPO does."""
    sft_coef: NonNegative = 0.0
    """The weight of an SFT loss on the chosen completion, which keeps its likelihood from falling."""
    reward: Several[Any] = []
    """Make the pairs from the model's own samples: the best of each group under this reward, and the worst."""
    group_size: Annotated[int, Field(ge=2), needs.SAMPLING, Fact.IN_MODEL_CARD] = 8
    """Samples for each prompt, with `reward`."""


class RewardModelOptions(SupervisedOptions, PairOptions):
    """Train a Bradley–Terry reward model on preference pairs."""

    command: ClassVar[str] = "reward-model"
    base_lr: ClassVar[float] = 2e-5
