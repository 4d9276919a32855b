"""Options that every stage of training has: its optimiser, its folder, its evaluations and its checkpoints."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from reroll.options import needs
from reroll.options.base import Count, Location, Natural, NonNegative, Options, Positive, Several, Source
from reroll.options.data import DataOptions
from reroll.options.facts import AlsoCalled, Displaces, Fact, Names
from reroll.options.model import WeightOptions

AlarmName = Literal[
    "entropy_collapse",
    "runaway_drift",
    "held_out_fall",
    "length_and_repetition",
    "mostly_truncated",
    "no_signal",
    "no_tool_calls",
    "sampler_gap",
    "vanishing_weights",
    "failing_episodes",
    "failing_tools",
]


class OptimizerOptions(Options):
    topic: ClassVar[str] = "Training"
    base_lr: ClassVar[float]  # The default learning rate for a model of the base width.

    lr: Annotated[
        NonNegative | None, Fact.MAY_BE_STEERED, Fact.IN_MODEL_CARD, AlsoCalled("learning_rate")
    ] = None
    """The peak learning rate. By default it follows the stage, the model's width and LoRA, or `auto` finds it."""
    optimizer: Annotated[Literal["adamw", "adamw-8bit", "muon"], Fact.IN_MODEL_CARD, AlsoCalled("optim")] = (
        "adamw"
    )
    """`adamw-8bit` needs a quarter of the memory. `muon` steps the layers' matrices, and AdamW the rest."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The decay of AdamW's mean gradient."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The decay of AdamW's mean squared gradient."""
    adam_epsilon: Positive = 1e-8
    """What AdamW adds to the divisor of each step."""
    weight_decay: NonNegative = 0.0
    """The decay of the weights, on matrices only."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is scaled down to this norm. 0 turns clipping off."""


class TrainingOptions(OptimizerOptions, WeightOptions, DataOptions):
    topic: ClassVar[str] = "Training"

    out: Annotated[
        Location | None,
        Fact.MAY_CHANGE,
        Fact.ONE_COMMAND_LINE,
        Fact.SET_BY_STUDY,
        AlsoCalled("output_dir", "output"),
    ] = None
    """The run folder. By default, a new one under `runs/`."""
    resume: Annotated[
        bool, Fact.MAY_CHANGE, Fact.ONE_COMMAND_LINE, Fact.SET_BY_STUDY, AlsoCalled("resume_from_checkpoint")
    ] = False
    """Go on from the last checkpoint in `out`, or start if there is none."""
    overwrite: Annotated[bool, Fact.MAY_CHANGE, Fact.ONE_COMMAND_LINE, Fact.SET_BY_STUDY] = False
    """Replace the run that is in `out`."""
    dry_run: Annotated[bool, Fact.MAY_CHANGE, Fact.ONE_COMMAND_LINE, Fact.SET_BY_STUDY] = False
    """Check everything, and show one prompt and the memory needed, without loading weights."""
    updates: Annotated[
        Count | None,
        Fact.RUN_LENGTH,
        Fact.MAY_RISE,
        Fact.MAY_BE_STEERED,
        AlsoCalled("max_steps", "steps"),
    ] = None
    """Optimiser steps to make."""
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], AlsoCalled("lr_scheduler_type")] = (
        "constant"
    )
    """How the rate falls over the run."""
    warmup_updates: Annotated[Natural, AlsoCalled("warmup_steps")] = 0
    """Updates over which the rate rises to its peak."""
    merge_adapter: Annotated[bool, needs.ADAPTERS, Fact.MAY_CHANGE] = True
    """Under LoRA, write `model/` and `best/` as whole models. If false, they hold the adapters alone."""
    deterministic: Annotated[bool, Fact.MAY_CHANGE] = False
    """On a GPU, make a repeated or resumed run the same bit for bit, at some cost in speed."""
    eval_data: Annotated[
        Source,
        Names("data"),
        Fact.MAY_CHANGE,
        Fact.STUDY_INPUT,
        AlsoCalled("eval_dataset"),
        Fact.PER_TASK,
        Displaces("holdout"),
    ] = None
    """Held-out data, read like `data`. A mapping of names to sources gives several sets."""
    holdout: Annotated[Natural | None, needs.NO_EVAL_DATA, Fact.PER_TASK, Displaces("eval_data")] = None
    """Without `eval_data`, problems of `data` to hold out. Supervised stages take 5%, from 100 problems up."""
    eval_every: Annotated[Natural, needs.HELD_OUT_ROWS, Fact.MAY_BE_STEERED, AlsoCalled("eval_steps")] = 50
    """Updates between evaluations. The start and the end are always evaluated."""
    patience: Annotated[Count | None, Fact.MAY_RISE, Fact.MAY_BE_STEERED] = None
    """Stop after this many evaluations in a row without a new best held-out score."""
    save_every: Annotated[Count, Fact.MAY_CHANGE, AlsoCalled("save_steps")] = 50
    """Updates between checkpoints."""
    keep_checkpoints: Annotated[Count, Fact.MAY_CHANGE, AlsoCalled("save_total_limit")] = 2
    """How many of the newest checkpoints stay."""
    callbacks: Annotated[Several[Any], Names("function"), Fact.MAY_CHANGE] = []
    """An object with any of `on_round`, `on_update` and `on_evaluation`, as `file.py:name`. Repeatable."""
    track: Annotated[
        Several[Literal["tensorboard", "wandb", "mlflow"]], Fact.MAY_CHANGE, AlsoCalled("report_to")
    ] = []
    """Also send the metrics, and some samples, to `tensorboard`, `wandb` or `mlflow`. Repeatable."""
    run_name: Annotated[str | None, Fact.MAY_CHANGE] = None
    """The run's name in trackers, the report and the model card. By default, its folder's."""
    mute: Annotated[Several[AlarmName], needs.ALARMS, Fact.MAY_CHANGE] = []
    """An alarm to leave out, by its name. Repeatable."""
    stop_on: Annotated[Several[AlarmName], needs.ALARMS, Fact.MAY_CHANGE] = []
    """An alarm that saves and stops the run, so that it can be resumed with a change. Repeatable."""

    _is_steered: bool = PrivateAttr(False)

    @property
    def is_steered(self) -> bool:
        """Whether `reroll resume` made these options, so that some of them may differ from the run's."""
        return self._is_steered

    def steered(self) -> Self:
        """Mark these options as made by `reroll resume`, and return them."""
        self._is_steered = True
        return self

    @model_validator(mode="after")
    def _no_contradictions_in_run(self) -> Self:
        if self.resume and self.overwrite:
            raise ValueError("resume and overwrite contradict each other. Pass one of them.")
        if self.resume and self.out is None:
            raise ValueError("resume needs the folder of the run. Pass it as --out.")
        if self.eval_data is not None and self.holdout:
            raise ValueError("eval_data and holdout both name the held-out data. Pass one of them.")
        return self
