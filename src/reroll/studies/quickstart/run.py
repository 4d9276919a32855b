"""Writing the quickstart's task into a folder, and training on it."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

from reroll import api
from reroll.data.writing import write_rows
from reroll.errors import InputError
from reroll.options.study import QuickstartOptions
from reroll.runs import storage
from reroll.runs.folder import ANSWERS, Run
from reroll.studies.quickstart import reward
from reroll.studies.quickstart.questions import questions

RECIPE = "recipe.toml"
# `lr` and `reuse` are left to their defaults.
TRAINING: dict[str, Any] = {
    "system_prompt": "Answer briefly.",
    "pass_reward": "short",
    "max_new_tokens": 28,
    "temperature": 0.8,
    "lora_rank": 16,
    "prompts_per_round": 4,
    "rounds": 8,
    "holdout": 40,
    "eval_samples": 1,
}
_FIRST_LINE = "# Written by `reroll quickstart`."


def quickstart(options: QuickstartOptions) -> dict[str, Any]:
    """Write the task, train on it, and return the run with held-out answers from before and after."""
    started = time.perf_counter()
    out = Path(options.out).expanduser()
    _check_folder(out, options)
    if not (options.resume and (out / RECIPE).exists()):
        _write_task(out, options)

    run = api.train(
        out / RECIPE, out=out / "run", resume=options.resume, overwrite=options.overwrite, quiet=options.quiet
    )
    before, *_, after = run.evaluations
    return {
        "out": str(out),
        "run": str(run.path),
        "greedy": {"before": before["greedy"], "after": after["greedy"]},
        "problems": run.info["eval_data"]["rows"],
        "answers": _greedy_answers(run),
        "alarms": run.info["alarms"],
        "seconds": time.perf_counter() - started,
    }


def _check_folder(out: Path, options: QuickstartOptions) -> None:
    """Refuse a folder whose contents the quickstart would damage."""
    recipe = out / RECIPE
    is_quickstart = recipe.is_file() and recipe.read_bytes().startswith(_FIRST_LINE.encode())
    if not is_quickstart and out.is_dir() and any(out.iterdir()):
        raise InputError(f"out: {out} holds other files. Name a new or empty folder.")
    if is_quickstart and not (options.resume or options.overwrite):
        raise InputError(
            f"out: {out} already holds a quickstart. Pass --resume, --overwrite or another --out."
        )


def _write_task(out: Path, options: QuickstartOptions) -> None:
    """Write the three files that make a task: its recipe, its data and its reward."""
    data_file = out / "questions.jsonl"
    reward_file = out / "reward.py"
    settings = {
        "model": options.model,
        "data": str(data_file),
        "reward": f"{reward_file}:short",
        **TRAINING,
        "seed": options.seed,
    }
    # A text or a number in JSON is also one in TOML.
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
    recipe = "\n".join([_FIRST_LINE, *lines, ""])

    storage.make_folder(out)
    storage.write_atomically(out / RECIPE, recipe.encode())
    write_rows(data_file, questions(options.seed))
    shutil.copyfile(reward.__file__, reward_file)


def _greedy_answers(run: Run) -> list[dict[str, Any]]:
    """Return the held-out questions whose answers the run logged, each with its first and its last greedy answer."""
    first, *_, last = storage.read_lines(run.path / ANSWERS)
    return [
        {"prompt": before["prompt"], "before": before["greedy"], "after": after["greedy"]}
        for before, after in zip(first["shown"], last["shown"], strict=True)
    ]
