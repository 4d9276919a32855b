"""Trading time for memory in a pass that would not fit otherwise. None of this changes the gradient.

A pass goes by its own length, so a run that allows long sequences pays only for those that really are long.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

NEVER = 2**62
SLICE_TOKENS = 4096
# These are how transformers names the part of a layer that takes each token by itself.
_MLP_CLASS = re.compile(r"(mlp|moe|moeblock)$", re.IGNORECASE)


@dataclass(frozen=True)
class LongSequences:
    """The most tokens that a pass may have without each measure."""

    checkpoint_above: int = NEVER  # Each layer is run again in the backward pass.
    slice_above: int = NEVER  # The MLP runs on a slice of the tokens at a time, and each slice once more.
    offload_above: int = NEVER  # The layers' inputs wait on the host until the backward pass.

    def in_use(self) -> dict[str, int]:
        """Return the limits, by name, of the measures that some pass may need."""
        return {name: tokens for name, tokens in asdict(self).items() if tokens < NEVER}


NO_MEASURES = LongSequences()
ALL_MEASURES = LongSequences(checkpoint_above=0, slice_above=0, offload_above=0)


class SlicedMlp:
    """A forward pass that takes the place of an MLP's, and never holds its wide activations for many tokens."""

    def __init__(self, mlp: nn.Module, above: int) -> None:
        self._mlp = mlp
        self._above = above

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run the MLP on `hidden`, [rows, tokens, width]. A call with other inputs is left whole."""
        forward = type(self._mlp).forward
        if args or kwargs or token_count(hidden) <= self._above:
            return forward(self._mlp, hidden, *args, **kwargs)

        rows = token_count(hidden) // hidden.shape[-2]
        outputs = []
        for part in hidden.split(max(1, SLICE_TOKENS // rows), dim=-2):
            outputs.append(_without_keeping(forward, self._mlp, part.contiguous()))
        if isinstance(outputs[0], tuple):  # Some mixtures also return their router's scores.
            return tuple(torch.cat(parts, -2) for parts in zip(*outputs, strict=True))
        return torch.cat(outputs, -2)


def _without_keeping(forward: Callable[..., Any], *args: Any) -> Any:
    """Call `forward`, and keep only its inputs for any backward pass."""
    if not torch.is_grad_enabled():
        return forward(*args)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False)


def mlps_of(layer: nn.Module) -> list[nn.Module]:
    """The parts of a decoder layer that can run in slices of tokens."""
    return [part for part in layer.children() if _MLP_CLASS.search(type(part).__name__)]


def slice_mlps(layers: list[nn.Module], above: int) -> None:
    """Make these decoder layers run their MLPs in slices, in any pass of more than `above` tokens."""
    if above < NEVER:
        for layer in layers:
            for mlp in mlps_of(layer):
                mlp.forward = SlicedMlp(mlp, above)


def token_count(hidden: Tensor) -> int:
    """The number of tokens in hidden states, padding included."""
    return hidden.numel() // hidden.shape[-1]


def kept_on_host() -> AbstractContextManager[None]:
    """Within this, what autograd keeps goes to the host, and comes back when the backward pass needs it.

    torch's own `save_on_cpu` would make the host wait for each copy.
    """
    return torch.autograd.graph.saved_tensors_hooks(_to_host, _to_device)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    # The copies run in the same stream as the layers, which keeps them in order.
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return on_host.copy_(tensor.detach(), non_blocking=True), tensor.device


def _to_device(packed: tuple[Tensor, torch.device]) -> Tensor:
    on_host, device = packed
    return on_host.to(device, non_blocking=True, copy=True)
