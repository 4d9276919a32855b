import math

import pytest
import torch

from reroll import InputError
from reroll.algorithms.drift import Drift, measure_drift
from reroll.algorithms.gradients import cosine, gradient_noise, sketch
from reroll.algorithms.ragged import Ragged
from reroll.algorithms.reuse import ReuseState
from reroll.options.training import TrainOptions
from reroll.reuse_setting import parse_reuse
from reroll.training.rl.reuse_choice import ReuseChoice


def test_worked_drift():
    drift = measure_drift(torch.tensor([1, 0.5, 2, 20]).log(), torch.zeros(4), Ragged.of([1] * 4))
    assert (drift.ess, drift.kl_behavior) == pytest.approx((0.34068, 1.24191), abs=1e-5)


def test_drift_is_not_clamped_and_does_not_overflow():
    drift = measure_drift(torch.tensor([1000.0, 1000, 0, 0]), torch.zeros(4), Ragged.of([2, 2]))
    assert drift == Drift(ess=0.5, kl_behavior=1e6, kl_token=2.5e5)


def updates_made(rule, signals=(), run_fraction=0.0, max_reuse=8):
    drifts = [*signals, *[Drift(1, 0, 0)] * 100]
    options = TrainOptions(model="", data="", reward="countdown", reuse=rule, max_reuse=max_reuse)
    parsed = ReuseChoice.of(options, previous=None).rule(options)
    return next(
        n for n, drift in enumerate(drifts, 1) if parsed.is_spent(ReuseState(n, drift, run_fraction, None))
    )


def test_reuse_rules():
    assert [updates_made(rule) for rule in ("1", "4", "16")] == [1, 4, 16]
    assert [updates_made("4..1", run_fraction=part / 3) for part in range(4)] == [4, 3, 2, 1]
    assert updates_made("ess:0.5", [Drift(1.0, 0, 0), Drift(0.37, 0, 0)]) == 2
    assert updates_made("kl:25", [Drift(1, 0, 0), Drift(1, 24, 0), Drift(1, 26, 0)]) == 3
    assert updates_made("ess:0.5", max_reuse=5) == updates_made("kl:25", max_reuse=5) == 5


@pytest.mark.parametrize(
    "rule",
    ["", "0", "-1", "2.5", "4..0", "4..", "ess:0", "ess:1.5", "ess:nan", "kl:0", "kl:inf", "²", "9" * 5000],
)
def test_bad_rules_are_refused(rule):
    with pytest.raises(InputError, match="not a reuse rule"):
        parse_reuse(rule)


@pytest.mark.parametrize("overlap", [0.0, 0.3, 1.0])
def test_a_sketch_keeps_the_cosine_of_large_low_rank_gradients(overlap):
    torch.manual_seed(0)
    first, other = (torch.randn(4096, 4) @ torch.randn(4, 1024) for _ in range(2))
    second = overlap * first + math.sqrt(1 - overlap**2) * other
    assert len(sketch([first])) < first.numel() / 50
    exact = cosine(first.flatten(), second.flatten())
    assert cosine(sketch([first]), sketch([second])) == pytest.approx(exact, abs=0.015)


def test_gradient_noise_is_the_spread_of_weighted_advantages():
    assert gradient_noise(torch.tensor([2.0, 2, 1]), torch.tensor([1.0, 1, -4]), Ragged.of([2, 1])) == 3


@pytest.mark.parametrize("cut", [0, 5, 65_521, 100_000, 200_000])
def test_the_sketches_of_shards_add_up(cut):
    whole = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    pieces = sketch([whole[:cut]], [(0, len(whole))]) + sketch([whole[cut:]], [(cut, len(whole))])
    torch.testing.assert_close(pieces, sketch([whole]))
