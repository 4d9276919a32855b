"""The arms of each task, over its seeds. Every run is stored as it ends, and is never made twice."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.learning import trials
from benchmarks.learning.figures import mean_at_end
from benchmarks.learning.tasks import Task

Arm = dict[str, Any]
Points = list[dict[str, float]]
REUSES = (1, 2, 4, 8, 16)
STOPS = (0.25, 0.5, 0.75, 1)
RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


@dataclass(frozen=True)
class Bench:
    task: Task
    folder: Path
    seeds: int = 3

    def prepare(self) -> None:
        if not (self.folder / "results").exists():
            self.task.prepare(self.folder)
            (self.folder / "results").mkdir()

    def start(self) -> list[Points]:
        return self._stored(
            "start", lambda seed: [trials.measure(self.task, self.folder, self.folder / "model", seed)]
        )

    def runs(self, arm: Arm, stops: Sequence[float] = (1,)) -> list[Points]:
        name = " ".join(f"{option}={value}" for option, value in arm.items())
        return self._stored(name, lambda seed: trials.train(self.task, self.folder, arm, seed, stops))

    def on_policy(self) -> dict[float, list[Points]]:
        """At four rates or more, of which the best is not the lowest or the highest."""
        first = RATES.index(self.task.rates[1])
        return _climb(RATES, range(first - 2, first + 2), self.on_policy_at)

    def on_policy_at(self, lr: float) -> list[Points]:
        return self.runs({"lr": lr, "reuse": 1})

    def fixed(self, lr: float) -> dict[int, list[Points]]:
        """The best count and its neighbours. The score is taken to have one peak, so others are not run."""
        first = (3, 4) if lr == self.task.rates[0] else (0, 1)
        return _climb(REUSES, first, lambda reuse: self.runs({"lr": lr, "reuse": reuse}))

    def auto(self, lr: float) -> list[Points]:
        return self.runs({"lr": lr, "reuse": "auto"})

    def default(self) -> list[Points]:
        return self.runs({"reuse": "auto"})

    def frugal(self) -> list[Points]:
        """One setting for every task, with no rate."""
        return self.runs({"algorithm": "frugal"}, STOPS)

    def _stored(self, name: str, make: Callable[[int], Points]) -> list[Points]:
        paths = {seed: self.folder / f"results/{name} seed={seed}.json" for seed in range(self.seeds)}
        for seed, path in paths.items():
            if not path.exists():
                path.write_text(json.dumps(make(seed)))
        return [json.loads(path.read_text()) for path in paths.values()]


def best_of(tried: dict[Any, list[Points]]) -> Any:
    return max(tried, key=lambda value: mean_at_end(tried[value]))


def _climb(
    values: Sequence[Any], first: Sequence[int], run: Callable[[Any], list[Points]]
) -> dict[Any, list[Points]]:
    tried: dict[Any, list[Points]] = {}
    wanted = [values[index] for index in first]
    while wanted:
        tried |= {value: run(value) for value in wanted}
        at = values.index(best_of(tried))
        wanted = [value for value in values[max(0, at - 1) : at + 2] if value not in tried]
    return dict(sorted(tried.items()))
