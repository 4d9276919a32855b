"""Whole updates on one GPU, for the shapes in `gpu_shapes.py`: python -m benchmarks.gpu [SHAPE ...]

Each result is printed, and added to the file `--out`, as soon as it is known. A shape that fails or runs out of time
is noted, and the next one runs. `--rehearse` goes through all of it on tiny models, and needs no GPU.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.gpu_shapes import GPU_SHAPES, GpuShape
from benchmarks.limit import best_bandwidth, best_rate, least_gpu_seconds
from benchmarks.measuring import PHASES, hardware, in_new_process, print_row
from benchmarks.ours import run_agent, run_ours
from benchmarks.theirs import run_theirs
from benchmarks.workloads import PYTHIA, WORKLOADS, write_random_model

Result = dict[str, Any]
COLUMNS = ["shape", "library", *(f"{phase}, s" for phase in PHASES), "update, s", "start, s"]
COLUMNS += ["tokens a second", "peak GiB", "times the limit", "notes"]


def measure(shape: GpuShape, model: str, arguments: argparse.Namespace) -> Iterator[Result]:
    """Yield a result for each of reroll's settings, and then for each of TRL's."""
    name = f"{shape.workload}-rehearsal" if arguments.rehearse else shape.workload
    workload = WORKLOADS[name]
    count = arguments.updates or shape.updates
    for options in arguments.options:
        # `auto` would rightly decline to compile for so few updates.
        settings = {"compile": not arguments.rehearse} | shape.options | json.loads(options)
        run = run_agent if workload.turns else run_ours
        ours = in_new_process(run, arguments.timeout, name=name, model=model, updates=count, **settings)
        result = _figures(ours, ours["laps"], ours["tokens"]) | {"library": "reroll"}
        if shape.is_beside_trl and not arguments.rehearse:
            result["times the limit"] = _times_the_limit(model, ours, bool(workload.lora_rank))
        yield result | {"notes": _notes(ours, options)}

    if not shape.is_beside_trl or not arguments.trl_updates:
        return
    updates = ours["updates"][1 : 1 + arguments.trl_updates]
    tokens = sum(sum(group["lengths"]) for update in updates for group in update)
    for size in arguments.trl_micro_batch or [workload.trl_micro_batch]:
        theirs = in_new_process(
            run_theirs, arguments.timeout, name=name, model=model, updates=updates, micro_batch=size
        )
        if abs(sum(theirs["generated"]) / tokens - 1) > 0.01:
            raise RuntimeError(f"TRL generated {theirs['generated']} tokens, and reroll {tokens}.")
        # TRL compiles nothing, so its first update counts, without the time that it took to load.
        laps = [theirs["first_lap"] | {"other": 0}, *theirs["laps"]]
        yield _figures(theirs, laps, tokens) | {"library": "TRL", "notes": f"{size} rows a pass"}


def _figures(run: Result, laps: list[dict[str, float]], tokens: int) -> Result:
    seconds = [sum(lap.values()) for lap in laps]
    by_phase = {f"{phase}, s": round(fmean(lap.get(phase, 0) for lap in laps), 2) for phase in PHASES}
    return by_phase | {
        "update, s": f"{fmean(seconds):.2f} ({min(seconds):.2f}–{max(seconds):.2f})",
        "start, s": round(run["first_lap"]["other"]),
        "tokens a second": round(tokens / sum(seconds)),
        "peak GiB": round(run["peak_gib"], 1),
    }


def _times_the_limit(model: str, ours: Result, is_lora: bool) -> float:
    ceilings = (best_rate(), best_bandwidth())
    torch.cuda.empty_cache()
    least = sum(least_gpu_seconds(model, update, is_lora, *ceilings) for update in ours["updates"][1:])
    return round(sum(sum(lap.values()) for lap in ours["laps"]) / least, 1)


def _notes(ours: Result, options: str) -> str:
    """What the run chose, and each tuned part that it had to leave out."""
    info = ours["info"]
    notes = [f"{info['options']['micro_batch_tokens']} tokens a pass", f"gap {ours['sampler_gap']:.2g}"]
    notes += [f"{name} {tokens}" for name, tokens in info["plan"].items() if name.endswith("_above")]
    notes += [f"without {part}: {why}" for part, why in info["tuned"].items() if why != "on"]
    if json.loads(options):
        notes.append(options)
    return ", ".join(notes)


@contextmanager
def _leaving_free(gib: float | None) -> Iterator[None]:
    """Within this, the GPU has no more than this much memory free."""
    ballast = []
    if gib and torch.cuda.is_available():
        torch.cuda.empty_cache()
        surplus = max(0, torch.cuda.mem_get_info()[0] - int(gib * 2**30))
        ballast.append(torch.empty(surplus, dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        ballast.clear()
        torch.cuda.empty_cache()


def results_of(shape: GpuShape, arguments: argparse.Namespace) -> Iterator[Result]:
    """Write a shape's model and measure it. A failure is the last result."""
    sizes = shape.rehearsal_sizes() if arguments.rehearse else shape.sizes
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(folder, shape.family, sizes, arguments.tokenizer, shape.mean_length)
        torch.cuda.empty_cache()
        try:
            with _leaving_free(arguments.memory or shape.free_gib):
                yield from measure(shape, folder, arguments)
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            yield {"notes": f"failed: {str(error).splitlines()[-1]}", "error": str(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(GPU_SHAPES)}; by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.jsonl"))
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each run")
    parser.add_argument("--updates", type=int, help="in place of each shape's own; the first is not timed")
    parser.add_argument("--trl-updates", type=int, default=1, help="0 leaves TRL out")
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", help="rows in TRL's forward pass")
    parser.add_argument(
        "--options", nargs="+", default=["{}"], help="of reroll.train, as JSON; a run for each"
    )
    parser.add_argument("--memory", type=float, help="GiB to leave free, to stand in for a smaller card")
    parser.add_argument("--tokenizer", default=PYTHIA)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and not arguments.rehearse:
        raise SystemExit("This needs a GPU. On a CPU, pass --rehearse, or run benchmarks.against_trl.")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"{hardware()}\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for name in arguments.shapes or GPU_SHAPES:
        for result in results_of(GPU_SHAPES[name], arguments):
            result = {"shape": name, "hardware": hardware()} | result
            print_row(result.get(column, "") for column in COLUMNS)
            with arguments.out.open("a") as file:
                print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
