"""Whatever a reward does to its process, the run goes on or stops with a clear cause."""

import asyncio
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import reroll

ROWS = [{"prompt": "p", "completion": "x" * n} for n in range(1, 5)]
RUN = {"data": ["a", "b"], "prompts_per_round": 2, "group_size": 3, "max_new_tokens": 3, "updates": 2}


def backtracks(completions):
    re.match(r"(\w+\s?)+$", "word " * 40 + "!")


def retries(completions):
    def once():
        while True:
            try:  # noqa: SIM105
                time.sleep(0.2)
            except:  # noqa: E722
                pass

    while True:
        try:  # noqa: SIM105
            once()
        except:  # noqa: E722
            pass


async def blocks(completions):
    time.sleep(4)


async def quick(completions):
    await asyncio.sleep(0)
    return [1] * len(completions)


@pytest.mark.parametrize("reward", [backtracks, retries, blocks])
def test_a_hang_is_ended_and_leaves_nothing_behind(reward):
    with pytest.raises(reroll.RewardError, match=f"{reward.__name__} has not returned after 0.3 seconds"):
        reroll.score(data=ROWS, reward=reward, reward_timeout=0.3)
    assert (sys.gettrace(), sys.getprofile(), signal.getitimer(signal.ITIMER_VIRTUAL)) == (None, None, (0, 0))
    assert reroll.score(data=ROWS, reward=quick, reward_timeout=1.5)["mean"] == 1


def test_ctrl_c_is_not_swallowed():
    def reward(completions):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return [0] * len(completions)

    with pytest.raises(KeyboardInterrupt):
        reroll.score(data=ROWS, reward=reward)


def test_a_reward_keeps_its_changes_to_itself(tiny_model):
    Path("elsewhere").mkdir()
    Path("r.py").write_text(
        "import os, signal, torch\n"
        "os.chdir('elsewhere'); torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64)\n"
        "def f(completions):\n"
        "    assert os.getcwd().endswith('elsewhere') and not torch.is_grad_enabled()\n"
        "    signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "    return range(len(completions))"
    )
    before = os.getcwd(), torch.get_default_dtype(), signal.getsignal(signal.SIGTERM)
    run = reroll.train(model=tiny_model, reward="r.py:f", out="run", **RUN)
    assert (os.getcwd(), torch.get_default_dtype(), signal.getsignal(signal.SIGTERM)) == before
    assert run.metrics[0]["grad_norm"] > 0
    assert Path("run/model/config.json").exists()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_rewards_child_has_the_callers_handlers(tiny_model):
    codes = []

    def reward(completions):
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
        codes.append(child.exitcode)
        return range(len(completions))

    reroll.train(model=tiny_model, reward=reward, reuse=1, **RUN)
    assert codes == [-signal.SIGTERM] * 2


@pytest.mark.parametrize(
    ("body", "key"),
    [
        (
            "def f(completions): ctypes.CDLL(None).printf(b'C'); print(1, file=sys.__stdout__); return [1] * 4",
            "mean",
        ),
        ("atexit.register(print, 'bye')\ndef f(completions): return [1] * 4", "mean"),
        ("sys.exit(0)", "error"),
        ("def f(completions): return [-sys.float_info.max] * 4", "error"),
    ],
)
def test_json_output_is_one_object(jsonl, body, key):
    Path("r.py").write_text(f"import atexit, ctypes, sys\n{body}")
    command = [sys.executable, "-m", "reroll", "score", "--data", jsonl(ROWS), "--reward", "r.py:f", "--json"]
    done = subprocess.run(command, capture_output=True, check=False)
    assert key in json.loads(done.stdout)
    assert (done.returncode == 0) == (key == "mean")


@pytest.mark.parametrize("failure", [lambda: 1 / 0, lambda: time.sleep(60), lambda: float("inf")])
def test_skipping_leaves_just_the_bad_completion_unscored(failure, caplog):
    def fussy(completions):
        return [failure() if text == "xx" else len(text) for text in completions]

    rewards = [fussy, lambda completions: [10] * len(completions)]
    found = reroll.score(data=ROWS, reward=rewards, on_reward_error="skip", reward_timeout=0.2)
    assert found["rewards"] == [11, None, 13, 14]
    assert "fussy/errors" in caplog.text


def test_skipping_scores_the_rest_of_a_group_together(tiny_model):
    bad = []

    def group_size(completion_ids, trainer_state):
        bad[:] = bad or completion_ids[:1]
        assert trainer_state.global_step or bad[0] not in completion_ids
        return [len(completion_ids)] * len(completion_ids)

    run = reroll.train(model=tiny_model, reward=group_size, reuse=1, on_reward_error="skip", **RUN)
    samples = [json.loads(line) for line in (run.path / "samples.jsonl").read_text().splitlines()]
    assert [sample["rewards"] for sample in samples[:2]] == [[None, 2, 2], [3, 3, 3]]
    assert [row["group_size/errors"] for row in run.metrics] == [1, 0]


def test_skipping_stops_at_a_function_that_always_fails():
    with pytest.raises(reroll.RewardError, match="ZeroDivisionError"):
        reroll.score(data=ROWS * 10, reward=lambda completions: 1 / 0, on_reward_error="skip")
