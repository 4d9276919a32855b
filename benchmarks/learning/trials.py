"""One run of one task, and its scores on held-out problems."""

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import reroll
from benchmarks.learning.tasks import Task

_RUN = {"kl_coef": 0, "micro_batch_tokens": 8192, "save_every": 10**6, "resume": True, "quiet": True}


def measure(task: Task, folder: Path, model: Path, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        options = task.options | {
            "model": model,
            "data": folder / "test.jsonl",
            "out": out,
            "overwrite": True,
        }
        return {"score": reroll.evaluate(**options, samples=task.samples, seed=seed, quiet=True)[task.score]}


def train(
    task: Task,
    folder: Path,
    arm: dict[str, Any],
    seed: int,
    stops: Sequence[float] = (1,),
) -> list[dict[str, float]]:
    """The run is stopped and scored at these shares of its rollouts."""
    own = {
        name: one.format(folder=folder) if isinstance(one, str) else one
        for name, one in task.training.items()
    }
    options = _RUN | task.options | own | arm | {"model": folder / "model", "data": folder / "train.jsonl"}
    points = []
    random.seed(seed)
    # Drawing its report would take longer than the run.
    with tempfile.TemporaryDirectory() as out, mock.patch("reroll.training.session.session.write_report"):
        for share in stops:
            run = reroll.train(**options, rounds=round(share * task.rounds), seed=seed, out=out)
            seconds = {
                name: sum(line[name] for line in run.metrics) for name in ("sample_seconds", "update_seconds")
            }
            counts = {name: run.metrics[-1][name] for name in ("rollouts", "update", "round")}
            points.append(counts | seconds | measure(task, folder, run.model, seed))
    return points
