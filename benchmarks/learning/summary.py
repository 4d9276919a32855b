"""The tables of docs/results.md on tiny models. Every interval is 95%, from a bootstrap over the seeds of each arm."""

from functools import partial

import numpy as np

from benchmarks.learning.bench import Bench, best_of
from benchmarks.learning.figures import (
    COST_OF_A_MISS,
    Runs,
    cost_to_reach,
    draws,
    learns,
    mean_at_end,
    rollouts,
    share_of_gain,
    shown,
    table,
)


def _score_and_reuse(runs: Runs) -> str:
    reuse = mean_at_end(runs, "update") / mean_at_end(runs, "round")
    return f"{mean_at_end(runs):.3f} ({reuse:.1f})"


def at_given_rates(benches: dict[str, Bench]) -> str:
    """`auto` beside the best fixed reuse at the same rate."""
    rows = []
    for name, bench in benches.items():
        for rate in bench.task.rates:
            tried = bench.fixed(rate)
            count = best_of(tried)
            auto = bench.auto(rate)
            share = "no gain to share"
            if learns(bench.start(), tried[count]):
                share = shown(draws(share_of_gain, bench.start(), tried[count], auto))
            on_policy = f"{mean_at_end(bench.on_policy_at(rate)):.3f}"
            fixed = f"{mean_at_end(tried[count]):.3f} ({count})"
            rows.append([name, f"{rate:g}", on_policy, fixed, _score_and_reuse(auto), share])
    header = ["Task", "Rate", "On-policy", "Best fixed (reuse)", "`auto` (mean reuse)", "Share of the gain"]
    return table(header, rows)


def with_no_rate(benches: dict[str, Bench]) -> str:
    """The default and `frugal` beside on-policy training at its best rate."""
    rows = []
    all_shares = []
    for seed, (name, bench) in enumerate(benches.items()):
        tried = bench.on_policy()
        start = bench.start()
        on_policy = tried[best_of(tried)]
        saving = "on-policy does not learn"
        if learns(start, on_policy):
            shares = draws(partial(cost_to_reach, cost=rollouts), start, on_policy, bench.frugal(), seed=seed)
            all_shares.append(np.minimum(shares, COST_OF_A_MISS))
            saving = shown(shares)
        scores = [f"{mean_at_end(arm):.3f}" for arm in (start, on_policy)]
        rows.append(
            [name, *scores, _score_and_reuse(bench.default()), _score_and_reuse(bench.frugal()), saving]
        )

    if all_shares:
        mean_share = np.prod(all_shares, axis=0) ** (1 / len(all_shares))
        rows.append(["Geometric mean", "", "", "", "", shown(mean_share)])
    header = [
        "Task",
        "Start",
        "On-policy, tuned",
        "Default (reuse)",
        "`frugal` (reuse)",
        "Its share of the rollouts",
    ]
    return table(header, rows)
