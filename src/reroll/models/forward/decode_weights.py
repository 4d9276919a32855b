"""The weights in the form in which decoding multiplies fastest. They must not change meanwhile."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from reroll.models import compat
from reroll.models.adapters import lora
from reroll.models.forward import experts
from reroll.models.forward.runtime import Runtime
from reroll.models.weights.swapping import swapped

_MIN_PACKED_WEIGHTS = 2**16  # For a smaller layer, the call costs more than packing saves.


class DecodeWeights:
    """Copies of a model's weights in the precision that it computes in, at addresses that stay the same."""

    def __init__(self, runtime: Runtime) -> None:
        module = runtime.module
        dtype = runtime.compute_dtype
        self._runtime = runtime
        self._module = module
        self._casts = [
            (weight, torch.empty_like(weight, dtype=dtype))
            for weight in _weights_of_products(module)
            if weight.dtype != dtype
        ]
        self._trained_head = module.get_output_embeddings()
        self.head = self._trained_head
        if self.head.weight.dtype != dtype or type(self.head) is not nn.Linear:
            # The head gets a whole new layer, since its weight may also be the embeddings, which must stay in fp32.
            plain_head = getattr(self.head, "base_layer", self.head)
            self.head = copy.deepcopy(plain_head).to(dtype).requires_grad_(False)
        if runtime.ban is not None:
            self.head = _with_own_bias(self.head)

    @contextmanager
    def in_use(self, rows: int) -> Iterator[None]:
        """Within this, the model runs on fresh copies of its weights, laid out for products of about `rows` rows.

        That gives the same arithmetic as training under autocast, but each weight is cast only once.
        """
        if self.head is not self._trained_head:
            self._refresh_head()
        casts = {weight: cast.copy_(weight.data) for weight, cast in self._casts}
        with swapped(casts), prepacked(nn.ModuleList([self._module.base_model, self.head]), rows):
            yield

    @torch.no_grad()
    def _refresh_head(self) -> None:
        """Copy the trained head's values, with any adapter and any ban added in, to the head that decoding uses."""
        trained = self._runtime.head()
        if self.head.weight is not trained.weight:
            self.head.weight.copy_(trained.weight)
        if trained.bias is not None:
            self.head.bias.copy_(trained.bias)

    def addresses(self) -> list[int]:
        """The weights' addresses, to be read within `in_use`. A CUDA graph is valid while these stay the same."""
        return [weight.data_ptr() for weight in self._module.parameters()]


def _with_own_bias(head: nn.Linear) -> nn.Linear:
    """A linear layer that shares a head's weight, and has a bias of its own that is yet to be filled."""
    layer = nn.Linear(head.in_features, head.out_features, device="meta")
    layer.weight = head.weight
    layer.bias = nn.Parameter(head.weight.new_empty(head.out_features), requires_grad=False)
    return layer


def _weights_of_products(module: Any) -> set[Tensor]:
    """The weights and the biases of the backbone's linear layers, and of the experts that our kernel runs."""
    weights: set[Tensor] = set()
    for layer in module.base_model.modules():
        if type(layer) in (nn.Linear, Conv1D):
            weights.update(layer.parameters())
    for grouped in experts.taken_over(module):
        weights.update(grouped.layer.parameters(recurse=False))
    return weights


@contextmanager
def prepacked(network: nn.Module, rows: int) -> Iterator[None]:
    """Within this, linear layers on a CPU use weights laid out for products of about `rows` rows.

    With few rows, a plain product spends most of its time laying the weights out again on every call. An adapter is
    merged into that copy of its layer's weight, which spares its two small products.
    """
    forwards = {}
    merged_layers: set[nn.Module] = set()
    for layer in network.modules():  # A layer comes before those inside it.
        factors = lora.low_rank_factors(layer)
        if factors and _can_pack(layer.base_layer):
            forwards[layer] = _packed_forward(layer.base_layer, rows, factors)
            merged_layers.update(layer.modules())
        elif _can_pack(layer) and layer not in merged_layers:
            forwards[layer] = _packed_forward(layer, rows)
    try:
        for layer, forward in forwards.items():
            layer.forward = forward
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)


def _can_pack(layer: Any) -> bool:
    """Whether this is a large, plain linear layer in fp32 on a CPU, whose weight torch can lay out ahead."""
    weight = getattr(layer, "weight", None)
    return (
        type(layer) in (nn.Linear, Conv1D)
        and type(weight) is nn.Parameter
        and weight.numel() >= _MIN_PACKED_WEIGHTS
        and (weight.device.type, weight.dtype) == ("cpu", torch.float32)
        and compat.can_prepack()
    )


def _packed_forward(
    layer: Any, rows: int, factors: tuple[Tensor, Tensor] | None = None
) -> Callable[[Tensor], Tensor]:
    """A function that computes what a linear layer does, from a copy of its weight laid out for `rows` rows.

    The product of `factors`, which are an adapter's, is added to that copy.
    """
    weight = layer.get_parameter("weight").detach()
    if type(layer) is Conv1D:
        weight = weight.T
    if factors:
        weight = weight.addmm(*factors)
    return compat.prepacked_linear(weight, layer.bias, rows)
