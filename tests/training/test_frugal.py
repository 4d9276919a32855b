"""`frugal` and replay, in whole runs."""

from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file, save_file

import reroll
from reroll.algorithms.reuse import Fixed
from reroll.options.training import TrainOptions
from reroll.records import Position
from reroll.training.rl.round import Round
from reroll.training.rl.schedule import ScheduleConfig, UpdateSchedule
from tests import oracle, tiny
from tests.training.letters import of_rounds, train
from tests.updates import Updates, batch_of


def test_frugal_makes_more_and_smaller_updates_than_the_default():
    same = {
        "rounds": 4,
        "prompts_per_round": 16,
        "group_size": 2,
        "replay": 0,
        "optimizer": "adamw",
        "lr_boost": 50,
    }
    default, frugal = train(**same), train(algorithm="frugal", **same)
    assert frugal.metrics[-1]["reuse"] > 1.2 * default.metrics[-1]["reuse"]
    assert of_rounds(frugal, "lr")[-1] < 0.8 * of_rounds(default, "lr")[-1]


def test_settings_that_undo_frugal_are_named(caplog):
    train(algorithm="frugal", reuse=2, dry_run=True)
    assert "lr_boost has no effect" in caplog.text
    with pytest.raises(reroll.InputError, match="compares across groups"):
        train(algorithm="frugal", scale_advantages="group")


def schedule_of(updates, passes=1, replay=0):
    config = ScheduleConfig(mini_batches=1, replay=replay, lr=0.0, kl_coef=0.0, temperature=1.0)
    return UpdateSchedule(updates.policy, updates.method, Fixed(passes), config)


def round_of(batch, number=1, lag=0):
    position = Position(number, {"": 2 * number})
    return Round(batch, position, lag, run_fraction=0.0, metrics={}, samples=[], shown_groups=[])


def test_a_lagged_round_with_a_sampler_correction_can_be_saved():
    options = TrainOptions(model="", data="", reward="countdown", kl_coef=0, sampler_correction="token")
    groups = oracle.ragged_groups()
    drawn = [-1.0] * sum(sum(group.lengths) for group in groups)
    schedule = schedule_of(Updates(tiny.policy(tiny.model()), options))
    schedule.begin(round_of(batch_of(groups, [1.0, 0.0, 0.0] * 2, sampler_logp=drawn), lag=1))
    save_file(schedule.state_dict()[1], "round.safetensors")
    assert load_file("round.safetensors")["round/behavior_logp"].tolist() == drawn


def test_every_second_pass_goes_back_in_turn():
    run = train(rounds=4, reuse=6, replay=2, mini_batches=2, prompts_per_round=2)
    ages = [[line["replay_age"] for line in run.metrics if line["round"] == n][::2] for n in (1, 2, 3, 4)]
    assert ages == [[0] * 6, [0, 1] * 3, [0, 1, 0, 2, 0, 1], [0, 1, 0, 2, 0, 1]]


def test_a_replayed_round_is_corrected_from_the_policy_that_drew_it():
    options = TrainOptions(model="", data="", reward="countdown", kl_coef=0, max_weight=2)
    policy, rewards = tiny.policy(tiny.model()), [1.0, 0.1, 0.0, 0.1, 0.1, 1.0]
    updates, old = Updates(policy, options), oracle.ragged_groups(seed=1)
    schedule = schedule_of(updates, passes=2, replay=1)
    with torch.no_grad():
        drawn = oracle.scores(plain := tiny.model(), old)[0]
    for number, groups, passes in ((1, old, 2), (2, oracle.ragged_groups(seed=2), 1)):
        schedule.begin(round_of(batch_of(groups, rewards), number))
        for _ in range(passes):
            schedule.count_update(updates.backward(schedule.next_batch()) | {"skipped": False}, 1, 1.0)
        oracle.drift(policy.module, 0.01, seed=groups[0].prompt[0])
    assert updates.backward(schedule.next_batch())["ess"] < 0.99
    plain.load_state_dict(policy.module.state_dict())
    oracle.rl_loss(options, plain, old, rewards, drawn, drawn).backward()
    assert oracle.relative_error(oracle.gradient(policy.module), oracle.gradient(plain)) < 1e-4


@pytest.mark.parametrize("more", [{}, {"mini_batches": 2, "lora_rank": 4, "kl_coef": 0.01}])
def test_frugal_resumes_exactly_from_within_a_round(more):
    options = {"algorithm": "frugal", "max_reuse": 5, "lr": 1e-4, **more}
    whole = train(out="whole", rounds=7, **options)
    stop = next(line["update"] for line in whole.metrics if line["round"] > 4 and line["replay_age"])
    assert of_rounds(whole, "drift_budget")[4] > 5e-4
    assert of_rounds(whole, "lr")[4] > 1e-4
    train(out="parts", rounds=7, updates=stop, **options)
    parts = train(out="parts", rounds=7, resume=True, **options)
    for ours, theirs in zip(parts.metrics, whole.metrics, strict=True):
        assert {
            name: value for name, value in ours.items() if "seconds" not in name
        }.items() <= theirs.items()
    weights = [load_file(run.model / "model.safetensors") for run in (whole, parts)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_pairs_with_equal_rewards_raise_no_alarm_while_others_differ():
    def rare(completions):
        return [text[:2] in ("aa", "ab", "ac") for text in completions]

    plain, frugal = (
        train(rare, rounds=5, reuse=1, lr=0, algorithm="frugal", **more)
        for more in ({"advantage": "rloo"}, {})
    )
    assert fmean(of_rounds(plain, "no_signal")) > 0.9
    assert "no_signal" not in [alarm["name"] for alarm in frugal.info["alarms"]]
