"""Options of the commands that set up their own runs."""

from typing import ClassVar

from reroll.options.base import (
    Count,
    Location,
    Natural,
    Options,
)


class StudyOptions(Options):
    """Run a grid of arms and seeds, and report on it."""

    command: ClassVar[str] = "study"

    file: Location
    """The study's TOML file."""
    out: Location | None = None
    """The folder for its runs. By default, one under `runs/` that is named after the file."""
    jobs: Count | None = None
    """Runs at once, which share the cores. By default, one for each GPU, or else one."""
    overwrite: bool = False
    """Delete the study's runs and start again. Without it, a study goes on where it stopped."""
    dry_run: bool = False
    """Check every run and list them, without training."""
    quiet: bool = False
    """Show no progress."""


class DemoOptions(Options):
    """Take a tiny model through SFT, IPO and RL on Countdown. Nothing is downloaded."""

    command: ClassVar[str] = "demo"

    out: Location | None = None
    """The folder for the data and the three runs. By default, a new one under `runs/`."""
    seed: Natural = 0
    """Fixes the problems, the weights and the samples."""
    resume: bool = False
    """Go on with the demo that is in `out`."""
    overwrite: bool = False
    """Replace the demo that is in `out`."""
    quiet: bool = False
    """Show no progress."""


class QuickstartOptions(Options):
    """Teach a small pretrained model a generated task, and show its answers before and after."""

    command: ClassVar[str] = "quickstart"

    out: Location = "runs/quickstart"
    """The folder for the task's three files and the run."""
    model: Location = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """An instruct model: a Hub name or a folder."""
    seed: Natural = 0
    """Fixes the questions and the samples."""
    resume: bool = False
    """Go on with the quickstart that is in `out`."""
    overwrite: bool = False
    """Replace the quickstart that is in `out`."""
    quiet: bool = False
    """Show no progress."""
