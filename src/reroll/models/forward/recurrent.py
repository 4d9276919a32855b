"""Recurrent and convolutional layers: the memory that they take, and the packages that would speed them up.

A layer that has no `Mixer` runs transformers' own code. Without those packages that is plain PyTorch in fp32, which
keeps several times as much for the backward pass as an attention layer does.
"""

import importlib.util
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reroll.kernels.state_cache import StateSpec
from reroll.models import compat
from reroll.models.forward import mixers
from reroll.models.forward.layers import decoder_layers
from reroll.terminal import log

# Each key is a function that transformers' code for a layer may name. Its value is the name to import, and the
# package to install, that have a fast kernel for it.
_KERNELS = {
    "chunk_gated_delta_rule": ("fla", "flash-linear-attention"),
    "chunk_kda": ("fla", "flash-linear-attention"),
    "selective_state_update": ("mamba_ssm", "mamba-ssm"),
    "causal_conv1d_fn": ("causal_conv1d", "causal-conv1d"),
}
_TRACED_TOKENS = 256  # a whole number of chunks in the usual models
_FUSED_VALUES = 8  # a rough count of what a fused kernel keeps, for a token and a channel of the convolution
_SCAN_VALUES = 8  # that our scan holds in its backward pass, for each value of a token's keys and values


@dataclass(frozen=True)
class RecurrentMemory:
    """Bytes that a model's recurrent layers take. All are zero for a model that has none."""

    kept: int = 0  # for a token, by all the layers, until the backward pass
    kept_by_one: int = 0  # the same, by one layer
    passing: int = 0  # for a token, by what one layer makes on its way
    state: int = 0  # for a row that is being sampled, by all the layers
    shares_prompts: bool = True  # whether a group's completions can start from one run of their prompt

    @classmethod
    def of(cls, module: nn.Module, width: int, dtype: torch.dtype, is_cuda: bool) -> "RecurrentMemory":
        """Estimate the memory of a model that is on the meta device. This may change its weights' dtype.

        Our mixers and fused kernels get a formula. A layer that runs in plain PyTorch is measured by tracing it.
        """
        recurrent_layers = _recurrent_layers(module)
        if not recurrent_layers:
            return cls()
        if spec := mixers.state_spec(module):
            return cls._of_our_mixers(spec, dtype, _convolution(recurrent_layers[0]).weight.requires_grad)
        # The layer counts as fused even if the short convolution alone lacks its kernel.
        is_fused = is_cuda and set(missing_kernels(module)) <= {"causal-conv1d"}
        traced = None if is_fused else _traced_bytes(recurrent_layers[0], width, dtype)
        if traced is None:
            kept_by_one = _FUSED_VALUES * _convolution(recurrent_layers[0]).out_channels * dtype.itemsize
            passing = 0
        else:
            kept_by_one, passing = traced
        state_values = sum(_state_values(mixer) for mixer in recurrent_layers)
        return cls(
            kept=len(recurrent_layers) * kept_by_one,
            kept_by_one=kept_by_one,
            passing=passing,
            state=state_values * torch.float32.itemsize,
            shares_prompts=False,
        )

    @classmethod
    def _of_our_mixers(
        cls, spec: StateSpec, dtype: torch.dtype, trains_convolution: bool
    ) -> "RecurrentMemory":
        """Count what our mixers hold beyond their products: the inputs of a trained convolution, and one scan."""
        shape = spec.shape
        kept_by_one = (shape.window + 1) * shape.channels * dtype.itemsize if trains_convolution else 0
        in_scan = _SCAN_VALUES * shape.heads * (shape.key_size + shape.value_size) * torch.float32.itemsize
        return cls(spec.layers * kept_by_one, kept_by_one, passing=in_scan, state=spec.slot_bytes(dtype))


def missing_kernels(module: nn.Module) -> list[str]:
    """The packages that have kernels for this model's recurrent layers, and are not installed."""
    # The names in the Python files that define these layers show which kernels they could use.
    global_names: set[str] = set()
    for mixer in _recurrent_layers(module):
        global_names.update(vars(sys.modules[type(mixer).__module__]))
    useful: dict[str, str] = {}
    for function, (import_name, package) in _KERNELS.items():
        if any(name.endswith(function) for name in global_names):
            useful[import_name] = package
    return [
        package for import_name, package in useful.items() if importlib.util.find_spec(import_name) is None
    ]


def name_missing_kernels(module: nn.Module, name: str) -> None:
    """Tell the user which packages would speed up this model's recurrent layers.

    transformers says so too, but only once, during our probes, in which it is silenced.
    """
    packages = missing_kernels(module)
    if packages:
        log.warning(
            "On an NVIDIA GPU, the recurrent layers of %s run faster after `pip install %s`.",
            name,
            " ".join(packages),
        )


def _recurrent_layers(module: nn.Module) -> list[nn.Module]:
    """Return the recurrent or convolutional blocks that take attention's place. Each has a short `Conv1d`."""
    parts = [part for layer in decoder_layers(module) for part in layer.children()]
    return [part for part in parts if any(isinstance(child, nn.Conv1d) for child in part.children())]


def _convolution(mixer: nn.Module) -> nn.Conv1d:
    return next(child for child in mixer.children() if isinstance(child, nn.Conv1d))


def _state_values(mixer: Any) -> int:
    """The number of values that one recurrent layer carries from token to token, for one row."""
    # The convolution remembers its last inputs, of which there are as many as it has weights.
    in_convolution = _convolution(mixer).weight.numel()
    is_delta_rule = hasattr(mixer, "head_v_dim")
    if is_delta_rule:
        return in_convolution + mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim
    # A state-space layer has both of these sizes, and a layer that only convolves has no further state.
    return in_convolution + getattr(mixer, "intermediate_size", 0) * getattr(mixer, "ssm_state_size", 0)


def _traced_bytes(mixer: nn.Module, width: int, dtype: torch.dtype) -> tuple[int, int] | None:
    """Measure a recurrent layer's memory for one token, by running it on the meta device.

    Returns the bytes that autograd saves and those of the largest tensor, or None if the layer cannot run there.
    """
    mixer.to(dtype)
    hidden = torch.empty(1, _TRACED_TOKENS, width, dtype=dtype, device="meta", requires_grad=True)
    storages = set()

    def keep(tensor: Tensor) -> None:
        storages.add(tensor.untyped_storage())

    hooks = torch.autograd.graph.saved_tensors_hooks(pack_hook=keep, unpack_hook=lambda packed: packed)
    largest = _LargestTensor()
    try:
        with torch.enable_grad(), hooks, largest:
            mixer(hidden)
    except Exception:  # Some layers need real values, or more inputs.
        return None
    storages -= {weight.untyped_storage() for weight in mixer.parameters()}
    kept = sum(storage.nbytes() for storage in storages)
    return kept // _TRACED_TOKENS, largest.nbytes // _TRACED_TOKENS


class _LargestTensor(TorchFunctionMode):
    """Within this, `nbytes` grows to the size of the largest tensor that is computed from others."""

    nbytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not isinstance(result, nn.Parameter) and not compat.is_view(result):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result
