"""reroll and TRL in turn, on equal work: python -m benchmarks.against_trl [WORKLOAD ...]"""

import argparse
import sys
import tempfile
from statistics import fmean, median
from typing import Any

from benchmarks.limit import best_rate, necessary_flops
from benchmarks.measuring import PHASES, hardware, in_new_process, print_table
from benchmarks.ours import run_ours
from benchmarks.theirs import run_theirs
from benchmarks.workloads import CPU_WORKLOADS, QWEN_SHAPE, WORKLOADS, write_random_model


def measure(name: str, model: str, micro_batches: list[int], untuned: bool) -> dict[str, Any]:
    workload, rate = WORKLOADS[name], in_new_process(best_rate)
    ours = in_new_process(run_ours, name=name, model=model)
    tries = {
        size: in_new_process(run_theirs, name=name, model=model, updates=ours["updates"], micro_batch=size)
        for size in micro_batches
    }
    size = min(tries, key=lambda size: median(_seconds(tries[size])))
    timed = ours["updates"][1:]
    generated = sum(sum(group["lengths"]) for update in timed for group in update)
    theirs = sum(tries[size]["generated"][1:])
    if workload.command == "train" and abs(theirs / generated - 1) > 0.05:
        raise SystemExit(f"{name}: TRL generated {theirs} tokens and reroll {generated}.")
    sides = {"reroll": ours} | {f"TRL, micro-batch {size}": result for size, result in tries.items()}
    if untuned:
        sides["reroll, untuned"] = in_new_process(run_ours, name=name, model=model, cpu_tuning=False)
    return {
        "ours": ours,
        "theirs": tries[size],
        "sides": sides,
        "tokens": f"{generated:,} / {theirs or generated:,}",
        "rate": rate,
        "limits": [necessary_flops(model, workload.command, update) / rate for update in timed],
    }


def _seconds(result: dict[str, Any]) -> list[float]:
    return [sum(lap.values()) for lap in result["laps"]]


def _spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def _headline(name: str, found: dict[str, Any]) -> list[object]:
    """Updates differ in their work, so each is set against the same update on the other side."""
    ours, theirs = found["ours"], found["theirs"]
    return [
        name,
        _spread(_seconds(ours)),
        _spread(_seconds(theirs)),
        _spread([slow / fast for fast, slow in zip(_seconds(ours), _seconds(theirs), strict=True)]),
        _spread([seconds / limit for seconds, limit in zip(_seconds(ours), found["limits"], strict=True)]),
        f"{ours['peak_gib']:.2f} / {theirs['peak_gib']:.2f} = {ours['peak_gib'] / theirs['peak_gib']:.0%}",
        found["tokens"],
        f"{found['rate'] / 1e9:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(CPU_WORKLOADS)}; by default, all")
    parser.add_argument(
        "--model", help="in place of each workload's own; `random-qwen` has Qwen2.5-0.5B's shape"
    )
    parser.add_argument(
        "--trl-micro-batch", type=int, nargs="+", help="rows in TRL's forward pass; the fastest counts"
    )
    parser.add_argument("--untuned", action="store_true", help="also run reroll without its CPU kernels")
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        model = (
            write_random_model(folder, "qwen2", QWEN_SHAPE)
            if arguments.model == "random-qwen"
            else arguments.model
        )
        for name in arguments.workloads or CPU_WORKLOADS:
            workload = WORKLOADS[name]
            sizes = arguments.trl_micro_batch or [workload.trl_micro_batch]
            print(f"Measuring {name}.", file=sys.stderr)
            results[name] = measure(name, model or workload.model, sizes, arguments.untuned)
    print(f"{hardware()}. Medians of five updates, with their range.\n")
    print_table(
        [
            "workload",
            "reroll, s",
            "TRL, s",
            "times faster",
            "times the limit",
            "peak GiB",
            "tokens",
            "GFLOP/s",
        ],
        (_headline(name, found) for name, found in results.items()),
    )
    print_table(
        ["workload", "library", *(f"{phase}, s" for phase in PHASES), "mean, s", "peak GiB"],
        (
            [
                name,
                side,
                *(f"{fmean(lap.get(phase, 0) for lap in result['laps']):.2f}" for phase in PHASES),
                f"{fmean(_seconds(result)):.2f}",
                f"{result['peak_gib']:.2f}",
            ]
            for name, found in results.items()
            for side, result in found["sides"].items()
        ),
    )


if __name__ == "__main__":
    main()
