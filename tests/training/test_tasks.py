"""Several tasks in one run: each keeps its own settings and its own name, and the run stays repeatable."""

import itertools
import json
import logging
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch

import reroll
from reroll.algorithms.batch import Batch
from reroll.algorithms.earned_reuse import joint_rise
from reroll.options.training import TrainOptions
from reroll.records import Episode, Example, Group, Prompt, Sequence
from reroll.sampling.builtin import BuiltinSampler
from reroll.training.update.method import Method
from tests import tiny
from tests.mock_vllm import mock_vllm
from tests.sandboxes import needs_sandbox
from tests.training.test_survival import outcome, signal_during_step

OWN = """
def checksum(completion_ids):
    return [sum(ids) % 5 for ids in completion_ids]

class Game:
    def __init__(self, seed):
        self.turns_left = 1 + seed % 2
    def init(self, prompt):
        return [{"role": "user", "content": "Go"}], {}
    def step(self, text):
        self.turns_left -= 1
        replies = [{"role": "user", "content": "On"}]
        return {"observations": replies, "reward": len(text) % 3, "done": not self.turns_left}
"""
RECIPE = """
[train]
prompts_per_round = 5
group_size = 3
max_new_tokens = 4
reuse = 2
replay = 1
refill = 1
updates = 6
eval_every = 4
eval_samples = 2
lr = 1e-2
quiet = true

[train.tasks.maths]
data = "maths.jsonl"
reward = ["math", "own.py:checksum"]
weight = 2
holdout = 2
system_prompt = "Add."

[train.tasks.code]
data = "code.jsonl"
reward = ["code", "own.py:checksum"]
max_new_tokens = 8
length_penalty = 0.5

[train.tasks.game]
environment = "own.py:Game"
max_new_tokens = 12
holdout = 2

[train.tasks.general]
eval_data = "quiz.jsonl"
reward = "own.py:checksum"
"""
SMALL = {
    "prompts_per_round": 4,
    "group_size": 3,
    "max_new_tokens": 4,
    "reuse": 1,
    "updates": 2,
    "quiet": True,
}


def checksum(completion_ids):
    return [sum(ids) % 5 for ids in completion_ids]


def rows(letter, count=6):
    return [{"prompt": f"{letter}{number}"} for number in range(count)]


@pytest.fixture
def recipe(jsonl):
    jsonl([{"problem": f"{number}+1?", "answer": str(number + 1)} for number in range(8)], "maths.jsonl")
    jsonl([{"prompt": f"Write f{n}.", "tests": [f"assert f() == {n}"]} for n in range(5)], "code.jsonl")
    jsonl([{"question": "Up?", "answer": "A"}, {"question": "Down?", "answer": "B"}], "quiz.jsonl")
    Path("own.py").write_text(OWN)
    Path("recipe.toml").write_text(RECIPE)
    return "recipe.toml"


@pytest.fixture
def train(tiny_model):
    return lambda **options: reroll.train(**{"model": tiny_model, "reward": checksum} | SMALL | options)


@pytest.fixture
def letters(tmp_path):
    """A model of nine letters, which often writes any one of them and often stops."""
    return tiny.save(tmp_path / "letters", tiny.model(vocabulary=13), tiny.tokenizer(letters="abcdefghi"))


@needs_sandbox
def test_a_recipe_of_four_tasks_stops_and_resumes_bit_for_bit(tiny_model, recipe, monkeypatch, tmp_path):
    whole = reroll.train(recipe, model=tiny_model, out="whole")
    with monkeypatch.context() as patch:
        signal_during_step(patch, 3)  # This is in the middle of the second round.
        with pytest.raises(KeyboardInterrupt):
            reroll.train(recipe, model=tiny_model, out="stopped")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert reroll.resume(tmp_path / "stopped", quiet=True).info["resumed_from"] == 3
    monkeypatch.chdir(tmp_path)
    assert outcome("stopped") == outcome("whole")

    assert {sample["task"] for sample in whole.samples} == {"maths", "code", "game"}
    metrics, scores = whole.metrics[0], whole.evaluations[-1]
    assert {"maths/reward/math", "code/reward/code", "game/turns", "game/no_signal"} <= metrics.keys()
    assert not {"general/reward", "maths/turns"} & metrics.keys()
    assert "code/score" not in scores
    assert scores["score"] == pytest.approx(
        fmean(scores[f"{name}/score"] for name in ("maths", "game", "general"))
    )


