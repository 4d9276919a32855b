"""When to stop reusing a round and sample a new one.

After each pass over a round, a `ReuseRule` reads how far the policy has drifted from the one that drew the round, and
says whether the round is spent. `Fixed` and `Scheduled` only count passes. `EssBudget` and `KlBudget` stop once the
drift has crossed a limit. `DriftBudget` forecasts the drift and stops before it would. `Auto` and `EarnedReuse`, in
files of their own, also find that limit. docs/methods.md has the reasoning.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from reroll.algorithms.drift import Drift

# The drift that rounding alone shows is measured again after this many rounds.
_ROUNDS_PER_FLOOR = 10
# That floor is itself an estimate, and may be many times the budget, so it is taken as this much larger.
_FLOOR_MARGIN = 1.25


class DriftMeter(Protocol):
    """Measurements on the round that cost forward passes. Both are in the units of `kl_token`."""

    def drift_now(self) -> float:
        """Measure the drift with the last update included."""

    def rounding_floor(self) -> float:
        """Measure the drift that rounding alone would show."""


@dataclass(frozen=True)
class ReuseState:
    """How much of a round has been used."""

    passes: int
    """The passes that the round has had, the last one included."""
    drift: Drift
    """What the last forward pass measured, before its own update."""
    run_fraction: float
    """How far the run was, from 0 to 1, when the round began."""
    meter: DriftMeter
    lag: int = 0
    """The updates between the sampling of the round and its first update."""
    updates_a_pass: int = 1
    lr_share: float = 1.0
    """The share of the peak learning rate that its schedule gives now."""
    is_of_earlier_round: bool = False
    """Whether the last pass was over an earlier round, and so shows no drift of this one."""
    has_signal: bool = True
    """Whether some advantage of the round is not zero, or a user's loss may need none."""


@dataclass(frozen=True)
class FreshRound:
    """What a round's first update showed, before any weights had been fitted to its rollouts."""

    weights: Tensor
    """Sketches of the trained matrices, as they were before that update."""
    gradient: Tensor
    """Sketches of their gradients."""
    length: float
    """The mean count of trained tokens in an episode."""
    entropy: float
    """The mean entropy of those tokens."""
    group_rewards: Mapping[str, Sequence[float]]
    """Each group's mean reward, by task."""
    has_signal: bool = True


class ReuseRule:
    """Decides when a round (a batch of rollouts) is spent, which means that it gets no more training passes.

    By default a rule learns nothing during a run, and has nothing to save.
    """

    lr_factor = 1.0  # The learning rate is multiplied by this.
    reads_gradients = False  # Whether `see_fresh_round` is to be called.

    @property
    def most_passes(self) -> int:
        """The most training passes that one batch of rollouts may get."""
        raise NotImplementedError

    @property
    def planned_passes(self) -> int:
        """The number of training passes that a batch of rollouts is expected to get, before training has begun."""
        return 1

    def is_spent(self, state: ReuseState) -> bool:
        """Whether to stop training on the present rollouts and sample new ones. It is asked once after each pass."""
        raise NotImplementedError

    def see_fresh_round(self, round: FreshRound) -> dict[str, Any]:
        """Let the rule adapt to a new batch of rollouts, and return metrics to log. By default it does nothing."""
        return {}

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint must hold for the rule."""
        return {}

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the rule's own tensors back from those of a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """Return what the rule has learned in the run, as values that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. A resumed run may have changed rules, so expect another rule's keys."""


@dataclass(frozen=True)
class Fixed(ReuseRule):
    """Every round gets the same number of passes."""

    passes: int

    @property
    def most_passes(self) -> int:
        return self.passes

    @property
    def planned_passes(self) -> int:
        return self.passes

    def is_spent(self, state: ReuseState) -> bool:
        """Whether the present rollouts have had their fixed number of training passes."""
        return state.passes >= self.passes


@dataclass(frozen=True)
class Scheduled(ReuseRule):
    """The passes of a round go in a straight line from `first`, at the start of the run, to `last` at its end."""

    first: int
    last: int

    @property
    def most_passes(self) -> int:
        return max(self.first, self.last)

    def is_spent(self, state: ReuseState) -> bool:
        """Whether the present rollouts have had all the training passes that the schedule gives them.

        That number moves linearly from `first` to `last` over the run, and a half is rounded up.
        """
        passes_due = self.first + (self.last - self.first) * state.run_fraction
        return state.passes >= math.floor(passes_due + 0.5)


@dataclass(frozen=True)
class EssBudget(ReuseRule):
    """A round is spent once the effective sample size of its importance weights falls below a share."""

    min_ess: float
    max_reuse: int

    @property
    def most_passes(self) -> int:
        return self.max_reuse

    def is_spent(self, state: ReuseState) -> bool:
        """Whether to sample anew: the rollouts have had the most passes, or their effective sample size is too low."""
        return state.passes >= self.max_reuse or state.drift.ess < self.min_ess


