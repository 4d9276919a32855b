"""Environments that were written for other libraries, in every command and with every way to train."""

import asyncio
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import reroll
from reroll.algorithms import advantages
from reroll.algorithms.estimators import at_each_token
from tests import tiny
from tests.mock_vllm import mock_vllm
from tests.processes import Process
from tests.rollouts.scripted import call, play
from tests.tiers import slow
from tests.updates import one_group

TEMPLATE = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
RL = {"data": ["a", "b", "c"], "prompts_per_round": 6, "group_size": 4, "max_new_tokens": 40, "lr": 3e-3}


class Letters:
    """Three turns, each rewarded for a letter that was drawn at the start."""

    pause = staticmethod(lambda: 0)

    def init(self, prompt):
        self.letter, self.turns = random.choice("abc"), 0
        return [*prompt, {"role": "user", "content": self.letter}], {}

    def step(self, text):
        time.sleep(self.pause())
        self.turns += 1
        if os.path.exists("kill") and any(Path("run/checkpoints").glob("*2")):
            os.kill(os.getpid(), signal.SIGKILL)
        observations = [{"role": "user", "content": "d" * self.turns}]
        return {"observations": observations, "reward": float(self.letter in text), "done": self.turns == 3}


def small(family="llama"):
    words = tiny.tokenizer(chat_template=TEMPLATE, letters="abcd")
    return tiny.save("model", tiny.model(family, vocabulary=8, initializer_range=0.02), words)


def weights(run):
    return (run.model / "model.safetensors").read_bytes()


def test_an_environment_in_trls_form(monkeypatch):
    class Counter:
        def __init__(self):
            self.store = sqlite3.connect(":memory:")  # it works only on the thread that made it

        def reset(self, **row):
            self.count, self.target = 0, row["target"]
            return f" Reach {self.target}."

        def increment(self, step: int) -> int:
            """Raise the count.

            Args:
                step: By how much.
            """
            (self.count,) = self.store.execute("select ? + ?", (self.count, step)).fetchone()
            return self.count

        async def get_reward(self):
            return float(self.count == self.target)

    async def nap() -> str:
        """Rest."""
        await asyncio.sleep(0)
        return "rested"

    both = call("increment", '{"step": 2}').removesuffix("<|im_end|>") + call("nap", "{}")
    rows = [{"prompt": [{"role": "user", "content": ""}], "target": 4}]
    run, (seen,) = play(
        monkeypatch, [both, both, "Done.<|im_end|>"], data=rows, environment=Counter, tools=[nap]
    )
    assert seen["prompts"][0][-1]["content"] == " Reach 4."
    assert [one["content"] for one in seen["completions"][0] if one["role"] == "tool"] == [
        "2",
        "rested",
        "4",
        "rested",
    ]
    assert [one.count for one in seen["environments"]] == [4, 4]
    assert (run.metrics[0]["reward/environment"], run.metrics[0]["reward"]) == (1, 1.5)


@pytest.mark.slow
def test_one_of_skyrl_gyms_own_environments(monkeypatch):
    from skyrl_gym.envs.gsm8k.multi_turn_env import GSM8kMultiTurnEnv

    rows = [{"prompt": "6 times 7?", "reward_spec": {"ground_truth": "42"}, "extra_info": {"max_turns": 4}}]
    turns = ["#### 41<|im_end|>", "Hm.<|im_end|>", "#### 42<|im_end|>"]
    run, _ = play(monkeypatch, turns, data=rows, environment=GSM8kMultiTurnEnv, reward=[])
    assert (run.metrics[0]["turns"], run.metrics[0]["reward"]) == (3, pytest.approx(0.05 + 0 + 1))