def test_each_task_has_its_own_prompts_rewards_lengths_and_stops_on_one_sampler(train, letters, monkeypatch):
    seen = {"short": [], "long": []}
    calls = []
    sample = BuiltinSampler.sample
    monkeypatch.setattr(
        BuiltinSampler, "sample", lambda self, requests: calls.append(self) or sample(self, requests)
    )

    def short(prompts, completions, completion_ids):
        seen["short"] += zip(prompts, completions, completion_ids, strict=True)
        return [len(ids) for ids in completion_ids]

    def long(prompts, completions, completion_ids):
        seen["long"] += zip(prompts, completions, completion_ids, strict=True)
        return [100 + len(ids) for ids in completion_ids]

    tasks = {
        "short": {"data": ["a", "b"], "reward": short, "weight": 3},
        "long": {
            "data": [{"q": "c"}],
            "prompt_template": "i{q}",
            "reward": long,
            "max_new_tokens": 9,
            "stop": "e",
        },
    }
    run = train(model=letters, tasks=tasks, max_new_tokens=3, group_size=30, updates=1)

    assert len(calls) == 1
    assert (len(seen["short"]), len(seen["long"])) == (90, 30)
    assert {prompt for prompt, _, _ in seen["long"]} == {"ic"}
    assert (
        max(len(ids) for _, _, ids in seen["short"]) == 3 < max(len(ids) for _, _, ids in seen["long"]) <= 9
    )
    assert any("e" in text[:-1] for _, text, _ in seen["short"])
    assert not any("e" in text[:-1] for _, text, _ in seen["long"])
    assert run.metrics[0]["long/reward"] == pytest.approx(100 + fmean(len(ids) for _, _, ids in seen["long"]))


def test_an_episode_keeps_to_its_own_task_s_length(train):
    def add(a: int) -> int:
        """Add one."""
        return a + 1

    tasks = {"tools": {"data": rows("t"), "tools": [add]}, "long": {"data": rows("l"), "max_new_tokens": 30}}
    metrics = train(tasks=tasks, updates=1, chat_template="plain").metrics[0]
    assert metrics["tools/completion_length"] <= 4 < metrics["long/completion_length"]


def test_an_agent_keeps_to_its_own_task_s_length_and_is_evaluated_greedily(train):
    async def solve(client, prompt):
        messages = [{"role": "user", "content": prompt}]
        reply = await client.chat.completions.create(model="policy", messages=messages)
        return float(reply.usage.completion_tokens)

    tasks = {
        "agent": {"data": rows("t"), "agent": solve, "reward": [], "holdout": 2},
        "long": {"data": rows("l"), "max_new_tokens": 30, "holdout": 2},
    }
    run = train(tasks=tasks, updates=1, chat_template="plain")
    metrics, scores = run.metrics[0], run.evaluations[-1]
    assert metrics["agent/reward"] == metrics["agent/completion_length"] <= 4
    assert metrics["long/completion_length"] > 4
    assert scores["greedy"] == pytest.approx((scores["agent/greedy"] + scores["long/greedy"]) / 2)


def test_a_small_task_s_failing_episodes_raise_an_alarm(train):
    class Flaky:
        steps = 0

        def init(self, prompt):
            return [{"role": "user", "content": "Go"}], {}

        def step(self, text):
            Flaky.steps += 1
            if Flaky.steps % 2:
                raise OSError("no answer")
            return {"observations": [], "reward": 1, "done": True}

    game = {"environment": Flaky, "max_turn_tokens": 2, "episode_concurrency": 2, "tool_concurrency": 0}
    tasks = {"large": {"data": rows("l"), "weight": 3}, "game": game}
    run = train(tasks=tasks, group_size=8, updates=1)
    (alarm,) = run.info["alarms"]
    assert alarm["message"].startswith("game: 4 of the last 8 episodes have failed")
    assert run.metrics[0]["game/completion_length"] <= 2 < run.metrics[0]["large/completion_length"]


def test_the_server_has_room_for_the_longest_task(tiny_model):
    tasks = {"short": GOOD, "long": GOOD | {"max_new_tokens": 50}}
    served = reroll.serve_command(
        model=tiny_model, tasks=tasks, max_prompt_tokens=10, max_new_tokens=4, lora_rank=2
    )
    assert "--max-model-len 60" in served["command"]


def scored_group(task, rewards):
    episodes = [Episode("p", [Sequence([1], [5, 6], [True, True])], reward=reward) for reward in rewards]
    return Group(Prompt(Example("p", {}, "row 1"), [1], task=task), episodes)


