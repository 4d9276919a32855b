"""What is said to a person about a run: whether its best model can be trusted, and what a dry run found."""

import math
from typing import Any

_SIGNS_OF_GAMING = ("length_and_repetition", "held_out_fall")


def about_new_reward(info: dict[str, Any], first: int, last: float = math.inf) -> str:
    """Return a warning if a reward function's code was edited between the updates `first` and `last`, and else ""."""
    for change in info.get("changes", []):
        if change["option"].startswith("the source of") and first <= change["update"] < last:
            return f"The reward was edited at update {change['update']}, so earlier scores may not compare with later."
    return ""


def about_best(info: dict[str, Any], folder: str = "best/") -> str:
    """Say where a run's best model is, and any reason to doubt it. `info` is run.json, or as much as there is of it."""
    best = info.get("best")
    if not best:
        return ""
    if best["update"] == 0:
        sentences = ["No evaluation has beaten the starting model."]
    else:
        sentences = [
            f"The best held-out score was at update {best['update']}, and that model is in {folder}.",
            _about_alarms_before(best["update"], info.get("alarms", [])),
        ]
    sentences.append(about_new_reward(info, best["update"]))
    return " ".join(sentence for sentence in sentences if sentence)


def _about_alarms_before(update: int, alarms: list[dict[str, Any]]) -> str:
    """Return a warning about the best model, from `update`, if an earlier alarm puts it in doubt, and else ""."""
    for alarm in alarms:
        if alarm["update"] > update or alarm["name"] not in _SIGNS_OF_GAMING:
            continue
        if any(alarm.get("sets", [])):  # The alarm names held-out sets whose scores fell.
            return f"It comes from after the fall on {', '.join(alarm['sets'])}."
        return (
            f"It comes from after the {alarm['name']} alarm at update {alarm['update']}, so its score may be from "
            "gaming the reward. Read its samples before you use it."
        )
    return ""


def about_dry_run(info: dict[str, Any]) -> str:
    """Return all that a dry run prints: the first prompts, the settings, and the memory that the run would need."""
    lines = [
        *_first_prompts(info),
        about_settings(info),
        *about_tasks(info),
        "\nmemory, GiB",
        *_size_lines(info["memory"]),
        "\nthe host's memory and disk, GiB",
        *_size_lines(info["host"]),
        "\nThe options, the data and the reward are in order. Nothing was written.",
    ]
    return "\n".join(lines)


def _size_lines(sizes: dict[str, float]) -> list[str]:
    """Return an aligned line for each size in GiB."""
    return [f"  {name.removesuffix('_gib'):<14}{size:>8.2f}" for name, size in sizes.items()]


def _first_prompts(info: dict[str, Any]) -> list[str]:
    """Return a dry run's paragraphs on the first prompt of each task."""
    paragraphs = []
    # A run without named tasks has its first prompt at the top level of `info`.
    for task, shown in info.get("tasks", {"": info}).items():
        subject = f"The first prompt of {task}" if task else "The first prompt"
        paragraphs.append(f"{subject}, as the model gets it ({shown['prompt_tokens']} tokens):\n")
        paragraphs.append(f"{shown['prompt']}\n")
    return paragraphs


def about_tasks(info: dict[str, Any]) -> list[str]:
    """Return a line on each named task of a run: its share of the prompts, its held-out rows and its length."""
    tasks = info.get("tasks", {})
    total_weight = sum(task["weight"] for task in tasks.values())
    lines = []
    for name, task in tasks.items():
        # A task with a weight of 0 is "watched": it is evaluated, and never trained on.
        share = f"{task['weight'] / total_weight:.0%} of the prompts" if task["weight"] else "watched"
        held_out = task["eval_data"]["rows"] if task["eval_data"] else "no"
        lines.append(
            f"task {name}: {share}, {held_out} rows held out, up to {task['max_new_tokens']} new tokens"
        )
    return lines


def about_rate(info: dict[str, Any]) -> str:
    """Return a run's learning rate in words, such as `1e-05`, or `auto, up to 1e-05` where `auto` chooses it."""
    options = info["options"]
    if "lr" in info.get("auto_chooses", []):
        return f"auto, up to {options['lr'] * options['lr_boost']:g}"
    return f"{options['lr']:g}"


def about_settings(info: dict[str, Any]) -> str:
    """Return one line on a run's learning rate and the size of its batches."""
    options = info["options"]
    if "batch_size" in options:  # Only supervised stages have this option.
        batch = f"{options['batch_size']} rows an update"
    elif options.get("tasks"):  # Each task has its own max_new_tokens.
        batch = "{prompts_per_round} prompts × {group_size} a round, reuse {reuse}"
    else:
        batch = "{prompts_per_round} prompts × {group_size} a round, up to {max_new_tokens} new tokens, reuse {reuse}"
    return f"lr {about_rate(info)}, {batch.format(**options)}, micro-batches of {options['micro_batch_tokens']} tokens"
