"""Gradient gating, as an arm: a round is reused until the gradient of the output head jumps.

The idea is from Miao et al., arXiv 2605.19425. This is our reading of its abstract, and the constants are ours. It
needs a head that is trained, so it cannot run under LoRA.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean, pstdev
from typing import Any
from unittest import mock

from reroll.algorithms.reuse import Fixed, ReuseState
from reroll.training.policy import Policy
from reroll.training.rl.reuse_choice import ReuseChoice

MOST_PASSES = 4
OPTIONS = {"reuse": MOST_PASSES, "correction": "ppo", "ratio": "token"}
_WINDOW = 20  # changes of the head's squared gradient norm, from one pass to the next
_LEAST_CHANGES = 3
_JUMP = 2.0  # standard deviations


class Gate:
    """Drops a reused round's gradient, and ends that round, if the head's part of it has grown unusually."""

    def __init__(self) -> None:
        self._changes: deque[float] = deque(maxlen=_WINDOW)
        self._last_energy: float | None = None  # None at a round's first pass
        self._is_closed = False

    def lets_through(self, energy: float) -> bool:
        """Whether to step with a gradient in which the head has this squared norm."""
        last_energy = self._last_energy
        self._last_energy = energy
        if last_energy is None:
            return True
        change = energy - last_energy
        if len(self._changes) >= _LEAST_CHANGES:
            self._is_closed = change > fmean(self._changes) + _JUMP * pstdev(self._changes)
        if not self._is_closed:
            self._changes.append(change)
        return not self._is_closed

    def is_spent(self, state: ReuseState) -> bool:
        is_spent = self._is_closed or state.passes >= MOST_PASSES or not state.has_signal
        if is_spent:
            self._last_energy = None
            self._is_closed = False
        return is_spent


@contextmanager
def in_place_of_reuse_rule() -> Iterator[None]:
    """Within this, each run with `OPTIONS` has a gate of its own before its optimiser."""
    gate = Gate()
    plain_step = Policy.step

    def new_rule(choice: ReuseChoice, options: Any) -> Fixed:
        nonlocal gate
        gate = Gate()
        return Fixed(MOST_PASSES)

    def gated_step(policy: Policy, lr: float) -> dict[str, Any]:
        gradient = policy.network.module.get_output_embeddings().weight.grad
        if gate.lets_through(0.0 if gradient is None else float(gradient.norm()) ** 2):
            return plain_step(policy, lr)
        policy.network.module.zero_grad()
        return {"lr": 0.0, "grad_norm": None, "grad_cosine": None, "skipped": False}

    with (
        mock.patch.object(ReuseChoice, "rule", new_rule),
        mock.patch.object(Fixed, "is_spent", lambda rule, state: gate.is_spent(state)),
        mock.patch.object(Policy, "step", gated_step),
    ):
        yield
