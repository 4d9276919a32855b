import subprocess
import sys
from pathlib import Path

import pytest

from reroll.api import COMMANDS
from reroll.options.training import SftOptions, TrainOptions


def test_help_and_data_commands_do_not_import_torch(jsonl):
    data = jsonl([{"prompt": "a", "completion": "<answer>1</answer>", "nums": [1], "target": 1}])
    lines = [
        ["--help"],
        ["train", "--help"],
        ["inspect", data],
        ["score", "--data", data, "--reward", "countdown"],
    ]
    script = (
        f"import sys; from reroll.cli.app import run; assert not any(map(run, {lines})); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(cli, command):
    assert "--json" in cli(command, "--help").out


def test_flags_override_a_recipe(cli, jsonl, tiny_model):
    data = jsonl([{"prompt": "a", "nums": [1], "target": 1}])
    Path("recipe.toml").write_text(
        f'model = "{tiny_model}"\ndata = "{data}"\nreward = "countdown"\nreuse = 4\nstop = "x"\nchat = true\n'
    )
    found = cli(
        "train",
        "recipe.toml",
        "--dry-run",
        "--json",
        "--no-chat",
        "--stop",
        "[1]",
        "--stop",
        "--end",
        "--reuse=3",
    ).json["options"]
    assert (found["reuse"], found["stop"], found["chat"], found["reward"]) == (
        "3",
        ["[1]", "--end"],
        False,
        ["countdown"],
    )


def test_a_recipe_with_a_table_for_each_command_shares_its_top_level():
    Path("recipe.toml").write_text(
        'data = "d"\nmodel = "base"\nreward = "math"\n[sft]\nepochs = 2\n[train]\nmodel = "sft"\n'
    )
    sft, train = (options.resolve("recipe.toml", {}) for options in (SftOptions, TrainOptions))
    assert (sft.model, sft.epochs, train.model, train.reward, train.data) == ("base", 2, "sft", ["math"], "d")


def test_text_stays_text_in_a_terminal(cli, jsonl):
    shown = cli("inspect", jsonl([{"prompt": "[bold]\x1b]0;title\x07 \x9b2J", "\x1b[31m": 1}])).out
    assert "[bold]\\x1b]0;title\\x07 \\x9b2J" in shown
    assert "\x1b" not in shown


def test_progress_shows_reward_reuse_drift_and_time_left(cli, jsonl, tiny_model):
    data = jsonl([{"prompt": "a", "nums": [1], "target": 1}])
    shown = cli("train", model=tiny_model, data=data, reward="countdown", updates=2, max_new_tokens=2).err
    assert all(part in shown for part in ("round 1  update 1/2", "reward 0", "reuse 1", "drift 0", " left"))
