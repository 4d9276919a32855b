"""The evidence on which `auto` sets its budget."""

import random
from statistics import median

import pytest
import torch

from reroll.algorithms.agreement import Path, whitened
from reroll.algorithms.earned_reuse import EarnedReuse, evidence, mean_and_variance, rise
from reroll.algorithms.gradients import cosine, matrix_sketch
from reroll.algorithms.reuse import FreshRound


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sketch_of(matrix, side=128):
    return matrix_sketch(matrix, (0, matrix.numel()), side)


def test_a_small_matrix_is_its_own_sketch():
    expected = torch.zeros(8, 8)
    expected[:3, :5] = matrix = normal(3, 5)
    assert torch.equal(sketch_of(matrix, 8), expected)


@pytest.mark.parametrize("shape", [(70, 45), (5, 45), (70, 3), (6, 9, 20)])
def test_the_sketches_of_shards_add_up(shape):
    whole = normal(*shape)
    pieces = [(whole[:4], 0), (whole[4:], whole[:4].numel()), (whole[:0], whole.numel())]
    total = sum(matrix_sketch(piece, (start, whole.numel()), 16) for piece, start in pieces)
    torch.testing.assert_close(total, sketch_of(whole, 16))


def test_a_sketch_keeps_cosines_and_low_rank():
    first, noise = normal(700, 6) @ normal(6, 900, seed=1), normal(700, 900, seed=2)
    exact = cosine(first.flatten(), (first + 4 * noise).flatten())
    assert cosine(sketch_of(first).flatten(), sketch_of(first + 4 * noise).flatten()) == pytest.approx(
        exact, abs=0.04
    )
    assert torch.linalg.matrix_rank(sketch_of(first), rtol=1e-4) == 6


def test_whitening_is_near_the_polar_factor_and_leaves_rounding_small():
    left, right = (torch.linalg.qr(normal(8, 8, seed=seed))[0] for seed in (0, 1))
    values = torch.tensor([1, 0.5, 0.1, 0.03, 0.01, 1e-5, 1e-5, 0])
    found, zero = whitened(torch.stack([1e-9 * left * values @ right, torch.zeros(8, 8)]))
    along = (left.T @ found @ right.T).diagonal()
    assert ((along[:5] - 1).abs() < 0.35).all()
    assert (along[5:].abs() < 0.01).all()
    assert not zero.any()


def test_agreement_is_positive_while_descent_goes_on_as_the_weights_went():
    path, step = Path(), normal(2, 8, 8)
    assert path.agreement(0 * step, -step) is None
    assert path.agreement(step, -step) == pytest.approx(1, abs=1e-4)
    assert path.agreement(2 * step, step) == pytest.approx(-1, abs=1e-4)
    assert path.agreement(3 * step, 0 * step) is None


@pytest.mark.parametrize("size", [1, 1e-4])
def test_worked_evidence_at_any_size(size):
    # Differences of 2 give a deviation of √2, widened by 3/2. Each of four rounds gives up 0.3.
    assert evidence([size * one for one in (2, 4, 2, 4)], 9) == pytest.approx(12 / (1.5 * 2**0.5) - 1.2)
    assert evidence([size * one for one in (2, 4, 2, 4)], 2) == 2
    assert evidence([size * one for one in (-2, -4, -2, -4)], 9) == evidence([size, size], 9) == 0


def test_pure_noise_is_seldom_taken_for_evidence():
    """A sum of 5 gives completions of 50 tokens five times the least budget."""
    draw = random.Random(0)
    runs = [[draw.gauss(0, 1) for _ in range(30)] for _ in range(300)]
    sums = [evidence(run[:count], 9) for run in runs for count in range(1, 31)]
    assert sum(total > 5 for total in sums) / len(sums) < 0.025


def test_a_rise_is_a_weighted_sum_of_means_over_its_standard_error():
    rounds = [mean_and_variance(groups) for groups in ([0, 2], [5, 9], [4, 10])]
    assert rounds == [[1, 1], [7, 4], [7, 9]]
    assert rise(rounds) == pytest.approx((7 - 1) / (1 + 9) ** 0.5) == -rise(rounds[::-1])
    assert rise([]) == rise(rounds[:1]) == rise([[0, 0], [0, 0]]) == 0


@pytest.mark.parametrize(("signal", "gain", "budget"), [(0.05, 1, 0.2), (0.05, 0, 0.01), (0, 1, 5e-4)])
def test_a_faint_signal_in_large_bf16_gradients_is_found_and_trusted_while_it_pays(signal, gain, budget):
    """Noise in a few strong directions drowns the signal, as it does in a large model."""
    rule, weights, cosines, last, budgets = EarnedReuse(16), normal(4, 384, 640) * 0.02, [], None, []
    truth = signal * normal(4, 384, 640, seed=1)
    for seed in range(10, 70, 3):
        strong = normal(4, 384, 4, seed=seed) @ normal(4, 4, 640, seed=seed + 1)
        gradient = (truth + strong + 0.1 * normal(4, 384, 640, seed=seed + 2)).bfloat16().float()
        sketches = (torch.stack(list(map(sketch_of, stack))) for stack in (weights, gradient))
        rewards = {"": [gain * seed, gain * seed + 1]}
        budgets.append(rule.see_fresh_round(FreshRound(*sketches, 10, 1.0, rewards))["drift_budget"])
        cosines += [] if last is None else [cosine(gradient.flatten(), last.flatten())]
        weights, last = weights - 1e-6 * gradient, gradient
    assert max(map(abs, cosines)) < 0.005
    assert median(budgets) == budget
