"""Whether a command goes on with the run in its folder, or would make another run of it.

Throughout, `previous` is the run in the folder, and `info` is the run.json that the present command would write.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from reroll.errors import InputError, excerpt
from reroll.models.memory.planning import Overrides
from reroll.options.facts import Fact
from reroll.options.paths import anchored
from reroll.options.runs import ResumeOptions
from reroll.options.stage import TrainingOptions
from reroll.reuse_setting import parse_reuse
from reroll.runs.folder import Run
from reroll.runs.migrations import migrated_info, migrated_options
from reroll.terminal import log
from reroll.training.checkpoints import update_of
from reroll.training.setup.saved_options import options_class


class _Change(NamedTuple):
    subject: str
    before: Any
    after: Any


def check_same_run(previous: Run | None, info: dict[str, Any], is_steered: bool = False) -> None:
    """Refuse to resume the run `previous` if its options, data or starting weights differ, or its checkpoints are gone.

    `info` is the run.json that the present command would write. It has the starting weights' fingerprint only once the
    model has loaded, so this is called both before and after. `is_steered` is true under `reroll resume`, which may
    change some options, such as `lr`.
    """
    if previous is None:
        return
    command = previous.info["command"]
    if command != info["command"]:
        raise InputError(
            f"resume: {previous.path} is a run of `{command}`. Repeat that command, or use another --out."
        )

    differences = _option_differences(previous, info["options"], is_steered)
    if not differences:  # Changed options often change the rows too, so only the cause is reported.
        differences = _data_differences(previous, info)
    if "start_weights" in info and previous.info["start_weights"] != info["start_weights"]:
        differences.append(f"the weights of {info['options']['model']} have changed")
    if differences:
        raise InputError(
            f"resume: this would not be the run in {previous.path}: {'; '.join(differences)}. "
            "Repeat the command as it was (its options are in run.json), or use another --out. "
            f"`reroll resume {previous.path}` needs no options, and can change lr, kl_coef, reuse and more."
        )
    _check_checkpoints_remain(previous, info)


def is_complete(previous: Run, info: dict[str, Any], checkpoint: Path | None = None) -> bool:
    """Whether the run `previous` has finished, and the present command, described by `info`, would add nothing.

    `checkpoint` is its newest. If that is older than the last update, the run is not complete, so that the lost
    checkpoint is made again.
    """
    if checkpoint and update_of(checkpoint) != previous.info.get("updates"):
        return False
    old_options = _options_with_defaults(previous)
    compared = [*options_class(previous).having(Fact.MAY_RISE), "merge_adapter"]
    asks_the_same = all(old_options[name] == info["options"][name] for name in compared)
    return previous.status == "finished" and asks_the_same and previous.model.is_dir()


def changes_since(previous: Run, info: dict[str, Any], update: int) -> list[dict[str, Any]]:
    """Return a resumed run's history of changed options and inputs, and warn of those that this command changes.

    `info` is the run.json that this command would write, and `update` is that of the checkpoint which it resumes from.
    """
    # The updates after the checkpoint are made again, so a change that was made among them now starts there.
    history = [
        change | {"update": min(change["update"], update)} for change in previous.info.get("changes", [])
    ]
    for change in _steered_options(previous, info, update) + _edited_inputs(previous, info):
        history.append(
            {"update": update, "option": change.subject, "from": change.before, "to": change.after}
        )
    return history


def kept_choices(previous: Run | None, options: TrainingOptions, device_type: str) -> Overrides:
    """Return the memory settings, such as the micro-batch size, that are fixed and not left to the planner.

    These are the ones that the user gave. A run that resumes `previous` on the same kind of device also keeps the
    ones that were planned for it then.
    """
    choices = Overrides(
        micro_batch_tokens=options.given_micro_batch_tokens,
        compile=options.compile,
        activation_checkpointing=options.given_activation_checkpointing,
        device_memory=options.device_memory,
        may_recompute=options.given_activation_checkpointing is not False,
    )
    if previous is None or not previous.info.get("device", "").startswith(device_type):
        return choices

    old_options = previous.info["options"]
    if choices.micro_batch_tokens is None:
        choices = replace(choices, micro_batch_tokens=old_options["micro_batch_tokens"])
    if choices.activation_checkpointing is None:
        choices = replace(choices, activation_checkpointing=old_options["activation_checkpointing"])

    # Compiling and the size of the cache both change how sums are rounded.
    old_plan = previous.info.get("plan")
    if options.deterministic and old_plan:
        choices = replace(choices, cache_bytes=old_plan["cache_bytes"])
        if options.compile == "auto":
            choices = replace(choices, compile=old_plan["compile"])
    return choices


def _options_with_defaults(run: Run) -> dict[str, Any]:
    """Return a run's saved options, with the default for any option that did not exist when it was saved."""
    defaults = {name: field.default for name, field in options_class(run).model_fields.items()}
    return defaults | migrated_options(run.info)


