"""A workload through reroll's public functions, with default settings."""

import random
import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from benchmarks.measuring import Laps, peak_gib
from benchmarks.workloads import KL_COEF, LR, UPDATES, WORKLOADS, varied_reward
from reroll.api import COMMANDS
from reroll.data.order import Shuffled
from reroll.models.forward import decode_weights
from reroll.sampling.builtin import BuiltinSampler
from reroll.training.policy import Policy
from reroll.training.session import session
from reroll.training.supervised.loop import SupervisedTrainer
from reroll.training.update.optimizer import Optimizer

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def watch_phases(laps: Laps) -> None:
    """Time each phase of the updates of the runs in this process, which then save no checkpoints."""
    laps.watch(BuiltinSampler, "sample", "sample")
    laps.watch(BuiltinSampler, "in_turns", "sample")
    laps.watch(Policy, "prepare", "reference")
    laps.watch(Policy, "differentiate", "gradient")
    laps.watch(SupervisedTrainer, "measure", "gradient")
    laps.watch(Optimizer, "step", "step", ends_lap=True)
    session.Session._save = lambda *_, **__: None  # no part of an update


def run_ours(
    name: str, model: str, scale: int = 1, cpu_tuning: bool = True, updates: int = UPDATES, **more: Any
) -> dict[str, Any]:
    """Besides times and memory, the result has each update's rows, which TRL then gets. `more` are options."""
    workload = replace(WORKLOADS[name], prompts=WORKLOADS[name].prompts * scale)
    rows, tokenizer, laps = (
        workload.rows(workload.prompts * updates),
        AutoTokenizer.from_pretrained(model),
        Laps(),
    )
    watch_phases(laps)
    if not cpu_tuning:
        decode_weights.prepacked = session.keeping_freed_memory = lambda *_: nullcontext()
    groups: list[dict[str, Any]] = []

    def reward(prompts: list[str], completion_ids: list[list[int]], **columns: Any) -> list[float]:
        for start in range(0, len(prompts), workload.group_size):
            lengths = [len(ids) for ids in completion_ids[start : start + workload.group_size]]
            groups.append({"row": {"prompt": prompts[start]}, "lengths": lengths})
        return varied_reward(completion_ids)

    if workload.command == "train":
        options = {
            "reward": reward, "reuse": 1, "kl_coef": KL_COEF, "prompts_per_round": workload.prompts,
            "group_size": workload.group_size, "max_new_tokens": workload.new_tokens, "stop": workload.stop or [],
            "lora_rank": workload.lora_rank,
        }  # fmt: skip
    else:
        options = {"batch_size": workload.prompts, "holdout": 0} | ({"loss": "dpo"} if name == "dpo" else {})
        for row in Shuffled(rows, 0).take(0, len(rows)):
            sides = [text for part, text in row.items() if part != "prompt"]
            groups.append({"row": row, "lengths": [len(tokenizer(text).input_ids) + 1 for text in sides]})
    with tempfile.TemporaryDirectory() as out:
        run = COMMANDS[workload.command](
            model=model, data=rows, out=out, updates=updates, lr=LR, quiet=True, **options | more
        )
        metrics = run.metrics
    for group in groups:
        group["prompt_tokens"] = len(tokenizer(group["row"]["prompt"]).input_ids)
    batches = [groups[start : start + workload.prompts] for start in range(0, len(groups), workload.prompts)]
    return {
        "first_lap": laps.laps[0],
        "laps": laps.laps[1:],
        "peak_gib": peak_gib(),
        "updates": batches,
        "tokens": sum(sum(group["lengths"]) for batch in batches[1:] for group in batch),
        "info": run.info,
        "sampler_gap": max(line.get("sampler_gap", 0) for line in metrics),
    }


def run_agent(name: str, model: str, updates: int, **more: Any) -> dict[str, Any]:
    """Train on the episodes of an agent that sends its whole conversation with each request. `more` are options."""
    workload = WORKLOADS[name]
    laps = Laps()
    watch_phases(laps)
    tokens_by_update: Counter[int] = Counter()

    async def agent(client: Any, prompt: str, seed: int) -> float:
        messages = [{"role": "user", "content": str(prompt)}]
        for _ in range(workload.turns):
            reply = await client.chat.completions.create(model="policy", messages=messages)
            tokens_by_update[len(laps.laps)] += reply.usage.completion_tokens
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            messages.append({"role": "user", "content": "That is not right yet. Look at it once more."})
        return random.Random(seed).random()

    with tempfile.TemporaryDirectory() as out:
        run = COMMANDS["train"](
            model=model, data=workload.rows(workload.prompts * updates), agent=agent, out=out, updates=updates,
            lr=LR, reuse=1, kl_coef=KL_COEF, prompts_per_round=workload.prompts, group_size=workload.group_size,
            max_turn_tokens=workload.new_tokens, max_new_tokens=workload.turns * (workload.new_tokens + 64),
            episode_concurrency=workload.prompts * workload.group_size, chat_template=_CHAT_TEMPLATE, quiet=True,
            **more,
        )  # fmt: skip
        metrics = run.metrics
    return {
        "first_lap": laps.laps[0],
        "laps": laps.laps[1:],
        "peak_gib": peak_gib(),
        "tokens": tokens_by_update.total() - tokens_by_update[0],
        "info": run.info,
        "sampler_gap": max(line["sampler_gap"] for line in metrics),
    }
