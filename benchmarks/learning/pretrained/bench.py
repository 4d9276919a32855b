"""The arms of one task. Its rate is searched on one seed, and its figures come from three others."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.learning.pretrained import gating, trials
from benchmarks.learning.pretrained.tasks import Task
from benchmarks.learning.pretrained.trials import Arm, Result

SEARCH_SEED = 0
SEEDS = (1, 2, 3)
_STOPS = (0.25, 0.375, 0.5, 0.75, 1)  # the shares of its rounds after which a curve is scored


@dataclass(frozen=True)
class Bench:
    task: Task
    folder: Path

    def start(self) -> Result:
        """Score the model before any training."""
        return trials.stored(self.folder, self.task, "start", {"reuse": 1}, SEARCH_SEED, due_rounds=[0])

    def searched_rates(self) -> dict[float, float]:
        """Return on-policy training's final score by rate. Rates are added until the best is at neither end."""
        rates = sorted(self.task.rates)
        while True:
            scores = {rate: self._on_policy_at(rate, SEARCH_SEED)["points"][-1]["score"] for rate in rates}
            best = max(rates, key=scores.__getitem__)
            if best == rates[0]:
                rates.insert(0, best / 2)
            elif best == rates[-1]:
                rates.append(best * 2)
            else:
                return scores

    def best_rate(self) -> float:
        scores = self.searched_rates()
        return max(scores, key=scores.__getitem__)

    def on_policy(self) -> list[Result]:
        rate = self.best_rate()
        return [self._on_policy_at(rate, seed) for seed in SEEDS]

    def default(self) -> list[Result]:
        """Train with no setting."""
        return self._curves("default", {})

    def gated(self) -> list[Result]:
        """Train at on-policy's best rate, with reuse until the gate closes."""
        with gating.in_place_of_reuse_rule():
            return self._curves("gated", gating.OPTIONS | {"lr": self.best_rate()})

    def _on_policy_at(self, rate: float, seed: int) -> Result:
        arm = {"lr": rate, "reuse": 1}
        return trials.stored(self.folder, self.task, f"on-policy lr={rate:g}", arm, seed, [self.task.rounds])

    def _curves(self, name: str, arm: Arm) -> list[Result]:
        stops = _STOPS if self.task.has_verifier else (1,)
        due_rounds = [round(stop * self.task.rounds) for stop in stops]
        return [trials.stored(self.folder, self.task, name, arm, seed, due_rounds) for seed in SEEDS]
