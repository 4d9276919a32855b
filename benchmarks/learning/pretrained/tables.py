"""The tables of docs/results.md on pretrained models. Every interval is 95%, from a bootstrap over the seeds."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from benchmarks.learning.figures import (
    COST_OF_A_MISS,
    Runs,
    cost_to_reach,
    draws,
    gpu_seconds,
    learns,
    mean_at_end,
    rollouts,
    share_of_gain,
    shown,
    table,
)
from benchmarks.learning.pretrained.bench import Bench
from benchmarks.learning.pretrained.trials import Result
from reroll.runs.alarms import Monitor


def _points(*results: Result) -> Runs:
    return [result["points"] for result in results]


def _reuse(runs: Runs) -> str:
    return f"{mean_at_end(runs, 'update') / mean_at_end(runs, 'round'):.1f}"


def _collapses(results: Sequence[Result]) -> int:
    """Count the runs whose metrics raise `entropy_collapse` or `runaway_drift`."""
    count = 0
    for result in results:
        monitor = Monitor()
        for line in result["metrics"]:
            monitor.see_update(line)
        count += any(alarm["name"] in ("entropy_collapse", "runaway_drift") for alarm in monitor.alarms)
    return count


def rates(benches: Sequence[Bench]) -> str:
    """The search for on-policy training's best rate."""
    rows = []
    for bench in benches:
        scores = bench.searched_rates()
        rows.append([bench.task.name, ", ".join(f"{rate:g}: {score:.2f}" for rate, score in scores.items())])
    return table(["Task", "On-policy's score by rate, on the search's seed"], rows)


def scores(benches: Sequence[Bench]) -> str:
    """The default beside tuned on-policy training, at equal rollouts."""

    def rows() -> Iterator[list[object]]:
        for bench in benches:
            start = _points(bench.start())
            on_policy = _points(*bench.on_policy())
            default = _points(*bench.default())
            shares = draws(share_of_gain, start, on_policy, default)
            # The interval of a share means nothing if the baseline's gain may be zero.
            share = shown(shares) if learns(start, on_policy) else f"{shares[0]:.2f}"
            yield [
                bench.task.name,
                f"{mean_at_end(start):.2f}",
                f"{shown(draws(mean_at_end, on_policy))} at {bench.best_rate():g}",
                shown(draws(mean_at_end, default)),
                share,
                _reuse(default),
                f"{_collapses(bench.on_policy())} and {_collapses(bench.default())}",
            ]

    header = [
        "Task",
        "Start",
        "On-policy, tuned",
        "Default",
        "Share of the gain",
        "Mean reuse",
        "Runs with an alarm",
    ]
    return table(header, rows())


def savings(benches: Sequence[Bench]) -> str:
    """What the default spends to reach tuned on-policy training's final score, on the tasks with a verifier."""
    rows = []
    all_shares = []
    all_times = []
    for seed, bench in enumerate(bench for bench in benches if bench.task.has_verifier):
        arms = _points(bench.start()), _points(*bench.on_policy()), _points(*bench.default())
        shares = draws(partial(cost_to_reach, cost=rollouts), *arms, seed=seed)
        time = cost_to_reach(*arms, cost=gpu_seconds)
        rows.append([bench.task.name, shown(shares), f"{time:.1f}" if np.isfinite(time) else "not reached"])
        all_shares.append(np.minimum(shares, COST_OF_A_MISS))
        all_times.append(time)

    if rows:
        mean_share = np.prod(all_shares, axis=0) ** (1 / len(rows))
        mean_time = np.prod(all_times) ** (1 / len(rows))
        rows.append(
            ["Geometric mean", shown(mean_share), f"{mean_time:.1f}" if np.isfinite(mean_time) else ""]
        )
    return table(["Task", "Share of on-policy's rollouts", "Share of its time, at the GPU's ratio"], rows)


def gating(benches: Sequence[Bench]) -> str:
    """Gradient gating beside the default, on the quickest task."""
    rows = []
    for bench in benches:
        if bench.task.name == "largest":
            gated = _points(*bench.gated())
            default = _points(*bench.default())
            final_scores = (shown(draws(mean_at_end, arm)) for arm in (gated, default))
            rows.append([bench.task.name, *final_scores, _reuse(gated)])
    return table(["Task", "Gating", "Default", "Gating's mean reuse"], rows)
