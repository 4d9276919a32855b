"""Clocks, memory readings and child processes for the benchmarks."""

import argparse
import json
import platform
import resource
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch

PHASES = ("sample", "reference", "gradient", "step", "other")


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib() -> float:
    """Of the GPU if there is one, or else of this process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def hardware() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    return f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}"


class Laps:
    """The time from the end of one update to the end of the next, by phase. What no phase claims is `other`."""

    def __init__(self) -> None:
        self.laps: list[dict[str, float]] = []
        self._phases: dict[str, float] = defaultdict(float)
        self._open, self._since = ["other"], now()

    def watch(self, owner: Any, method: str, phase: str, ends_lap: bool = False) -> None:
        inner: Callable[..., Any] = getattr(owner, method)

        @wraps(inner)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._charge()
            self._open.append(phase)
            result = inner(*args, **kwargs)
            self._charge()
            self._open.pop()
            if ends_lap:
                self.laps.append(dict(self._phases))
                self._phases.clear()
            return result

        setattr(owner, method, timed)

    def _charge(self) -> None:
        moment = now()
        self._phases[self._open[-1]] += moment - self._since
        self._since = moment


def in_new_process(function: Callable[..., Any], timeout: float | None = None, /, **arguments: Any) -> Any:
    """So that each measurement has its own peak memory, and no library warms up for another."""
    module = sys.modules[function.__module__].__spec__
    assert module is not None
    script = (
        f"import json, sys; from {module.name} import {function.__name__} as run; "
        "print(); print(json.dumps(run(**json.load(sys.stdin))))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=json.dumps(arguments),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if done.returncode:
        raise RuntimeError(f"{function.__name__} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def run_parts(parts: dict[str, Callable[[], None]], description: str | None) -> None:
    """Run each part of a benchmark, or the one that `--only` names on the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print_row(row)
    print(flush=True)


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
