"""Options of the commands that take a run folder."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from reroll.options.base import Count, Location, Natural, NonNegative, Options, Several, Source
from reroll.options.facts import AlsoCalled
from reroll.options.model import ModelOptions
from reroll.options.rollouts import FilterOptions
from reroll.options.stage import AlarmName
from reroll.options.training import TrainOptions


class ResumeOptions(Options):
    """Go on with a run, with any changes. Each change is recorded, and marked in the report."""

    command: ClassVar[str] = "resume"

    run: Location
    """The run folder."""
    lr: NonNegative | None = None
    """A new peak learning rate."""
    lr_boost: Annotated[float, Field(ge=1)] | None = None
    """A new limit on how far `auto` raises the rate. 1 holds it at `lr`."""
    kl_coef: NonNegative | None = None
    """A new weight of the KL penalty."""
    entropy_coef: NonNegative | None = None
    """A new weight of the entropy bonus."""
    reuse: Annotated[str, BeforeValidator(str)] | None = None
    """A new reuse rule."""
    eval_every: Natural | None = None
    """Updates between evaluations."""
    updates: Count | None = None
    """More updates in all, or fewer."""
    rounds: Count | None = None
    """More rounds in all, or fewer."""
    epochs: Count | None = None
    """More epochs in all, or fewer."""
    patience: Count | None = None
    """Evaluations without a new best, after which the run stops."""
    save_every: Count | None = None
    """Updates between checkpoints."""
    mute: Several[AlarmName] | None = None
    """An alarm to leave out. Repeatable."""
    stop_on: Several[AlarmName] | None = None
    """An alarm that stops the run. Repeatable."""
    device: str | None = None
    """Another device."""
    micro_batch_tokens: Count | None = None
    """Tokens in one forward pass."""
    quiet: bool | None = None
    """Show no progress."""
    reward: Several[Any] | None = None
    """The reward again, if it was a Python object. In Python, any other such option is given again too."""

    @classmethod
    def unknown(cls, name: str) -> str:
        """Return the message for a name that `resume` does not take, which may be an option of `train`."""
        if name not in TrainOptions.model_fields:
            return super().unknown(name)
        return (
            f"resume cannot change {name}. `reroll resume --help` lists what it can. For the rest, start a new run "
            "from this one's weights, with its folder as --model."
        )


class ExportOptions(Options):
    """Write a run's model to a folder of its own, with a model card, and upload it on request."""

    command: ClassVar[str] = "export"

    run: Location
    """The run folder."""
    out: Location
    """The folder to write."""
    checkpoint: Annotated[str, BeforeValidator(str), Field(pattern=r"^(last|best|[0-9]{1,12})$")] = "last"
    """`last`, `best`, or the update of a checkpoint that is kept."""
    adapter: bool = False
    """Write the LoRA adapter alone, in place of the merged model."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of the weights. Half precision halves the size, and rounds away the smallest changes that training made."""
    push: Annotated[str | None, AlsoCalled("hub_model_id")] = None
    """Upload it to this repository on the Hub, as `owner/name`."""
    private: bool = True
    """Whether a repository that `push` creates is private. If you pass it, a public one is refused."""
    overwrite: bool = False
    """Replace an export that is in `out`. Any other files there stay."""


class ChatOptions(FilterOptions, ModelOptions):
    """Talk to a model, or to a run as it stands. An empty line starts a new chat."""

    command: ClassVar[str] = "chat"

    model: Source
    """A run folder, one of its checkpoints, a model folder or a Hub name."""
    message: Several[str] = []
    """Say this, in place of reading from the terminal. Repeatable."""
    image: Several[Location] = []
    """An image file to show with the first message of each chat. Repeatable."""
    compare: bool = False
    """Show the replies of the run's starting model too."""


class ReportOptions(Options):
    """Write one HTML page, with its figures and tables as files, for a run, several runs or a study."""

    command: ClassVar[str] = "report"

    runs: Annotated[Several[Location], Field(min_length=1)]
    """Run folders, or the folder of a study or a demo."""
    out: Location | None = None
    """The folder for the report. By default, the one folder given, or else a new one under `runs/`."""
