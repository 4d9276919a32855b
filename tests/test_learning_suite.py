"""The arithmetic behind the figures of docs/results.md, on worked values."""

import math

import pytest

from benchmarks.learning.figures import cost_to_reach, learns, share_of_gain


def ends(*scores, rollouts=400):
    return [[{"score": score, "rollouts": rollouts}] for score in scores]


def curve(*scores):
    return [{"score": score, "rollouts": 100 * stop} for stop, score in enumerate(scores, 1)]


def test_a_share_is_of_the_gain_over_the_start():
    assert share_of_gain(ends(0.1, 0.3), ends(0.5, 0.7), ends(0.4, 0.6)) == pytest.approx(0.75)


@pytest.mark.parametrize(("target", "share"), [(0.1, 0), (0.3, 0.125), (0.5, 0.375), (0.7, math.inf)])
def test_the_cost_is_read_from_the_mean_curve(target, share):
    ours = [curve(0.3, 0.7), curve(0.5, 0.5)]
    cost = cost_to_reach(ends(0.2), ends(target), ours, lambda point: point["rollouts"])
    assert cost == pytest.approx(share)


def test_a_gain_within_the_noise_of_the_seeds_is_no_gain():
    start = ends(0.20, 0.22, 0.18, 0.21, 0.19)
    assert learns(start, ends(0.25, 0.27, 0.23, 0.26, 0.24))
    assert not learns(start, ends(0.15, 0.27, 0.21, 0.26, 0.16))
