"""From the options to a method: how rewards become advantages, and how advantages become a loss."""

from dataclasses import dataclass, replace
from functools import partial

from reroll.algorithms import advantages
from reroll.algorithms.estimators import Advantage, GroupAdvantage, ReinforcePlusPlus, Rule, WeightedGprs
from reroll.algorithms.objective import Objective
from reroll.options.objective import ADVANTAGES, ObjectiveOptions
from reroll.training.hooks import UserAdvantage, UserLoss


@dataclass(frozen=True)
class Method:
    """An RL method: its advantage, its objective, and how the tokens' losses are averaged."""

    advantage: Advantage
    objective: Objective
    aggregate: str
    max_new_tokens: int | None  # what `aggregate = constant` divides by
    needs_reference: bool
    user_loss: UserLoss | None = None

    @classmethod
    def of(cls, options: ObjectiveOptions, max_new_tokens: int | None = None) -> "Method":
        """Build the method that the options describe."""
        advantage = _advantage(options)
        user_loss = None if options.loss is None else UserLoss.of("loss", options.loss)
        # An advantage that has the KL penalty in it must not get that again in the loss.
        kl_coef = 0.0 if advantage.has_kl_penalty else options.kl_coef
        return cls(
            advantage=advantage,
            objective=options.pick(Objective, kl_coef=kl_coef, own_loss=user_loss),
            aggregate=options.aggregate,
            max_new_tokens=max_new_tokens,
            needs_reference=options.needs_reference,
            user_loss=user_loss,
        )

    def with_ratio(self, ratio: str) -> "Method":
        """Return this method with its importance ratios taken at another level."""
        return replace(self, objective=replace(self.objective, ratio=ratio))

    @property
    def is_dense(self) -> bool:
        """Whether a group may have a gradient even though its rewards are all equal."""
        return self.needs_reference or self.objective.entropy_coef > 0 or self.advantage.needs_behavior


def _advantage(options: ObjectiveOptions) -> Advantage:
    """Build the estimator that the `advantage` option names."""
    if options.advantage == "reinforce++":
        return ReinforcePlusPlus(options.kl_coef)
    rule = _scaled_rule(options)
    if options.advantage == "gprs-weighted":
        return WeightedGprs(rule, options.max_weight)
    return GroupAdvantage(rule, compares_groups=options.advantage == "shrinkage")


def _scaled_rule(options: ObjectiveOptions) -> Rule:
    """Return the function from rewards to advantages that `advantage` names, scaled as `scale_advantages` says."""
    name = options.advantage
    default_scale = "group" if name == "grpo" else "none"
    scale = options.scale_advantages or default_scale
    if name == "grpo" and scale == "group":
        return advantages.grpo  # It does both at once, so that no square overflows.
    rule = advantages.GROUP_RULES[name] if name in ADVANTAGES else UserAdvantage.of("advantage", name)
    return partial(advantages.scaled, rule, scale)
