"""The tasks. Every one has reroll's default round, of 16 prompts × 8."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.learning import starts


def rises(completion_ids: list[list[int]]) -> list[float]:
    return [sum(0 < a < b for a, b in pairwise(ids)) / 4 for ids in completion_ids]


def exact(completions: list[str], answer: list[str]) -> list[bool]:
    return [text == gold for text, gold in zip(completions, answer, strict=True)]


def closeness(completions: list[str], wanted: list[int]) -> list[float]:
    return [1 - abs(len(text) - count) / 4 for text, count in zip(completions, wanted, strict=True)]


def noisy_closeness(completions: list[str], wanted: list[int]) -> list[float]:
    return [reward + random.gauss(0, 0.5) for reward in closeness(completions, wanted)]


class Guessing:
    """Three guesses at a digit from 1 to 7, with a hint after each."""

    def __init__(self, secret: str) -> None:
        self.secret = secret

    def init(self, prompt: list[dict[str, str]]) -> tuple[list[dict[str, str]], dict[str, Any]]:
        return prompt, {}

    def step(self, text: str) -> dict[str, Any]:
        guess = text[-1:]
        hint = "?" if not guess.isdigit() else "+" if guess < self.secret else "-"
        is_right = guess == self.secret
        return {"observations": [{"role": "user", "content": hint}], "reward": is_right, "done": is_right}


@dataclass(frozen=True)
class Task:
    kind: str
    prepare: Callable[[Path], object]
    rates: tuple[float, float]  # at which the reuse rules are compared
    options: dict[str, Any]  # of training and evaluation
    training: dict[str, Any] = field(default_factory=dict)  # of training alone, where it differs
    score: str = "pass@1"
    rounds: int = 40
    samples: int = 8  # of each held-out problem


_ONE_TOKEN = {"reward": exact, "max_new_tokens": 1}
_SHORT = {"reward": exact, "max_new_tokens": 8}
_GAME = {
    "environment": Guessing,
    "max_turns": 3,
    "stop": list("1234567"),
    "max_new_tokens": 12,
    "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
}
_LOW, _MIDDLE, _HIGH = (3e-5, 3e-4), (1e-4, 1e-3), (3e-4, 3e-3)
TASKS = {
    "rising": Task(
        "dense reward", starts.rising, _LOW, {"reward": rises, "max_new_tokens": 12, "pass_threshold": 2},
        {"kl_coef": 1e-3}, score="reward", rounds=24,
    ),
    "largest": Task("sparse verifier", starts.largest, _MIDDLE, _ONE_TOKEN, samples=4),
    "countdown": Task("weak signal", starts.countdown, _LOW, {"reward": "countdown", "max_new_tokens": 16}),
    "reward-model": Task(
        "noisy reward model", starts.reward_model, _MIDDLE, _ONE_TOKEN, {"reward": "model:{folder}/judge"}, samples=4
    ),
    "worked": Task(
        "long answers", partial(starts.countdown, answers="long"), _LOW, {"reward": "countdown", "max_new_tokens": 72},
        rounds=32, samples=4,
    ),
    "guessing": Task("several turns", starts.guessing, _HIGH, _GAME, score="reward", rounds=32),
    "sums": Task("sparse verifier", starts.sums, _LOW, _SHORT),
    "reversal": Task("sparse verifier", starts.reversal, _LOW, _SHORT),
    "lengths": Task(
        "dense reward with noise", starts.lengths, _HIGH, {"reward": closeness, "max_new_tokens": 12},
        {"reward": noisy_closeness}, score="reward",
    ),
}  # fmt: skip