@dataclass(frozen=True)
class KlBudget(ReuseRule):
    """A round is spent once the KL of a completion, from the policy that drew it, passes a ceiling."""

    ceiling: float
    max_reuse: int

    @property
    def most_passes(self) -> int:
        return self.max_reuse

    def is_spent(self, state: ReuseState) -> bool:
        """Whether to sample anew: the rollouts have had the most passes, or the KL from their policy is too high."""
        return state.passes >= self.max_reuse or state.drift.kl_behavior > self.ceiling


@dataclass
class DriftBudget(ReuseRule):
    """Reuses a batch of rollouts for as long as the forecast drift stays within a budget.

    Drift is the KL for each token between the present policy and the one that sampled the rollouts. The rule looks one
    pass ahead, so the budget is not crossed first and noticed later, and it can stop after one pass.
    """

    max_reuse: int
    budget: float
    """It is in the units of `kl_token`."""
    floor: float = 0.0
    """The drift that rounding alone shows. It is taken off every measurement."""
    rounds: int = 0
    """The rounds that have been counted."""
    first_step: float | None = None
    """The drift of the last round's first update, if its second update showed it."""
    drift: float = 0.0
    """The last forecast."""

    @property
    def most_passes(self) -> int:
        return self.max_reuse

    def is_spent(self, state: ReuseState) -> bool:
        """Whether to sample anew: the rollouts have had the most passes, or another would exceed the KL budget."""
        self._count_round(state)
        if state.passes >= self.max_reuse:
            return True
        forecast = self._forecast(state, updates_ahead=state.updates_a_pass)
        return not self._is_within_budget(forecast)

    def _is_within_budget(self, drift: float) -> bool:
        """Whether a drift is no more than the budget. A drift that is NaN is not."""
        return drift <= self.budget

    def _count_round(self, state: ReuseState) -> None:
        """Count a new batch of rollouts after its first pass, and every few batches measure the noise floor again.

        The floor is the KL that floating-point error alone would show between two passes with the same weights.
        """
        if state.passes != 1:
            return
        if self.rounds % _ROUNDS_PER_FLOOR == 0:
            self.floor = _FLOOR_MARGIN * state.meter.rounding_floor()
        self.rounds += 1

    def _forecast(self, state: ReuseState, updates_ahead: int) -> float:
        """Forecast the drift `updates_ahead` updates after the last forward pass, and keep it in `self.drift`.

        Drift is the KL for each token from the policy that sampled the rollouts, less the numerical noise `self.floor`.
        Updates on the same rollouts point the same way, so drift grows as the square of their number. For example, a
        drift of 0.04 after two updates is forecast to be 0.09 after three.
        """
        # The updates between the policy that drew the round and the last forward pass.
        updates_measured = state.lag + state.passes * state.updates_a_pass - 1
        updates_forecast = updates_measured + updates_ahead

        if state.is_of_earlier_round:
            # The last pass replayed older rollouts and says nothing of these, so the previous forecast is extended.
            updates_last_forecast = updates_forecast - state.updates_a_pass
            self.drift *= (updates_forecast / updates_last_forecast) ** 2
        elif updates_measured == 0:
            # That pass came before any update, so it measured no drift.
            self.drift = self._drift_of_first_update(state.meter)
        else:
            measured_drift = state.drift.kl_token - self.floor
            # The drift of a single update is kept, as an estimate for the next batch of rollouts.
            if updates_measured == 1:
                self.first_step = measured_drift
            self.drift = measured_drift * (updates_forecast / updates_measured) ** 2
        return self.drift

    def _drift_of_first_update(self, meter: DriftMeter) -> float:
        """Return the KL for each token that the first update on the present rollouts has caused.

        Measuring it costs a forward pass, so the figure from the previous rollouts is used if there is one. That figure
        is then cleared, so that an estimate is never more than one batch old.
        """
        last_rounds_drift = self.first_step
        self.first_step = None
        if last_rounds_drift is not None:
            return last_rounds_drift
        return meter.drift_now() - self.floor

    def state_dict(self) -> dict[str, Any]:
        return {
            "max_reuse": self.max_reuse,
            "budget": self.budget,
            "floor": self.floor,
            "rounds": self.rounds,
            "first_step": self.first_step,
            "drift": self.drift,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "floor" not in state:  # The run had another kind of rule until now.
            return
        self.floor = state["floor"]
        self.rounds = state["rounds"]
        self.first_step = state["first_step"]
        self.drift = state.get("drift", 0.0)
