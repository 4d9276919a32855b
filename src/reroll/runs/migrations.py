"""Turning what an earlier format version stored into today's form.

Other code reads a stored run through these functions, and so knows only today's format.
"""

import re
from typing import Any

from reroll.reuse_setting import ReuseSetting, parse_reuse
from reroll.runs.weight_rules import WeightRules

# In version 1, a bare `auto` had this fixed budget.
AUTO_OF_VERSION_1 = "auto:0.0004"
_SOURCES_OF_VERSION_1 = ("model", "tokenizer", "data", "eval_data")
_VERIFIERS_OF_VERSION_1 = ("countdown", "math", "maths")


def migrated_options(info: dict[str, Any]) -> dict[str, Any]:
    """Return the options in a run.json, spelt as they are today."""
    options = dict(info["options"])
    if info["format_version"] == 1 and "reuse" in options and parse_reuse(options["reuse"]).kind == "auto":
        options["reuse"] = AUTO_OF_VERSION_1
    return options


def migrated_reuse(reuse: ReuseSetting, info: dict[str, Any]) -> ReuseSetting:
    """Return the option `reuse` as it applies to a resumed run, whose run.json is `info`.

    In format version 1, `auto` meant a fixed budget. Such a run keeps that meaning, and any other value is unchanged.
    """
    if reuse.kind == "auto" and migrated_options(info).get("reuse") == AUTO_OF_VERSION_1:
        return parse_reuse(AUTO_OF_VERSION_1)
    return reuse


def migrated_info(info: dict[str, Any]) -> dict[str, Any]:
    """Return a run.json with today's options, and with the keys that resuming needs and version 1 lacked."""
    migrated = info | {"options": migrated_options(info)}
    if "python_objects" not in info:
        migrated["python_objects"] = _python_objects_of_version_1(info["options"])
    if "checkpoint" not in info:
        # Version 1 recorded only the updates that were made, which a run that failed may not have saved.
        migrated["checkpoint"] = None if info["status"] == "failed" else info.get("updates")

    # Version 1 joined no columns into a prompt. It also drained a generator, and shuffled its rows.
    reading = {"joins_columns": False, "reading_version": 1, "may_stream": "streamed" in info["data"]}
    migrated["data"] = reading | info["data"]
    return migrated


def _python_objects_of_version_1(options: dict[str, Any]) -> list[str]:
    """Tell from their recorded values which options were Python objects.

    A source was recorded as its type, such as `<list>`, and a reward function as its bare name.
    """
    objects = [name for name in _SOURCES_OF_VERSION_1 if re.fullmatch(r"<\w+>", str(options.get(name)))]
    rewards = options.get("reward", [])
    if any(":" not in spec and spec not in _VERIFIERS_OF_VERSION_1 for spec in rewards):
        objects.append("reward")
    return objects


def weight_rules_of(info: dict[str, Any]) -> WeightRules:
    """Return the rules that decided which weights a stored run loads and trains. `info` is its run.json.

    A checkpoint holds only the trained weights, so a run of release 0.1 must keep that release's choices.
    """
    if not info.get("legacy_weights", True):  # Release 0.1 did not write this key.
        return WeightRules(knows_text_model=info.get("knows_text_model", False))
    return WeightRules(
        sets_towers_aside=False,
        knows_text_model=False,
        chooses_lora_targets=False,
        keeps_frozen_layers=False,
        keeps_adapter_precision=False,
        continues_loaded_adapter=False,
    )


def stored_weight_rules(rules: WeightRules) -> dict[str, bool]:
    """Return the entries of run.json from which `weight_rules_of` gets a run's rules for weights back."""
    return {"legacy_weights": not rules.sets_towers_aside, "knows_text_model": rules.knows_text_model}


def migrated_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state in today's format, with defaults for the keys that have been added since.

    Under "stage" is the RL trainer's state: its position in the data, its reuse rule, and its stored rollouts.
    """
    state = {"callbacks": {}} | state
    stage = state["stage"]
    if not stage:  # A supervised stage stores nothing of its own.
        return state
    stage = {"lr": None, "kl_coef": None, "replay": [], "replay_rotates": False} | stage
    stage["position"] = _migrated_position(stage["position"])
    if isinstance(stage["reuse"].get("rewards"), list):  # Before version 3, a run had one task.
        stage["reuse"] = stage["reuse"] | {"rewards": {"": stage["reuse"]["rewards"]}}
    if stage["round"]:
        stage["round"] = _migrated_round(stage["round"])
    stage["replay"] = [_migrated_round(round) for round in stage["replay"]]
    return state | {"stage": stage}


def _migrated_position(position: dict[str, Any]) -> dict[str, Any]:
    """Give a stored position its counts by task. Before version 3, all prompts were of the task that has no name."""
    return {"prompts_by_task": {"": position["prompts"]}} | position


def _migrated_round(round: dict[str, Any]) -> dict[str, Any]:
    """Add the indices of episodes, groups and tasks to a stored round that lacks them.

    Before version 3, each stored group was one prompt's episodes, and each episode was one sequence. There was one
    task, and the samples were those of the first groups.
    """
    rollouts = round["rollouts"]
    if "group_sizes" in rollouts:
        return round
    # A group is a prompt and its completions. Version 2 added their loss masks.
    sizes = [len(completions) for _prompt, completions, *_masks in rollouts["groups"]]
    indices = {
        "group_sizes": sizes,
        "episode_of_sequence": list(range(sum(sizes))),
        "group_of_episode": [group for group, size in enumerate(sizes) for _ in range(size)],
        "place_of_episode": [place for size in sizes for place in range(size)],
        "task_of_group": [""] * len(sizes),
        "shown_groups": list(range(len(rollouts["samples"]))),
        "position": _migrated_position(rollouts["position"]),
    }
    return round | {"rollouts": {"turns": []} | rollouts | indices}


def first_version_of_study(info: dict[str, Any]) -> int:
    """Return the format version that began a study. Version 1 did not record it apart from the file's own."""
    return int(info.get("began_as_version", info["format_version"]))
