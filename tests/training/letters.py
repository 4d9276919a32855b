"""A tiny model that learns to write the letter a, for tests of whole runs."""

import random
from pathlib import Path

import reroll
from tests import tiny

DATA = [{"prompt": "abcdefghi"[n % 9] + "abcdefghi"[n // 9]} for n in range(81)]


def count_a(completions):
    return [text.count("a") / 4 for text in completions]


def noise(completion_ids, trainer_state):
    draw = random.Random(trainer_state.global_step)
    return [draw.random() for _ in completion_ids]


def train(reward=count_a, **options):
    if not Path("model").exists():
        tiny.save("model", tiny.model(vocabulary=13), tiny.tokenizer(letters="abcdefghi"))
    return reroll.train(
        **{"model": "model", "data": DATA, "max_new_tokens": 6, "kl_coef": 0} | options, reward=reward
    )


def of_rounds(run, name):
    return [line[name] for line in run.metrics if line["inner_step"] == 0]
