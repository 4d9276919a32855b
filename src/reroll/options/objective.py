"""Options that say how rewards become a loss. `train` and `Policy.backward` share them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from reroll.errors import nearest
from reroll.options import needs
from reroll.options.algorithms import ALGORITHMS, normal_name
from reroll.options.base import NonNegative, Options, Positive
from reroll.options.facts import AlsoCalled, Fact, Names

ADVANTAGES = ("rloo", "grpo", "gprs", "gprs-weighted", "reinforce++", "shrinkage")
Algorithm = Literal["rloo", "grpo", "dr-grpo", "dapo", "gspo", "cispo", "reinforce++", "gprs", "frugal"]


def _check_advantage(value: Any) -> Any:
    """Accept a built-in advantage rule's name, a function, or text that names a function."""
    is_known_text = isinstance(value, str) and (value in ADVANTAGES or ":" in value)
    if is_known_text or callable(value):
        return value
    names = ", ".join(map(repr, ADVANTAGES))
    hint = nearest(str(value), ADVANTAGES)
    raise ValueError(f"It should be {names} or a function.{hint}".rstrip("."))


def _check_loss(value: Any) -> Any:
    """Accept no loss, a function, or text that names a function."""
    names_a_function = isinstance(value, str) and ":" in value
    if value is None or callable(value) or names_a_function:
        return value
    raise ValueError("It should be a function, or file.py:name. For a published method, set algorithm")


class ObjectiveOptions(Options):
    algorithm: Annotated[Algorithm | None, Fact.IN_MODEL_CARD, AlsoCalled("loss_type")] = None
    """A published method, or `frugal` for the most from each rollout. It sets defaults: a given option wins."""
    advantage: Annotated[Any, AfterValidator(_check_advantage), Names("function"), Fact.IN_MODEL_CARD] = (
        "rloo"
    )
    """The advantage rule: `rloo`, `shrinkage`, `grpo`, `gprs`, `gprs-weighted`, `reinforce++` or `file.py:name`."""
    scale_advantages: Annotated[
        Literal["group", "batch", "none"] | None,
        needs.GROUP_ADVANTAGE,
        Fact.IN_MODEL_CARD,
        AlsoCalled("scale_rewards"),
    ] = None
    """Divide advantages by the standard deviation of these rewards. By default, `group` for `grpo`, and else `none`."""
    loss: Annotated[
        Any, AfterValidator(_check_loss), Names("function"), Fact.NOT_SHARED, Fact.IN_MODEL_CARD
    ] = None
    """Your own loss for each token, in place of the policy term, as `file.py:function`."""
    correction: Annotated[Literal["is", "ppo", "none"], needs.BUILT_IN_LOSS, Fact.IN_MODEL_CARD] = "is"
    """The off-policy correction for reused rollouts. `none` is a negative control."""
    ratio: Annotated[
        Literal["sequence", "token", "sequence-mean"],
        needs.A_CORRECTION,
        needs.OFF_POLICY_UPDATES,
        needs.BUILT_IN_LOSS,
        Fact.IN_MODEL_CARD,
        AlsoCalled("importance_sampling_level"),
    ] = "sequence"
    """One importance ratio a `sequence`, one a `token` (as `auto` picks without `lr`), or their geometric mean."""
    aggregate: Annotated[
        Literal["sequence-sum", "sequence-mean", "token-mean", "constant"], Fact.IN_MODEL_CARD
    ] = "sequence-sum"
    """How token losses are averaged over an update. `constant` divides a completion's sum by `max_new_tokens`."""
    max_weight: Annotated[
        float, Field(ge=1), needs.IMPORTANCE_WEIGHTS, needs.OFF_POLICY_UPDATES, Fact.IN_MODEL_CARD
    ] = 10.0
    """The cap on importance weights, in `is` and `gprs-weighted`."""
    clip_range: Annotated[
        float,
        Field(gt=0, lt=1),
        needs.PPO,
        needs.OFF_POLICY_UPDATES,
        needs.BUILT_IN_LOSS,
        Fact.IN_MODEL_CARD,
        AlsoCalled("epsilon"),
    ] = 0.2
    """The ε of `ppo`."""
    clip_range_high: Annotated[
        Positive | None,
        needs.PPO,
        needs.OFF_POLICY_UPDATES,
        needs.BUILT_IN_LOSS,
        Fact.IN_MODEL_CARD,
        AlsoCalled("epsilon_high"),
    ] = None
    """The ε above 1, where it differs from that below."""
    sampler_correction: Literal["token", "sequence"] | None = None
    """Weigh the loss by the trainer's probability over the sampler's, up to `max_weight`, where the two differ."""
    kl_coef: Annotated[NonNegative, Fact.MAY_BE_STEERED, Fact.IN_MODEL_CARD, AlsoCalled("beta")] = 1e-3
    """The weight of the KL penalty to the starting model. 0 saves the reference's memory and time."""
    entropy_coef: Annotated[NonNegative, Fact.MAY_BE_STEERED] = 0.0
    """The weight of the entropy bonus."""

    @property
    def needs_reference(self) -> bool:
        """Whether the reference must score each round. A user's loss is given its log-probs, whatever `kl_coef` is."""
        return self.kl_coef > 0 or self.advantage == "gprs-weighted" or self.loss is not None

    @property
    def compares_within_groups(self) -> bool:
        """Whether an episode is compared only with the others of its group, so that a group of one teaches nothing."""
        return self.advantage in ("rloo", "grpo", "gprs", "gprs-weighted") and self.loss is None

    @model_validator(mode="before")
    @classmethod
    def _with_algorithm(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Put the named algorithm's settings beneath the user's.

        Those that this class has no field for are left out. A refill, for one, belongs to the loop and not to a loss.
        """
        if not isinstance(values.get("algorithm"), str):
            return values
        algorithm = normal_name(values["algorithm"])
        preset = ALGORITHMS.get(algorithm, {})
        defaults = {name: value for name, value in preset.items() if name in cls.model_fields}
        return defaults | values | {"algorithm": algorithm}

    @model_validator(mode="after")
    def _scale_fits(self) -> Self:
        if self.advantage == "shrinkage" and self.scale_advantages == "group":
            raise ValueError(
                "scale_advantages: `shrinkage` compares across groups, so one group's deviation does not fit it. "
                "Use batch, or none."
            )
        return self
