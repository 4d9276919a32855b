"""`reuse = auto` at a learning rate that the user gave.

Such a rate may be all that one update can bear, and the rule may not lower it. So the run starts on-policy, and reuse
must be earned: by new rollouts that keep agreeing with the recent updates, and beyond a point by a rising reward too.
docs/methods.md has the reasoning.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance
from typing import Any

from torch import Tensor

from reroll.algorithms.agreement import AGREEMENT_MEMORY, LEAST_AGREEMENTS, Path, clamp, standard_scores
from reroll.algorithms.reuse import DriftBudget, FreshRound, ReuseState

# Evidence earns a budget in nats a completion, so a long completion needs more evidence for each token.
_LEAST_NATS = 1e-3
_MOST_NATS = 2.0
# The budget a token stays between these. Near 1, small models collapsed.
_LEAST_BUDGET = 5e-4
_MOST_BUDGET = 0.25
# A round must show this many standard deviations of agreement before it counts in favour.
_NEUTRAL_SCORE = 0.3
# The budget stays at its minimum until the evidence passes this.
_EVIDENCE_THRESHOLD = 1.75
# Each unit of evidence beyond that adds this much to the budget's logarithm.
_GROWTH = 1.5
# Evidence is kept up to this much beyond what earns the largest budget, so one poor round does not cut the budget.
_EVIDENCE_RESERVE = 1.5
# In one round, the budget grows by at most this factor.
_MOST_BUDGET_RISE = 20.0
# Beyond this, a few completions carry all the weight and agreement misses the harm, so the reward must be rising too.
_MOST_NATS_WITHOUT_RISE = 0.1
# The reward counts as rising when its slope is above this many standard errors.
_CLEAR_RISE = 3.0
# The rounds whose reward is remembered.
_REWARD_MEMORY = 10
# The learning rate is raised until this many passes spend the budget.
_PASSES_AT_FULL_RATE = 8
# In one round, the rate rises or falls by at most this factor.
_MOST_RATE_CHANGE = 3.0


@dataclass
class EarnedReuse(DriftBudget):
    """A KL budget that grows while the gradients of new rollouts agree with the recent updates.

    When they stop agreeing, the budget falls back. With `lr_boost`, the learning rate also rises by up to that factor,
    until a few passes are enough to use up the budget.
    """

    budget: float = _LEAST_BUDGET
    lr_boost: float = 1.0
    lr_factor: float = 1.0
    nats: float = _LEAST_NATS
    """The budget for a whole completion."""
    agreements: list[float] = field(default_factory=list)
    """For each recent round, the cosine of its first gradient's descent with the way that the weights had gone."""
    rewards: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each task and each recent round, its mean reward and the variance of that mean."""
    path: Path = field(default_factory=Path)
    reads_gradients = True

    def see_fresh_round(self, round: FreshRound) -> dict[str, Any]:
        """Set the KL budget for a new batch of rollouts, and return it with the batch's agreement as metrics.

        Steady agreement shows that earlier batches were not overused, and raises the budget.
        """
        for task, rewards in round.group_rewards.items():
            # A variance needs at least two groups.
            if len(rewards) > 1:
                history = [*self.rewards.get(task, []), mean_and_variance(rewards)]
                self.rewards[task] = history[-_REWARD_MEMORY:]
        agreement = self.path.agreement(round.weights, round.gradient)
        if agreement is not None:
            self.agreements = [*self.agreements, agreement][-AGREEMENT_MEMORY:]

        # `nats` is the budget for a whole completion. It may be large only while the reward is clearly rising.
        is_reward_rising = joint_rise(list(self.rewards.values())) > _CLEAR_RISE
        most_nats = _MOST_NATS if is_reward_rising else _MOST_NATS_WITHOUT_RISE
        self.nats = min(_earned_nats(self.agreements), most_nats, _MOST_BUDGET_RISE * self.nats)
        self.budget = clamp(self.nats / round.length, _LEAST_BUDGET, _MOST_BUDGET)
        return {"agreement": agreement, "drift_budget": self.budget}

    def is_spent(self, state: ReuseState) -> bool:
        """Whether to stop training on the present rollouts, since another pass would end further from the KL budget.

        When it says to stop, it also tunes the learning rate for the next rollouts.
        """
        # If all advantages are zero, more passes would only use up updates and coast on the optimiser's momentum.
        if not state.has_signal:
            return True
        has_all_passes = state.passes >= self.max_reuse
        if has_all_passes and self.lr_boost == 1:
            return True  # The rate is fixed, so a forecast would decide nothing.

        self._count_round(state)
        drift_now = self._forecast(state, updates_ahead=1)
        # Updates that were made while these rollouts were still being sampled count as passes too.
        passes = state.passes + state.lag / state.updates_a_pass
        # Drift grows as the square of the passes. One more comes nearer to the budget if half of one stays within it.
        drift_after_half_a_pass = drift_now * (1 + 0.5 / passes) ** 2
        if not has_all_passes and self._is_within_budget(drift_after_half_a_pass):
            return False

        self._adjust_rate(drift_of_one_pass=drift_now / passes**2, lr_share=state.lr_share)
        return True

    def _adjust_rate(self, drift_of_one_pass: float, lr_share: float) -> None:
        """Move `lr_factor`, the multiplier of the learning rate, so that a few passes would use up the KL budget.

        The factor stays between 1 and `lr_boost`. `drift_of_one_pass` is the KL that one pass causes now, which grows
        as the square of the rate. `lr_share` is the fraction of the peak rate that the schedule gives. The target
        shrinks with it, so that the factor does not undo a warm-up or a decay.
        """
        passes = min(self.max_reuse, _PASSES_AT_FULL_RATE)
        wanted_drift = max(_LEAST_BUDGET, self.budget / passes**2) * lr_share**2
        if math.isfinite(drift_of_one_pass):
            change = math.sqrt(wanted_drift / max(drift_of_one_pass, 1e-12))
        else:
            change = 0.0  # The update diverged, so the rate falls as fast as it may.
        change = clamp(change, 1 / _MOST_RATE_CHANGE, _MOST_RATE_CHANGE)

        old_factor = self.lr_factor
        self.lr_factor = clamp(old_factor * change, 1.0, self.lr_boost)
        # The remembered drift of a first update will stand in for one that is made at the new rate.
        if self.first_step is not None:
            self.first_step *= (self.lr_factor / old_factor) ** 2

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "lr_factor": self.lr_factor,
            "nats": self.nats,
            "agreements": self.agreements,
            "rewards": self.rewards,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "nats" not in state:  # The run had another kind of rule until now.
            return
        self.budget = state["budget"]
        self.nats = state["nats"]
        self.agreements = state["agreements"]
        self.rewards = state["rewards"]
        self.lr_factor = min(self.lr_boost, state["lr_factor"])  # `lr_boost` may have been lowered since.

    def tensors(self) -> dict[str, Tensor]:
        return self.path.tensors()

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self.path = Path.from_tensors(tensors)


def _earned_nats(agreements: Sequence[float]) -> float:
    """Return the KL budget for one completion, in nats, that the recent `agreements` justify.

    Each agreement is the cosine between a new batch's descent direction and the earlier updates. The budget is at its
    minimum until the evidence that they are positive passes a threshold, and grows exponentially from there.
    """
    evidence_for_most_nats = _EVIDENCE_THRESHOLD + math.log(_MOST_NATS / _LEAST_NATS) / _GROWTH
    total_evidence = evidence(agreements, evidence_for_most_nats + _EVIDENCE_RESERVE)
    surplus = max(0.0, total_evidence - _EVIDENCE_THRESHOLD)
    return _LEAST_NATS * math.exp(_GROWTH * surplus)


def evidence(agreements: Sequence[float], most: float) -> float:
    """Return a score from 0 to `most` for how consistently the `agreements`, which are cosines, have been positive.

    It is a running sum (Page's CUSUM) of the values in units of their own standard deviation, so their size does not
    matter. A small constant is subtracted at each step, so that noise alone adds up to nothing.
    """
    if len(agreements) < LEAST_AGREEMENTS:
        return 0.0
    total = 0.0
    for score in standard_scores(agreements):
        total = clamp(total + score - _NEUTRAL_SCORE, 0.0, most)
    return total


def mean_and_variance(group_rewards: Sequence[float]) -> list[float]:
    """Return [mean, variance of that mean] of a batch's reward, from the mean reward of each of its groups.

    Groups are the unit because the episodes of one prompt are not independent.
    """
    return [fmean(group_rewards), variance(group_rewards) / len(group_rewards)]


def rise(rounds: Sequence[Sequence[float]]) -> float:
    """Return the least-squares slope of the mean reward over time, divided by its standard error.

    `rounds` has [mean reward, variance of that mean] for each round of sampling, with the oldest first.
    """
    middle = (len(rounds) - 1) / 2
    # Least squares would divide both by the same sum of squares, which cancels.
    slope = sum((index - middle) * mean for index, (mean, _) in enumerate(rounds))
    error = math.sqrt(sum((index - middle) ** 2 * noise for index, (_, noise) in enumerate(rounds)))
    return slope / error if error else 0.0


def joint_rise(tasks: Sequence[Sequence[Sequence[float]]]) -> float:
    """Combine the reward trends of several tasks into one z-score, whatever the scale of each (Stouffer's method).

    Each task has [mean reward, variance of that mean] for each round of sampling. Four tasks whose slopes are each 2
    standard errors give 4.
    """
    if not tasks:
        return 0.0
    return sum(rise(rounds) for rounds in tasks) / math.sqrt(len(tasks))
