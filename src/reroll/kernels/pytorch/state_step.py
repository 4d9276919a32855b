"""The recurrent layers of one decode step. Each row's state is copied out of its slot, changed, and copied back.

Nothing here waits for the device. No CUDA graph holds these, since they name the cache's tensors, which do not last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from reroll.kernels.interface import DeltaInputs, Recurrence
from reroll.kernels.state_cache import StateCache
from reroll.kernels.tensors import full_precision, unit_vectors


class _LayerStep(NamedTuple):
    """One recurrent layer in one decode step."""

    windows: Tensor
    matrices: Tensor
    slots: Tensor  # [rows]

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve each row's new input with those before it, and move its window on by one."""
        dtype = self.windows.dtype
        recent = torch.cat([self.windows[self.slots], inputs.to(dtype)[:, None]], 1)  # [rows, taps, channels]
        self.windows[self.slots] = recent[:, 1:]
        outputs = (recent * weight.T.to(full_precision(dtype))).sum(1)
        if bias is not None:
            outputs = outputs + bias
        return outputs.to(dtype)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """Write each row's new key and value into its state, and read the state with its query."""
        query, key, value, log_decay, beta = (tensor.to(self.matrices.dtype) for tensor in inputs)
        heads_per_key = value.shape[1] // key.shape[1]
        query = unit_vectors(query, length=query.shape[-1] ** -0.5).repeat_interleave(heads_per_key, 1)
        key = unit_vectors(key).repeat_interleave(heads_per_key, 1)

        with torch.autocast("cuda" if key.is_cuda else "cpu", enabled=False):
            states = self.matrices[self.slots].mul_(log_decay.exp()[..., None, None])
            # One product reads the state for both the key and the query, which then adds its share of the write.
            predicted, read = (torch.stack([key, query], 2) @ states).unbind(2)
            writes = beta[..., None] * (value - predicted)
            self.matrices[self.slots] = states.addcmul_(key[..., None], writes[:, :, None])
            outputs = read + (query * key).sum(-1, keepdim=True) * writes
        return outputs.to(inputs.value.dtype)


def plan(cache: StateCache, slots: Tensor) -> Iterator[Recurrence]:
    """Return each recurrent layer's part of a step that adds a token to the rows whose states are in `slots`."""
    layers = zip(cache.windows, cache.matrices, strict=True)
    return (_LayerStep(windows, matrices, slots) for windows, matrices in layers)
