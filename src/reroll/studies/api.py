"""The public functions that are made of other public functions."""

from typing import Any

from reroll.api import command
from reroll.options.base import Recipe
from reroll.options.study import DemoOptions, QuickstartOptions, StudyOptions


@command(QuickstartOptions)
def quickstart(recipe: Recipe = None, **options: Any) -> dict[str, Any]:
    """Teach a small pretrained model a generated task, and return its held-out answers from before and after."""
    resolved = QuickstartOptions.resolve(recipe, options)
    from reroll.studies.quickstart.run import quickstart

    return quickstart(resolved)


@command(DemoOptions)
def demo(recipe: Recipe = None, **options: Any) -> dict[str, Any]:
    """Take a tiny model through SFT, IPO and RL on Countdown, and return each stage's pass@k."""
    resolved = DemoOptions.resolve(recipe, options)
    from reroll.studies.demo import demo

    return demo(resolved)


@command(StudyOptions)
def study(file: Recipe = None, **options: Any) -> dict[str, Any]:
    """Run the grid of arms and seeds in the TOML `file`, and return its table of results."""
    resolved = StudyOptions.resolve(None, options if file is None else {"file": file, **options})
    from reroll.studies.study import study

    return study(resolved)
