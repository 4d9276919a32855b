"""Facts about an option, which stand on its field as `Annotated` metadata.

    lr: Annotated[NonNegative | None, Fact.MAY_BE_STEERED, AlsoCalled("learning_rate")] = None

Code that treats some options differently asks for them, as in `TrainOptions.having(Fact.MAY_BE_STEERED)`, and keeps no
list of names. A field that a subclass declares again keeps the facts that it inherits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

Named = Literal["model", "data", "file", "function"]


class Fact(Enum):
    """What is simply true or false of an option."""

    MAY_CHANGE = auto()
    """A resumed run may have another value. It changes no result beyond rounding, or is compared by its content."""
    MAY_RISE = auto()
    """The command that began a run may be repeated with a higher value."""
    MAY_BE_STEERED = auto()
    """`reroll resume` may give it any value, and the run records the change."""
    PER_TASK = auto()
    """Each of a command's `tasks` may set it. A value at the top is then the default of every task."""
    RUN_LENGTH = auto()
    """It is a limit on the length of a run."""
    STARTING_MODEL = auto()
    """It names weights that must stay as they are. A run folder there stands for that run's model."""
    TRAINING_DATA = auto()
    """It says which rows a run trains on, so a study does not pass it on to its measurements."""
    ONE_COMMAND_LINE = auto()
    """It holds for the command line that it is on. A later command on the same run does not take it over."""
    NOT_FOR_EVALUATION = auto()
    """The evaluation of a run does not take it over from the run."""
    KEPT_FOR_CHAT = auto()
    """A chat with a run takes it over from the run."""
    NOT_SHARED = auto()
    """At the top of a recipe with several tables, it is meant for the other commands."""
    SET_BY_STUDY = auto()
    """A study sets it for each run, so the study's file may not."""
    STUDY_INPUT = auto()
    """Runs of a study that agree in all such options read the same input, so one dry run checks them all."""
    CORE_OF_ALGORITHM = auto()
    """An algorithm that sets it is little without it, so it is warned of when idle, as if the user had given it."""
    IN_MODEL_CARD = auto()
    """A model card lists it as part of the method."""
    FREE_TEXT = auto()
    """Its value may begin with a hyphen on the command line."""
    BARE_FLAG = auto()
    """Its flag takes a value, and may also stand alone for `true`."""
    REPEATABLE = auto()
    """Its flag may be repeated, though its type is not a list."""


@dataclass(frozen=True)
class Names:
    """The option's text names something outside the options, often by a path.

    A function is named as `file.py:name` or `module:name`. Any other text there is one of our own names, as `grpo` is.
    """

    what: Named
    built_in: tuple[str, ...] = ()  # These are never taken for files.
    has_weights: bool = False  # A mapping goes from sources to weights, and not from names to sources.


@dataclass(frozen=True)
class Needs:
    """The option has an effect only where the other options meet a condition."""

    in_words: str  # It completes the sentence "It needs ...".
    is_met: Callable[[Any], bool]


class Displaces:
    """A task that sets the option does not take these others over from the top, since they would not fit it."""

    def __init__(self, *options: str) -> None:
        self.options = options


class AlsoCalled:
    """What people type for the option who come from TRL or verl. These names are refused, with a hint."""

    def __init__(self, *names: str) -> None:
        self.names = names
