"""Options that say how data is read, and the commands that only read or write data."""

from typing import Annotated, ClassVar

from pydantic import Field

from reroll.options import needs
from reroll.options.base import Count, Location, Natural, NonEmptyText, Options, Several, Source
from reroll.options.facts import AlsoCalled, Displaces, Fact, Names


class DataOptions(Options):
    topic: ClassVar[str] = "Data"

    data: Annotated[
        Source,
        Names("data", has_weights=True),
        Fact.TRAINING_DATA,
        Fact.MAY_CHANGE,
        Fact.NOT_FOR_EVALUATION,
        Fact.STUDY_INPUT,
        AlsoCalled("dataset_name", "train_dataset", "dataset"),
        Fact.PER_TASK,
    ]
    """A data file, a saved datasets folder or a Hub name (`owner/name:split`)."""
    prompt_column: Annotated[str | None, Fact.PER_TASK, Displaces("prompt_template")] = None
    """The column that holds the prompt, if it is not recognised. Column options take paths, as `input.messages`."""
    answer_column: Annotated[str | None, Fact.PER_TASK] = None
    """The column that holds the gold answer, if it is not recognised."""
    prompt_template: Annotated[str | None, Fact.FREE_TEXT, Fact.PER_TASK, Displaces("prompt_column")] = None
    """Builds each prompt from its row, such as `Question: {problem}`."""
    max_rows: Annotated[Count | None, Fact.TRAINING_DATA, Fact.NOT_FOR_EVALUATION, Fact.PER_TASK] = None
    """Use only the first rows of `data`."""


class CompletionOptions(DataOptions):
    topic: ClassVar[str] = "Data"

    completion_column: str | None = None
    """The column that holds the completion, if it is not recognised."""


class PairOptions(DataOptions):
    topic: ClassVar[str] = "Data"

    chosen_column: Annotated[str | None, needs.PAIRS_FROM_DATA] = None
    """The column that holds the preferred completion, if it is not recognised."""
    rejected_column: Annotated[str | None, needs.PAIRS_FROM_DATA] = None
    """The column that holds the other completion, if it is not recognised."""


class InspectOptions(PairOptions, CompletionOptions):
    """Show how a data file is read."""

    command: ClassVar[str] = "inspect"


class SplitOptions(PairOptions, CompletionOptions):
    """Split a data file into parts that share no prompt or problem."""

    command: ClassVar[str] = "split"

    out: Location | None = None
    """The folder for the parts. By default, one named after the file."""
    parts: NonEmptyText = "sft=20,reward=40,rl=40"
    """Each part's name and share, or shares alone, such as `20/40/40`."""
    holdout: Natural = 0
    """Problems to set aside first, as the part `test`."""
    exclude: Source = None
    """Leave out every problem that is also in this data."""
    seed: Natural = 0
    """Fixes which problem goes where."""
    overwrite: bool = False
    """Replace parts that are already in `out`."""


class CountdownOptions(Options):
    """Write distinct Countdown problems, each with a worked solution."""

    command: ClassVar[str] = "countdown"

    out: Location
    """The JSON Lines file to write."""
    problems: Count = 10_000
    """How many."""
    size: Annotated[Several[Annotated[int, Field(ge=2, le=5)]], Field(min_length=1)] = [3, 4]
    """Numbers in a problem. Repeat it for a mixture."""
    max_number: Count = 99
    """The largest number."""
    max_target: Count = 100
    """The largest target."""
    terse: bool = False
    """Write prompts in a few characters, with the largest number first, for tiny models."""
    steps: bool = True
    """Put the working before each answer."""
    tries: Natural = 0
    """Begin each solution with this many expressions that miss the target, as a search would."""
    seed: Natural = 0
    """Fixes the problems."""
    overwrite: bool = False
    """Replace `out`."""
