"""GPRS, GRPO and REINFORCE++ at equal KL, under a poor reward model. Repeating the command goes on where it stopped.

python -m benchmarks.learning.pretrained.gprs

Pythia-14M finishes a sentence. Its reward model is another Pythia-14M, which learned from pairs that DistilBERT
labelled for a positive tone, with a fifth of the labels flipped. DistilBERT itself is the judge. No arm has a KL
penalty, and Adam ignores the size of advantages, so that the arms differ only in how they weigh completions. They are
compared where their KL from the start is the same.
"""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import transformers

import reroll
from benchmarks.learning.figures import draws, shown, table
from benchmarks.learning.pretrained import problems, trials
from benchmarks.learning.pretrained.tasks import SENTIMENT_MODEL, Task
from benchmarks.learning.pretrained.trials import Point

MODEL = "EleutherAI/pythia-14m"
ALGORITHMS = ("gprs", "grpo", "reinforce++")
SEEDS = (1, 2, 3)
DUE_ROUNDS = (0, 8, 16, 24, 32)
KLS = (4, 10)  # nats a completion, which every run reaches
PAIRS = 600
FLIPPED_SHARE = 0.2
SAMPLING = {"max_new_tokens": 24, "stop": [".", "!", "?"]}


class Judge:
    """DistilBERT's probability that a text is positive."""

    def __init__(self) -> None:
        self._classify = transformers.pipeline("text-classification", SENTIMENT_MODEL, device="cpu")

    def __call__(self, texts: list[str]) -> list[float]:
        verdicts = self._classify(texts)
        return [one["score"] if one["label"] == "POSITIVE" else 1 - one["score"] for one in verdicts]


def train_reward_model(folder: Path, judge: Judge) -> None:
    """Train the poor reward model on the policy's own completions, for prompts that no run is scored on."""
    prompts = [row["prompt"] for row in problems.openings()[-PAIRS:]]
    groups = reroll.Policy.load(MODEL).sample(prompts, group_size=2, seed=0, **SAMPLING)
    generator = random.Random(0)
    pairs = []
    for prompt, group in zip(prompts, groups, strict=True):
        first, second = (episode.text for episode in group.episodes)
        first_tone, second_tone = judge([prompt + first, prompt + second])
        is_flipped = generator.random() < FLIPPED_SHARE
        if (first_tone < second_tone) != is_flipped:
            first, second = second, first
        if first.strip() and second.strip() and first != second:
            pairs.append({"prompt": prompt, "chosen": first, "rejected": second})
    reroll.train_reward_model(
        model=MODEL, data=pairs, epochs=3, holdout=100, out=folder, overwrite=True, quiet=True
    )


def repetition(text: str) -> float:
    """Return the share of a text's words that it has already used."""
    words = text.lower().split()
    return 1 - len(set(words)) / len(words) if words else 0.0


def judged_curve(folder: Path, task: Task, algorithm: str, seed: int, judge: Judge) -> list[Point]:
    """Return one run's held-out points, each with the judge's score and the repetition."""
    path = folder / task.name / f"{algorithm} seed={seed} judged.json"
    if not path.exists():
        arm = {"algorithm": algorithm, "reuse": 1, "lr": task.rates[0]}
        points = trials.stored(folder, task, algorithm, arm, seed, DUE_ROUNDS)["points"]
        prompts = [row["prompt"] for row in task.rows()[: task.held_out]]
        for point in points:
            texts = point.pop("texts")
            point["judge"] = fmean(
                judge([prompt + text for prompt, text in zip(prompts, texts, strict=True)])
            )
            point["repetition"] = fmean(map(repetition, texts))
        path.write_text(json.dumps(points))
    return list(json.loads(path.read_text()))


def mean_at_kl(curves: Sequence[list[Point]], name: str, kl: float) -> float:
    """Return the mean of a figure where each run's KL is `kl`. It is NaN if some run never went that far."""
    values = []
    for points in curves:
        ordered = sorted(points, key=lambda point: point["kl"])
        kls = [point["kl"] for point in ordered]
        values.append(np.interp(kl, kls, [point[name] for point in ordered], right=np.nan))
    return float(np.mean(values))


def row_at_kl(algorithm: str, curves: list[list[Point]], kl: float) -> list[object]:
    judged = draws(lambda some: mean_at_kl(some, "judge", kl), curves)
    if np.isnan(judged[0]):
        return [kl, algorithm, "not reached", "", "", ""]
    reward, length, repeated = (mean_at_kl(curves, name, kl) for name in ("reward", "length", "repetition"))
    return [kl, algorithm, shown(judged), f"{reward:.2f}", f"{length:.1f}", f"{repeated:.1%}"]


def make_task(folder: Path, judge: Judge) -> Task:
    reward_model = folder / "poor-reward-model"
    if not (reward_model / "model").exists():
        train_reward_model(reward_model, judge)
    options = {"model": MODEL, "reward": f"model:{reward_model}", "kl_coef": 0, **SAMPLING}
    options |= {"prompts_per_round": 16, "group_size": 4}
    return Task(
        "gprs", problems.openings, options, max(DUE_ROUNDS), (2e-5,), held_out=192, has_verifier=False
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/pretrained"))
    folder = parser.parse_args().out

    judge = Judge()
    task = make_task(folder, judge)
    curves = {name: [judged_curve(folder, task, name, seed, judge) for seed in SEEDS] for name in ALGORITHMS}
    rows = [row_at_kl("the start", curves["gprs"], kl=0)]
    rows += [row_at_kl(name, curves[name], kl) for kl in KLS for name in ALGORITHMS]
    print(table(["KL, nats", "Method", "Judge", "Learned reward", "Tokens", "Repeated words"], rows))


if __name__ == "__main__":
    main()
