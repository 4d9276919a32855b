"""Figures that compare arms over their seeds, with bootstrap intervals. A run is its list of held-out points."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

import numpy as np

Point = dict[str, float]
Runs = list[list[Point]]

# One H100 at the reuse paper's shape, from docs/performance.md.
GPU_SECONDS = {"round": 3.2, "update": 2.8}
# An arm that never reaches the baseline's score counts as taking this many times its rollouts.
COST_OF_A_MISS = 2
_DRAWS = 2000


def draws(figure: Callable[..., float], *arms: Runs, seed: int = 0) -> np.ndarray:
    """Return a figure of some arms, and then its value on each resampling of their seeds."""
    generator = np.random.default_rng(seed)
    values = [figure(*arms)]
    for _ in range(_DRAWS):
        resampled = [[arm[index] for index in generator.integers(len(arm), size=len(arm))] for arm in arms]
        values.append(figure(*resampled))
    return np.array(values)


def shown(values: np.ndarray, form: str = ".2f") -> str:
    """Write the result of `draws` as a figure with its 95% interval. A cost that is never met is `over 1`."""
    bounds = np.quantile(values[1:], [0.025, 0.975], method="nearest")
    middle, low, high = (
        format(value, form) if np.isfinite(value) else "over 1" for value in (values[0], *bounds)
    )
    return middle if middle == low == high else f"{middle} ({low} to {high})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Write a table in Markdown."""
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in [header, *rows]]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def mean_at_end(runs: Runs, name: str = "score") -> float:
    return fmean(points[-1][name] for points in runs)


def share_of_gain(start: Runs, baseline: Runs, ours: Runs) -> float:
    return (mean_at_end(ours) - mean_at_end(start)) / (mean_at_end(baseline) - mean_at_end(start))


def learns(start: Runs, arm: Runs) -> bool:
    """Whether the gain's interval is above zero. A share of any other gain would be a share of noise."""
    gains = draws(lambda before, after: mean_at_end(after) - mean_at_end(before), start, arm)
    return bool(np.quantile(gains[1:], 0.025) > 0)


def cost_to_reach(start: Runs, baseline: Runs, ours: Runs, cost: Callable[[Point], float]) -> float:
    """Return where our mean curve first meets the baseline's final score, as a share of the baseline's cost."""
    target = mean_at_end(baseline)
    score = mean_at_end(start)
    spent = 0.0
    if score >= target:
        return 0.0
    for points in zip(*ours, strict=True):
        next_spent = fmean(map(cost, points))
        next_score = fmean(point["score"] for point in points)
        if next_score >= target:
            spent_at_target = spent + (next_spent - spent) * (target - score) / (next_score - score)
            return spent_at_target / fmean(cost(run[-1]) for run in baseline)
        spent = next_spent
        score = next_score
    return np.inf


def rollouts(point: Point) -> float:
    return point["rollouts"]


def gpu_seconds(point: Point) -> float:
    return sum(point[name] * seconds for name, seconds in GPU_SECONDS.items())
