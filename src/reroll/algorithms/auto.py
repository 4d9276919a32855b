"""`reuse = auto` with no `lr`: the rule that finds a round's budget of drift, and the rate that spends it well.

A pretrained model learns more from several small steps on a round than from one step that moves it as far. So there
are two loops. The rate is steered until about five passes spend the budget. The budget follows `agreement`: it grows
while new rollouts still point the way that the weights have gone, and shrinks when they do not. docs/methods.md has
the reasoning, and docs/results.md what it gains.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from reroll.algorithms.agreement import AGREEMENT_MEMORY, LEAST_AGREEMENTS, Path, clamp, standard_scores
from reroll.algorithms.reuse import DriftBudget, FreshRound, ReuseState

# A token's budget is the allowance, times the entropy of a token, over the root of the episodes' length. A policy that
# is nearly sure of itself has more to lose by the same drift, and a long episode has more tokens to go wrong.
_USUAL_ALLOWANCE = 0.07
_LEAST_ALLOWANCE = 0.001
_MOST_ALLOWANCE = 0.7
# Small models collapsed near 1 nat a token, and the reuse paper's lost accuracy beyond 30 nats a completion.
_MOST_NATS_A_TOKEN = 0.25
_MOST_NATS_AN_EPISODE = 4.0

# Each standard deviation of a round's agreement moves the allowance's logarithm by this much.
_GROWTH = 0.4
# The allowance also goes this share of the way back to the usual one, so that noise alone does not carry it far.
_RETURN = 0.1

# The warm-up starts from this share of the default rate.
_FIRST_LR_FACTOR = 1 / 32
# Drift that no step causes, such as a sampling server's error, must not bring the rate to nothing.
_LEAST_LR_FACTOR = 1 / 128
# The rate is steered so that a share of `max_reuse` spends the budget, but no fewer passes than this where it can.
_LEAST_PASSES = 5
_MOST_RATE_CHANGE = 3.0  # in one round


@dataclass
class Auto(DriftBudget):
    """A drift budget that follows the agreement of new rollouts, with a learning rate that follows the budget."""

    budget: float = 0.0
    usual_budget: float = 0.0
    """What the budget would be at the usual allowance."""
    allowance: float = _USUAL_ALLOWANCE
    agreements: list[float] = field(default_factory=list)
    """For each recent round, the cosine of its first gradient's descent with the way that the weights had gone."""
    path: Path = field(default_factory=Path)

    lr_boost: float = 1.0
    """The most that `lr_factor` may be."""
    share_of_passes: float = 1 / 3
    """The share of `max_reuse` that should spend the budget. A larger one makes more and smaller updates."""
    lr_factor: float = 1.0
    is_warming_up: bool = False
    reads_gradients = True

    def warm_up(self) -> None:
        """Start from a small rate, which doubles with each pass of the first round until its steps are large enough."""
        self.lr_factor = _FIRST_LR_FACTOR
        self.is_warming_up = True

    def see_fresh_round(self, round: FreshRound) -> dict[str, Any]:
        """Set the budget for a new batch of rollouts, and return it with the batch's agreement as metrics."""
        agreement = self.path.agreement(round.weights, round.gradient)
        # Without signal, the gradient is that of the KL penalty alone, which always points back.
        if agreement is not None and round.has_signal:
            self._follow(agreement)
        self.budget = _budget(self.allowance, round)
        self.usual_budget = _budget(_USUAL_ALLOWANCE, round)
        return {"agreement": agreement, "drift_budget": self.budget}

    def _follow(self, agreement: float) -> None:
        """Raise the allowance if a round's agreement is positive, and lower it if that is negative."""
        self.agreements = [*self.agreements, agreement][-AGREEMENT_MEMORY:]
        if len(self.agreements) < LEAST_AGREEMENTS:
            return
        score = standard_scores(self.agreements)[-1]
        growth = math.exp(_GROWTH * score) * (_USUAL_ALLOWANCE / self.allowance) ** _RETURN
        self.allowance = clamp(self.allowance * growth, _LEAST_ALLOWANCE, _MOST_ALLOWANCE)

    def is_spent(self, state: ReuseState) -> bool:
        """Whether to stop training on the present rollouts, since another pass would end further from the budget.

        It also sets the learning rate: for the next pass during the warm-up, and else for the next rollouts.
        """
        # If all advantages are zero, more passes would only use up updates and coast on the optimiser's momentum.
        if not state.has_signal:
            return True

        self._count_round(state)
        drift_now = self._forecast(state, updates_ahead=1)
        # Updates that were made while these rollouts were still being sampled count as passes too.
        passes = state.passes + state.lag / state.updates_a_pass
        # Drift grows as the square of the passes. One more comes nearer to the budget if half of one stays within it.
        drift_after_half_a_pass = drift_now * (1 + 0.5 / passes) ** 2
        is_spent = state.passes >= self.max_reuse or not self._is_within_budget(drift_after_half_a_pass)

        wanted_drift = self._wanted_drift_of_a_pass(state.lr_share)
        if is_spent:
            self.is_warming_up = False
            self._scale_rate(_rate_change(wanted_drift, drift_now / passes**2))
        elif self.is_warming_up and drift_now < wanted_drift:
            self._scale_rate(2.0)
        else:
            self.is_warming_up = False
        return is_spent

    def _wanted_drift_of_a_pass(self, lr_share: float) -> float:
        """Return the drift that one pass should cause.

        A budget below the usual one is met by fewer passes, and not by smaller ones. `lr_share` is the fraction of the
        peak rate that the schedule gives. The target shrinks with it, so that a warm-up or a decay is not undone.
        """
        budget = max(self.budget, self.usual_budget)
        passes = min(self.max_reuse, max(_LEAST_PASSES, self.max_reuse * self.share_of_passes))
        return budget * (lr_share / passes) ** 2

    def _scale_rate(self, change: float) -> None:
        """Multiply the learning rate by `change`, as far as its limits allow."""
        old_factor = self.lr_factor
        self.lr_factor = clamp(old_factor * change, _LEAST_LR_FACTOR, self.lr_boost)
        # The remembered drift of a first update will stand in for one that is made at the new rate.
        if self.first_step is not None:
            self.first_step *= (self.lr_factor / old_factor) ** 2

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "allowance": self.allowance,
            "usual_budget": self.usual_budget,
            "agreements": self.agreements,
            "lr_factor": self.lr_factor,
            "is_warming_up": self.is_warming_up,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "allowance" not in state:  # The run had another kind of rule until now.
            return
        self.budget = state["budget"]
        self.allowance = state["allowance"]
        self.usual_budget = state["usual_budget"]
        self.agreements = state["agreements"]
        self.lr_factor = min(self.lr_boost, state["lr_factor"])  # `lr_boost` may have been lowered since.
        self.is_warming_up = state["is_warming_up"]

    def tensors(self) -> dict[str, Tensor]:
        return self.path.tensors()

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self.path = Path.from_tensors(tensors)


def _budget(allowance: float, round: FreshRound) -> float:
    """Return the drift a token that an allowance gives. At an entropy of 2 and a length of 16, 0.07 gives 0.035."""
    budget = allowance * round.entropy / math.sqrt(round.length)
    return min(budget, _MOST_NATS_A_TOKEN, _MOST_NATS_AN_EPISODE / round.length)


def _rate_change(wanted_drift: float, drift: float) -> float:
    """Return the factor for the learning rate that brings a pass's `drift` nearer to `wanted_drift`.

    Drift grows as the square of the rate. It also varies from round to round, so the rate goes only half of the way, in
    logarithms: a drift that is 16 times too large halves it.
    """
    if not math.isfinite(drift):
        return 1 / _MOST_RATE_CHANGE  # The update diverged, so the rate falls as fast as it may.
    change = (wanted_drift / max(drift, 1e-12)) ** 0.25
    return clamp(change, 1 / _MOST_RATE_CHANGE, _MOST_RATE_CHANGE)