@pytest.mark.parametrize(
    "settings",
    [{"advantage": "shrinkage"}, {"scale_advantages": "batch"}, {"advantage": "reinforce++", "kl_coef": 0}],
)
def test_a_task_s_advantages_are_what_they_would_be_without_the_others(settings):
    advantage = Method.of(TrainOptions(model="m", data="d", reward="math", **settings)).advantage
    small = [scored_group("small", rewards) for rewards in ([0, 1, 1], [0, 0, 1], [1, 1, 1])]
    large = [scored_group("large", rewards) for rewards in ([300, 100, 200], [500, 100, 100])]

    def by_group(groups):
        return advantage.estimate(Batch.of(groups), None).advantages.view(len(groups), -1)

    mixed = by_group([small[0], large[0], small[1], small[2], large[1]])
    torch.testing.assert_close(mixed[[0, 2, 3]], by_group(small), rtol=0, atol=0)
    torch.testing.assert_close(mixed[[1, 4]], by_group(large), rtol=0, atol=0)


def test_a_rise_in_a_small_reward_is_not_drowned_by_a_large_one():
    rising = [[0.1 * round, 0.01] for round in range(5)]  # Its slope is 1 / sqrt(0.1) standard errors.
    flat = [[500.0, 10_000.0]] * 5
    assert joint_rise([rising, flat]) == pytest.approx((10 / 2) ** 0.5)


def test_refill_and_length_penalties_go_by_task(train):
    met = Counter()

    def flat(prompts, completions):
        met["flat"] += len(prompts) // 3
        return [0.0] * len(prompts)

    def varied(prompts, completions):
        met["varied"] += len(prompts) // 3
        return [float(place % 3) for place in range(len(prompts))]

    tasks = {"flat": {"data": rows("f"), "reward": flat}, "varied": {"data": rows("v"), "reward": varied}}
    run = train(tasks=tasks, refill=2)
    assert met == {"flat": 12, "varied": 4}
    assert (run.metrics[1]["flat/no_signal"], run.metrics[1]["no_signal"]) == (1, 0.5)

    tasks["varied"]["truncated"] = "mask"
    tasks["also"] = {"data": rows("a"), "reward": varied}
    learns = {sample["task"]: any(sample["advantages"]) for sample in train(tasks=tasks, updates=1).samples}
    assert learns == {"flat": False, "varied": False, "also": True}


def test_a_task_s_own_options_displace_those_at_the_top_that_would_not_fit():
    tasks = {"a": {}, "b": {"reward": "math"}, "c": {"eval_data": "quiz.jsonl"}}
    top = {"data": "d.jsonl", "reward": ["x.py:f", "x.py:g"], "reward_weights": [1, 2], "holdout": 5}
    a, b, c = TrainOptions(model="m", tasks=tasks, **top).task_specs()
    assert (a.options.data, a.options.reward_weights, a.options.holdout) == ("d.jsonl", [1, 2], 5)
    assert (b.options.reward, b.options.reward_weights) == (["math"], None)
    assert (c.is_watched, c.options.holdout) == (True, None)


GOOD = {"data": ["a", "b"]}
CHECKED = {"data": [{"numbers": [2, 1], "target": 3}], "reward": ["countdown", checksum]}
ENDLESS = {"data": map(str, itertools.count())}


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ("{oops", "JSON object"),
        ({}, "map each task's name"),
        ({"a": "a.jsonl"}, "table of options"),
        ({"reward": GOOD}, "name of a metric"),
        ({"a/b": GOOD}, "cannot name a task"),
        ({"a": GOOD | {"lr": 1}}, "In the task a: lr is the same for all tasks"),
        ({"a": GOOD | {"wieght": 1}}, "Did you mean weight"),
        ({"a": GOOD | {"weight": -1}}, "In the task a: weight: -1"),
        ({"a": GOOD | {"max_new_tokens": 0}}, "In the task a: max_new_tokens: 0"),
        ({"a": GOOD | {"max_new_tokens": 512}}, "In the task a: max_new_tokens: 512 leaves no room"),
        ({"a": GOOD, "b": {}}, "In the task b: data is required"),
        ({"a": GOOD | {"reward": []}}, "In the task a: reward is required"),
        ({"a": GOOD | {"reward": "math"}}, "In the task a: .*no gold answer"),
        ({"a": CHECKED, "b": CHECKED | GOOD}, "In the task b: .*a Countdown problem needs"),
        ({"a": ENDLESS, "b": ENDLESS}, "the tasks a and b have the same generator"),
        ({"a": GOOD, "b": {"data": "missing.jsonl"}}, "In the task b: .*missing.jsonl"),
        ({"a": {"eval_data": ["a"]}}, "nothing to train on"),
        ({"a": GOOD, "b": GOOD | {"weight": 0}}, "In the task b: .*needs eval_data or holdout"),
        ({"a": GOOD | {"eval_data": {"a": ["c"]}}}, "also the name of a held-out set"),
    ],
)
def test_a_mistake_in_a_task_is_named(train, tasks, message):
    with pytest.raises(reroll.InputError, match=message):
        train(tasks=tasks, dry_run=True)


