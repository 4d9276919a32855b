"""The `auto` reuse rule under a fixed budget. test_auto.py has the budget that finds itself."""

from types import SimpleNamespace

import pytest

import reroll
from reroll.algorithms.drift import Drift
from reroll.algorithms.reuse import DriftBudget, ReuseState
from reroll.options.training import TrainOptions
from reroll.training.rl.meter import DriftMeter
from tests import oracle, tiny
from tests.updates import Updates

DATA = [{"prompt": f"prompt {n}"} for n in range(16)]


def reuse_of(rule, drifts, now=None, floor=0.0, lag=0):
    """`drifts` are what a round's forward passes show. `now` lists what extra passes would, and loses each one used."""
    meter = SimpleNamespace(drift_now=lambda: now.pop(0), rounding_floor=lambda: floor)
    usages = (
        ReuseState(updates, Drift(1, 0, drift), 0.0, meter, lag) for updates, drift in enumerate(drifts, 1)
    )
    return next(usage.passes for usage in usages if rule.is_spent(usage))


@pytest.mark.parametrize(
    ("drifts", "now", "reuse"),
    [
        ([0], 1.01, 1),
        ([0], float("nan"), 1),
        ([0, 0.26], 0.26, 2),  # 0.26 × (2/1)² is over 1
        ([0, 0.24, 0.45], 0.24, 3),  # 0.24 × 4 is under, and 0.45 × (3/2)² is over
        ([0, 0.24, 0.44, 0.56, 0.65], 0.24, 5),  # 0.99, then 0.56 × (4/3)² = 0.996, then 0.65 × (5/4)² = 1.02
        ([0] * 9, 0, 6),
    ],
)
def test_worked_rounds(drifts, now, reuse):
    assert reuse_of(DriftBudget(6, budget=1.0), drifts, [now]) == reuse


def test_the_floor_is_discounted_and_a_lag_is_not():
    # 1.25 times the floor comes off: 0.24 and 0.45 are left, as above.
    assert reuse_of(DriftBudget(6, budget=1.0), [0, 1.49, 1.7], [1.49], floor=1.0) == 3
    assert (
        reuse_of(DriftBudget(6, budget=1.0), [0.44, 0.57], lag=2) == 2
    )  # 0.44 × (3/2)², then 0.57 × (4/3)² = 1.01


def test_a_forward_pass_is_paid_only_where_the_last_round_showed_no_drift():
    rule, now = DriftBudget(6, budget=1.0), [0.3, 1.5, 0.3]
    assert (reuse_of(rule, [0, 0.3], now), len(now)) == (2, 2)
    assert (reuse_of(rule, [0, 1.5], now), len(now)) == (2, 2)  # the last round's 0.3 stood in
    assert (reuse_of(rule, [0], now), len(now)) == (1, 2)  # and here its 1.5
    assert (reuse_of(rule, [0], now), len(now)) == (1, 1)


def test_on_a_real_model_updates_begin_within_the_budget_and_use_most_of_it(tiny_model):
    options = {"prompts_per_round": 8, "group_size": 4, "max_new_tokens": 12, "rounds": 4, "lr": 2e-5}
    run = reroll.train(
        model=tiny_model, data=DATA, reward=checksum, kl_coef=0, reuse="auto:0.0004", **options
    )
    assert 2 < run.metrics[-1]["reuse"] < 16
    assert 2e-4 < max(line["kl_token"] for line in run.metrics) < 4.4e-4


def checksum(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def mean_reuse(model, **options):
    run = reroll.train(
        model=model, data=DATA, reward=checksum,
        prompts_per_round=8, group_size=4, max_new_tokens=12, rounds=3, kl_coef=0, reuse="auto:0.0005", **options,
    )  # fmt: skip
    return run.metrics[-1]["reuse"]


def test_reuse_falls_as_the_rate_rises_down_to_one(tiny_model):
    slow, middle, fast = (mean_reuse(tiny_model, lr=lr) for lr in (1e-6, 3e-5, 1e-2))
    assert (slow, fast) == (16, 1)
    assert 2 < middle < 12


def test_bf16_reuses_as_fp32_does_at_a_tiny_rate(tmp_path, monkeypatch):
    sharp = tiny.save(tmp_path / "sharp", tiny.model(initializer_range=1.0, num_hidden_layers=3))
    exact, rounded = (mean_reuse(sharp, lr=1e-6, precision=name, max_reuse=8) for name in ("fp32", "bf16"))
    assert rounded == pytest.approx(exact, rel=0.2)
    monkeypatch.setattr("reroll.algorithms.reuse._FLOOR_MARGIN", 0)
    without_discount = mean_reuse(sharp, lr=1e-6, precision="bf16", max_reuse=8)
    print(f"reuse {exact} in fp32, {rounded} in bf16, and {without_discount} without the discount")
    assert without_discount < exact / 2


def test_a_large_round_is_gauged_on_a_sample_of_its_groups(monkeypatch):
    policy, groups = tiny.policy(tiny.model()), oracle.ragged_groups(groups=60, completion=(10, 30))
    updates = Updates(policy, TrainOptions(model="", data="", reward="countdown", kl_coef=0))
    batch = updates.begin(groups, [0.0, 1.0, 2.0] * 60)
    updates.backward(batch)
    oracle.drift(policy.module, 0.002)
    tokens = []
    policy.module.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: tokens.append(ids[0].numel())
    )
    everything, full_cost = DriftMeter.of(updates.policy, batch).drift_now(), sum(tokens)
    tokens.clear()
    monkeypatch.setattr("reroll.training.rl.meter.METER_TOKENS", 800)
    assert DriftMeter.of(updates.policy, batch).drift_now() == pytest.approx(everything, rel=0.15)
    assert sum(tokens) < 0.3 * full_cost
