"""One run of `reroll.train`, scored on held-out problems after chosen rounds. A result is stored, and made once."""

import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import reroll
from benchmarks.learning.pretrained.tasks import Task
from reroll.algorithms.batch import Batch
from reroll.records import Group
from reroll.training.rl.trainer import RLTrainer
from reroll.training.session.model_folders import ModelFolders
from reroll.training.session.session import Session

Arm = dict[str, Any]  # the options of `reroll.train` that an arm sets
Point = dict[str, Any]  # a held-out score, with what it cost
Result = dict[str, Any]

_COMMON = {"prompts_per_round": 8, "kl_coef": 0, "micro_batch_tokens": 8192, "quiet": True}
_SAMPLING_SEED = 1000  # of held-out completions, which is the same for all arms


@dataclass
class _Scores:
    """The held-out scores of a run, by the round after which each was taken."""

    task: Task
    due_rounds: Collection[int]
    by_round: dict[int, Point] = field(default_factory=dict)

    def take_if_due(self, trainer: RLTrainer) -> None:
        rounds = trainer.progress.rounds
        if rounds in self.due_rounds and rounds not in self.by_round:
            self.by_round[rounds] = self._measure(trainer)

    def _measure(self, trainer: RLTrainer) -> Point:
        held_out = trainer.held_out.by_task[""]
        prompts = held_out.sets[""]
        if self.task.has_verifier:
            groups = held_out.task.greedy_rollouts(held_out.sampler, prompts, _SAMPLING_SEED)
            return {"score": _mean_reward(groups)}

        groups = held_out.task.rollouts(held_out.sampler, prompts, 1, _SAMPLING_SEED)
        batch = Batch.of(groups)
        log_ratios = trainer.policy.log_probs(batch) - trainer.policy.reference_log_probs(batch)
        kl = float(log_ratios.sum()) / len(prompts)
        reward = _mean_reward(groups)
        return {
            "score": reward - self.task.options["kl_coef"] * kl,
            "reward": reward,
            "kl": kl,
            "length": batch.token_count / len(prompts),
            "texts": [group.episodes[0].text for group in groups],
        }


def _mean_reward(groups: list[Group]) -> float:
    return fmean(episode.reward or 0.0 for group in groups for episode in group.episodes)


@contextmanager
def _scoring_in_place_of_saving(scores: _Scores) -> Iterator[None]:
    """Have a run take these scores between its updates, and write no weights and no report, which would take longer."""

    def between_updates(session: Session) -> None:
        scores.take_if_due(session._state.trainer)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Session, "_between_updates", between_updates))
        stack.enter_context(mock.patch.object(ModelFolders, "rehearse"))
        stack.enter_context(mock.patch.object(ModelFolders, "write_final"))
        stack.enter_context(mock.patch("reroll.training.session.session.write_report"))
        yield


def train(task: Task, arm: Arm, seed: int, due_rounds: Collection[int]) -> Result:
    """Make one run. Returns a point for each of `due_rounds`, the alarms that it raised, and its metrics."""
    rows = task.rows()
    data = {"data": rows[task.held_out :], "eval_data": rows[: task.held_out]}
    options = _COMMON | task.options | data | arm
    scores = _Scores(task, due_rounds)
    with tempfile.TemporaryDirectory() as out, _scoring_in_place_of_saving(scores):
        run = reroll.train(**options, rounds=max(1, *due_rounds), seed=seed, out=out)
        metrics = list(run.metrics)
        alarms = [alarm["name"] for alarm in run.info.get("alarms", [])]
    points = [_cost_up_to(rounds, metrics) | point for rounds, point in scores.by_round.items()]
    return {"points": points, "alarms": alarms, "metrics": metrics}


def _cost_up_to(rounds: int, metrics: list[dict[str, Any]]) -> Point:
    """Return what a run had spent after so many rounds."""
    lines = [line for line in metrics if line["round"] <= rounds]
    return {
        "round": rounds,
        "update": len(lines),
        "rollouts": lines[-1]["rollouts"] if lines else 0,
        "sample_seconds": sum(line["sample_seconds"] for line in lines),
        "update_seconds": sum(line["update_seconds"] for line in lines),
    }


def stored(folder: Path, task: Task, name: str, arm: Arm, seed: int, due_rounds: Collection[int]) -> Result:
    """Return the result of the arm `name` from its file. If there is none yet, make the run and write the file."""
    path = folder / task.name / f"{name} seed={seed}.json"
    if not path.exists():
        result = train(task, arm, seed, due_rounds)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return dict(json.loads(path.read_text()))
