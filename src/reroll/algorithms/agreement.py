"""Does a fresh round agree with the way that the weights have been going? docs/methods.md has the reasoning.

A round's first gradient is taken on rollouts that no update has seen. If earlier rounds were used too little, it
still points along their steps. If they were overused, it points back.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from torch import Tensor

from reroll.algorithms.gradients import cosine

LEAST_AGREEMENTS = 3
AGREEMENT_MEMORY = 32  # rounds
_MOST_SCORE = 3.0
_PATH_DECAY = 0.9
_NEWTON_SCHULZ_STEPS = 5


def whitened(matrices: Tensor) -> Tensor:
    """Return each matrix with its singular values brought near 1, by Muon's Newton–Schulz steps (Jordan et al., 2024).

    Otherwise a gradient's few strongest directions, which are mostly noise, would dominate any cosine with it.
    Directions under about a thousandth of its norm stay small, so rounding errors are not amplified.
    """
    norms = matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
    result = matrices / norms
    # The coefficients are Muon's, which raise small singular values fastest.
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT
        result = 3.4445 * result + (2.0315 * gram @ gram - 4.775 * gram) @ result
    return result


@dataclass
class Path:
    """The direction in which recent training has moved the weights. Every tensor is a stack of `matrix_sketch`es."""

    weights: Tensor | None = None  # when the last round began
    heading: Tensor | None = None  # the sum of the rounds' whitened steps, in which older ones count less

    def agreement(self, weights: Tensor, gradient: Tensor) -> float | None:
        """Return the cosine between a new batch's descent direction and the recent movement of the weights.

        `weights` and `gradient` are small sketches, taken at the batch's first update. The change in the weights since
        the last call is first added to `heading`, a decaying sum of such changes. The first call returns None.
        """
        last_weights = self.weights
        self.weights = weights
        if last_weights is None:
            return None
        step = whitened(weights - last_weights.to(weights.device))
        if self.heading is None:
            self.heading = step
        else:
            self.heading = step + _PATH_DECAY * self.heading.to(step.device)
        descent = -whitened(gradient)
        return cosine(descent.flatten(), self.heading.flatten())

    def tensors(self) -> dict[str, Tensor]:
        """Return the sketches of the weights and of their recent movement, for a checkpoint, once there are any."""
        tensors = {"path/weights": self.weights, "path/heading": self.heading}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Path":
        """Rebuild a path from the tensors of a checkpoint, which may have none of its own."""
        path = cls()
        if "path/weights" in tensors:
            path.weights = tensors["path/weights"].clone()
        if "path/heading" in tensors:
            path.heading = tensors["path/heading"].clone()
        return path


def standard_scores(agreements: Sequence[float]) -> list[float]:
    """Return the `agreements` in units of their standard deviation, so that their size does not matter.

    The deviation comes from successive differences, which a trend hardly moves. It is widened while there are few
    values, and takes at least `LEAST_AGREEMENTS` of them. No score is beyond three deviations.
    """
    count = len(agreements)
    # The difference of two independent values has twice the variance of either.
    variance = fmean((earlier - later) ** 2 for earlier, later in pairwise(agreements)) / 2
    deviation = max(math.sqrt(variance) * (count - 1) / (count - 2), 1e-12)
    return [clamp(agreement / deviation, -_MOST_SCORE, _MOST_SCORE) for agreement in agreements]


def clamp(value: float, least: float, most: float) -> float:
    """Return the nearest number to `value` that lies between `least` and `most`."""
    return min(most, max(least, value))