def test_a_notice_names_its_task(train, caplog):
    tasks = {"whole": GOOD, "cut": {"data": ["a", "bbbbb"], "max_prompt_tokens": 3, "overlong": "drop"}}
    with caplog.at_level(logging.WARNING):
        train(tasks=tasks, dry_run=True)
    (notice,) = caplog.messages
    assert notice.startswith("In the task cut: data: dropped 1 of 2 rows")


def test_an_option_is_idle_only_if_no_task_uses_it(train, caplog):
    tasks = {"a": GOOD | {"max_turns": 2}, "b": GOOD | {"holdout": 1}}
    with caplog.at_level(logging.WARNING):
        train(tasks=tasks, eval_every=3, judge_timeout=5, dry_run=True)
    assert sorted(message.split(":")[0] for message in caplog.messages if "no effect" in message) == [
        "judge_timeout has no effect here",
        "max_turns has no effect in the task a",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": GOOD | {"weight": 2}}, "weight of the task a was 1.0 and is now 2.0"),
        ({"a": {"data": ["a", "c"]}}, "data of the task a differs"),
        ({"c": GOOD}, r"the tasks were \['a', 'b'\] and are now"),
    ],
)
def test_a_resumed_run_must_have_the_same_tasks(train, change, message):
    tasks = {"a": GOOD, "b": GOOD}
    train(tasks=tasks, updates=1, out="run")
    with pytest.raises(reroll.InputError, match=message):
        train(tasks=tasks | change, out="run", resume=True)
    with pytest.raises(reroll.InputError, match=r"tasks=\.\.\."):
        reroll.resume("run", reward=checksum)


def test_a_dry_run_from_json_shows_each_task(tiny_model, recipe, cli):
    tasks = {
        "maths": {"data": "maths.jsonl", "reward": "math", "weight": 3, "system_prompt": "Add."},
        "code": {"data": "code.jsonl", "reward": "own.py:checksum", "max_new_tokens": 7},
    }
    shown = cli("train", model=tiny_model, tasks=json.dumps(tasks), dry_run=True).out
    maths, code = shown.split("The first prompt of code")
    assert "System: Add." in maths
    assert "Add." not in code
    assert "task code: 25% of the prompts, no rows held out, up to 7 new tokens" in shown


@pytest.mark.parametrize("overlap", [False, True])
def test_tasks_share_a_server_and_one_push_of_the_weights_a_round(train, letters, overlap, monkeypatch):
    tasks = {"short": {"data": ["a", "b"], "max_new_tokens": 1}, "long": {"data": ["c"], "stop": "e"}}
    with mock_vllm(letters) as server:
        options = {"model": letters, "tasks": tasks, "sampler": server.url, "overlap": overlap, "updates": 3}
        run = train(**options, out="whole")
        assert server.calls.count("/collective_rpc") == 3
        with monkeypatch.context() as patch:
            signal_during_step(patch, 2)
            with pytest.raises(KeyboardInterrupt):
                train(**options, out="stopped")
        train(**options, out="stopped", resume=True)
    assert outcome("stopped")[0] == outcome("whole")[0]
    assert all(line["short/completion_length"] == 1 < line["long/completion_length"] for line in run.metrics)


def test_a_verifier_passes_over_a_source_that_it_cannot_check(train, jsonl):
    sums = jsonl([{"numbers": [n, 1], "target": n + 1} for n in range(2, 8)], "sums.jsonl")
    code = jsonl([{"prompt": f"Write f{n}.", "tests": ["assert f()"]} for n in range(6)], "code.jsonl")

    def tests_pass(completions, tests=None):
        return [None if cases is None else 1.0 for cases in tests or [None] * len(completions)]

    run = train(data={sums: 3, code: 1}, reward=["countdown", tests_pass], holdout=6, updates=1)
    metrics, scores = run.metrics[0], run.evaluations[0]
    assert (metrics["sums/reward"], metrics["code/reward"], metrics["reward"]) == (0, 1, 0.25)
    assert {sample["task"] for sample in run.samples} == {"sums", "code"}
    assert 0 < scores["pass@1"] == scores["reward"] < 1
    with pytest.raises(reroll.InputError, match=r"code\.jsonl"):
        train(data={sums: 3, code: 1}, reward="countdown")


def test_a_reward_for_other_prompts_does_not_make_an_answer_wrong(train):
    def sums(prompts, completions):
        return [1.0 if prompt.startswith("s") else None for prompt in prompts]

    def code(prompts, completions):
        return [1.0 if prompt.startswith("c") else None for prompt in prompts]

    run = train(data=["s1"], eval_data=["s2", "c1", "neither"], reward=[sums, code], updates=1)
    assert run.evaluations[0]["pass@1"] == pytest.approx(2 / 3)
