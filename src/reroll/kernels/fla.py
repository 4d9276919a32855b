"""The gated delta rule through the Triton kernels of `fla-core`, which is an optional package for NVIDIA GPUs."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from reroll.kernels.interface import DeltaInputs
from reroll.kernels.tensors import product_dtype, to_device


def is_installed() -> bool:
    return importlib.util.find_spec("fla") is not None


@dataclass(frozen=True)
class FlaScan:
    """The plan for some segments. fla takes them end to end, as a batch of one."""

    tokens: Tensor  # the segments' places in the packed sequence
    bounds: Tensor  # [segments + 1]: where each begins among those, and where the last ends
    host_bounds: Tensor  # the same on the host, without which fla would wait for the device

    def __call__(self, inputs: DeltaInputs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the outputs of the segments' tokens, end to end, and each segment's final state."""
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        dtype = product_dtype(inputs.value)
        query, key, value, log_decay, beta = (tensor.index_select(0, self.tokens)[None] for tensor in inputs)
        outputs, final_states = chunk_gated_delta_rule(
            q=query.to(dtype),
            k=key.to(dtype),
            v=value.to(dtype),
            g=log_decay,
            beta=beta.to(dtype),
            initial_state=initial,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self.bounds,
            cu_seqlens_cpu=self.host_bounds,
        )
        return outputs.squeeze(0).to(inputs.value.dtype), final_states


def plan(segments: Sequence[range], device: torch.device) -> FlaScan:
    """List the segments' tokens and their bounds, as fla takes them."""
    tokens = np.concatenate([np.arange(segment.start, segment.stop) for segment in segments])
    bounds = [0, *accumulate(len(segment) for segment in segments)]
    return FlaScan(to_device(tokens, device), to_device(bounds, device), torch.tensor(bounds))