def _option_differences(previous: Run, new_options: dict[str, Any], is_steered: bool) -> list[str]:
    """Describe each option whose new value would keep the run `previous` from being resumed.

    Some options may change freely, some only under `reroll resume` (`is_steered`), and limits may be raised.
    """
    kind = options_class(previous)
    old_options = _options_with_defaults(previous)
    directory = previous.info.get("directory", ".")
    schedule = _schedule_over_the_run(old_options)

    ignored = {*kind.having(Fact.MAY_CHANGE), "tasks"}  # The tasks are compared one by one, at the end.
    if is_steered:
        ignored.update(kind.having(Fact.MAY_BE_STEERED))
    was_an_object = "environment" in previous.info.get("python_objects", ())
    if was_an_object and isinstance(new_options.get("environment"), dict):
        ignored.add("environment")  # An earlier release recorded only that it was a mapping.

    differences = []
    for name in new_options.keys() - ignored:
        old = old_options[name]
        new = new_options[name]
        # Two spellings of one path are the same, also in `file.py:name` and `model:FOLDER`.
        names = kind.named_by(name)
        if old == new or anchored(names, old, directory) == anchored(names, new, "."):
            continue
        difference = f"{name} was {excerpt(old)} and is now {excerpt(new)}"
        if name not in kind.having(Fact.MAY_RISE) or not _is_raised(old, new):
            differences.append(difference)
        elif schedule and name in kind.having(Fact.RUN_LENGTH):
            differences.append(f"{difference}, and {schedule} is spread over the run's length")
    differences += _task_differences(previous, old_options.get("tasks") or {}, new_options.get("tasks") or {})
    return sorted(differences)


def _task_differences(previous: Run, old_tasks: dict[str, Any], new_tasks: dict[str, Any]) -> list[str]:
    """Describe how the tasks differ from the run's: in their names and order, or in an option that may not change."""
    if list(old_tasks) != list(new_tasks):
        return [f"the tasks were {excerpt(list(old_tasks))} and are now {excerpt(list(new_tasks))}"]

    kind = options_class(previous)
    directory = previous.info.get("directory", ".")
    differences = []
    for task, new_table in new_tasks.items():
        old_table = old_tasks[task]
        for name in {*old_table, *new_table} - set(kind.having(Fact.MAY_CHANGE)):
            old = old_table.get(name)
            new = new_table.get(name)
            names = kind.named_by(name)
            if old != new and anchored(names, old, directory) != anchored(names, new, "."):
                differences.append(f"{name} of the task {task} was {excerpt(old)} and is now {excerpt(new)}")
    return differences


def _is_raised(old_limit: int | None, new_limit: int | None) -> bool:
    """Whether a limit has become higher, where None is no limit at all."""
    if old_limit is None:
        return False
    return new_limit is None or new_limit > old_limit


def _schedule_over_the_run(options: dict[str, Any]) -> str | None:
    """Name a schedule that depends on the run's total length, such as `lr_schedule cosine`, or return None."""
    if options["lr_schedule"] != "constant":
        return f"lr_schedule {options['lr_schedule']}"
    if "reuse" in options and parse_reuse(options["reuse"]).kind == "schedule":
        return f"reuse {options['reuse']}"
    return None


def _data_differences(previous: Run, info: dict[str, Any]) -> list[str]:
    """Describe how the rows in `info`, the present command's run.json, differ from those of the run `previous`."""
    if "tasks" not in info:
        return _row_differences(previous.info, info, of_task="")
    differences = []
    for task, described in info["tasks"].items():
        differences += _row_differences(previous.info["tasks"][task], described, f" of the task {task}")
    return differences


def _row_differences(old_info: dict[str, Any], new_info: dict[str, Any], of_task: str) -> list[str]:
    """Describe how the training rows, or else the held-out rows, have changed. It is empty if neither have.

    `of_task` is a phrase for the message, such as " of the task maths", and is empty in a run without tasks.
    """
    for name in ("data", "eval_data"):
        old = old_info.get(name) or {}
        new = new_info.get(name) or {}
        if old.get("fingerprint") != new.get("fingerprint"):
            return [
                f"{name}{of_task} differs ({old.get('rows', 0)} rows from {old.get('name')} then, "
                f"{new.get('rows', 0)} rows from {new.get('name')} now)"
            ]
    return []


def _check_checkpoints_remain(previous: Run, info: dict[str, Any]) -> None:
    """Refuse to go on with a run that once saved a checkpoint and now has none."""
    has_saved = bool(migrated_info(previous.info)["checkpoint"])
    has_checkpoint = any(previous.path.glob("checkpoints/*update-*"))
    if has_saved and not has_checkpoint and not is_complete(previous, info):
        raise InputError(
            f"resume: the checkpoints of {previous.path} are gone, so it cannot go on from update "
            f"{previous.info['updates']}. Restore them, start a new run from its model in another --out, "
            "or pass --overwrite to start again."
        )


def _steered_options(previous: Run, info: dict[str, Any], update: int) -> list[_Change]:
    """Return the options, such as `lr`, that a resumed run changes from `update` on, and warn of each."""
    old_options = _options_with_defaults(previous)
    new_options = info["options"]
    steerable = options_class(previous).having(Fact.MAY_BE_STEERED)
    changes = []
    for name in ResumeOptions.model_fields:
        if name in steerable and old_options[name] != new_options[name]:
            change = _Change(name, old_options[name], new_options[name])
            log.warning("From update %d on, %s is %s, and not %s.", update, name, change.after, change.before)
            changes.append(change)
    return changes


def _edited_inputs(previous: Run, info: dict[str, Any]) -> list[_Change]:
    """Return the user's functions and the frozen models that have changed since the run last ran, and warn of each."""
    changes = []
    old_digests = previous.info.get("reward_sources", {})
    for name, digest in info["reward_sources"].items():
        if name in old_digests and old_digests[name] != digest:
            log.warning("The source of %s has changed, so the run's scores may not be comparable.", name)
            changes.append(_Change(f"the source of {name}", old_digests[name], digest))

    old_fingerprints = previous.info.get("frozen_weights", {})
    for name, fingerprint in info.get("frozen_weights", {}).items():
        if name in old_fingerprints and old_fingerprints[name] != fingerprint:
            log.warning("The weights of the %s have changed, and the run goes on with the new ones.", name)
            changes.append(_Change(f"the weights of the {name}", old_fingerprints[name], fingerprint))
    return changes