def test_credit_by_turn_on_a_worked_example():
    # Step rewards 1, 0 and 0, 1, 1; the second also has 0.5 from another reward. Returns: 1, 0, 0 and 2.5, 2.5, 1.5.
    turns = [[(2, 1.0), (1, 0.0)], [(1, 0.0), (1, 1.0), (2, 1.0)]]
    found = at_each_token(advantages.rloo, one_group([3, 4], [1, 2.5], turns))
    assert found.tolist() == [-1.5, -1.5, -2.5, 1.5, 2.5, 1.5, 1.5]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"reuse": 2, "lora_rank": 4, "credit": "turn"}),
        slow("llama", {"advantage": "gprs-weighted", "credit": "turn"}),
        slow("llama", {"advantage": "reinforce++", "credit": "turn"}),
        slow("llama", {"advantage": "grpo", "correction": "ppo", "ratio": "token"}),
        slow("lfm2", {"advantage": "gprs"}),
        # With smaller rounds, noise hides this one's gain.
        slow("falcon_h1", {"advantage": "gprs", "prompts_per_round": 24}),
    ],
)
def test_every_way_to_train_raises_the_reward(family, options):
    run = reroll.train(
        model=small(family),
        environment=Letters,
        updates=8,
        eval_data=["d" * n for n in range(1, 25)],
        eval_samples=4,
        **RL | options,
    )
    assert run.evaluations[-1]["reward"] > run.evaluations[0]["reward"] + 0.1
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-4


def test_a_seed_gives_the_same_episodes_whoever_answers_first(monkeypatch):
    options = RL | {"model": small(), "environment": Letters, "updates": 2, "reuse": 1}
    first = reroll.train(tool_concurrency=0, **options)
    monkeypatch.setattr(Letters, "pause", staticmethod(lambda: random.SystemRandom().random() / 30))
    second = reroll.train(**options)
    assert len({(run.path / "samples.jsonl").read_text() for run in (first, second)}) == 1
    assert weights(first) == weights(second)


@pytest.fixture
def recipe():
    """A short run in the Letters environment, as a file that other processes can read."""
    Path("rows.txt").write_text("a\nb\nc\n")
    options = {"model": small(), "data": "rows.txt", "environment": f"{__name__}:Letters"}
    options |= {"updates": 4, "reuse": 1, "max_new_tokens": 40, "group_size": 4, "lr": 1e-2}
    lines = [f"{name} = {json.dumps(value)}\n" for name, value in options.items()]
    Path("recipe.toml").write_text("".join(lines))
    return "recipe.toml"


@pytest.mark.slow
def test_a_run_killed_in_an_episode_resumes(recipe):
    Path("kill").touch()
    killed = Process("reroll", "train", recipe, "--out", "run", "--save-every", "2").wait()
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    os.remove("kill")
    assert weights(reroll.train(recipe, out="run", resume=True)) == weights(reroll.train(recipe))


@pytest.mark.slow
def test_two_ranks_under_torchrun_play_the_episodes_of_one(recipe, request):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    done = subprocess.run(
        [*torchrun, "-m", "reroll", "train", recipe, "--out", "two"],
        env=os.environ | {"PYTHONPATH": str(request.config.rootpath)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    alone = reroll.train(recipe)
    for name in ("reward", "grad_norm"):
        found = [row[name] for row in reroll.Run.open("two").metrics]
        assert found == pytest.approx([row[name] for row in alone.metrics], rel=1e-3)


def test_episodes_on_a_server():
    with mock_vllm(reroll.serve_command(model=small())["arguments"][2]) as server:
        run = reroll.train(model="model", environment=Letters, sampler=server.url, updates=2, reuse=1, **RL)
    assert run.metrics[0]["turns"] > 2
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-4


def test_eval_compare_and_the_report():
    given = {"model": small(), "environment": Letters, "max_new_tokens": 40, "data": ["a", "b", "c", "d"]}
    result = reroll.evaluate(samples=2, out="eval", **given)
    records = [json.loads(line) for line in Path("eval/completions.jsonl").read_text().splitlines()]
    for record in records:
        letter = record["prompt"][-1]["content"]
        earned = [sum(letter in one["content"] for one in chat[::2]) for chat in record["transcripts"]]
        assert record["rewards"] == earned
    assert result["turns"] > 2
    assert reroll.compare(baseline="model", judge="environment", **given)["ties"] == 4
    run = reroll.train(updates=1, **given)
    assert "User: dd" in (run.path / "report.html").read_text()
