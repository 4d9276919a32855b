"""The tasks. Every arm of one has the same model, problems, rounds and penalty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.learning.pretrained import problems

PYTHIA = "EleutherAI/pythia-70m"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
POSITIVE_TONE = f"model:{SENTIMENT_MODEL}#POSITIVE"
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@dataclass(frozen=True)
class Task:
    name: str
    rows: Callable[[], list[problems.Row]]
    options: dict[str, Any]  # of `reroll.train`
    rounds: int
    rates: tuple[float, ...]  # at which on-policy training is tried first
    held_out: int = 256
    has_verifier: bool = (
        True  # If so, it is scored greedily. If not, by the sampled reward less the KL penalty.
    )


def _short_answers(model: str, tokens: int) -> dict[str, Any]:
    return {"model": model, "reward": problems.share_in_place, "max_new_tokens": tokens}


LARGEST = Task("largest", problems.largest, _short_answers(PYTHIA, 1), 24, (2.5e-6, 5e-6, 1e-5, 2e-5))
SORTING = Task("sorting", problems.sorting, _short_answers(PYTHIA, 3), 24, (2.5e-6, 5e-6, 1e-5, 2e-5))
HUNT = Task(
    "hunt",
    problems.hunts,
    {
        "model": PYTHIA,
        "environment": problems.Hunt,
        "chat_template": PLAIN_TEMPLATE,
        "max_turns": 3,
        "max_turn_tokens": 1,
        "max_new_tokens": 16,
    },
    rounds=24,
    rates=(2.5e-6, 5e-6, 1e-5, 2e-5),
)
SENTENCES = Task(
    "sentences",
    problems.sentences,
    {
        "model": SMOLLM,
        "lora_rank": 16,
        "reward": problems.share_with_own_sentence,
        "max_new_tokens": 32,
        "group_size": 4,
    },
    rounds=8,
    rates=(1.6e-4, 3.2e-4, 6.4e-4, 1.28e-3),
    held_out=48,
)
SENTIMENT = Task(
    "sentiment",
    problems.openings,
    {"model": PYTHIA, "reward": POSITIVE_TONE, "max_new_tokens": 24, "kl_coef": 0.02},
    rounds=8,
    rates=(5e-6, 1e-5, 2e-5, 4e-5),
    held_out=192,
    has_verifier=False,
)
# This one was set aside: only on-policy training ran on it before the rule was final.
KINDS = Task(
    "kinds", problems.kinds, _short_answers("distilbert/distilgpt2", 1), 10, (1e-5, 2e-5, 4e-5, 8e-5)
)
TASKS = {task.name: task for task in (LARGEST, SORTING, HUNT, SENTENCES, SENTIMENT, KINDS)}
