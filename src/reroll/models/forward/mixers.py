"""Our recurrence inside transformers' recurrent layers, which it calls mixers.

transformers lets us replace attention by name, but has no such seam for these. So a `Mixer` replaces a layer's
forward pass. It runs the layer's own projections and norm, and leaves all that crosses from token to token to a
`Recurrence`. The probe checks the result against the layer's own forward pass.

Another kind of layer, such as Mamba-2, needs a `Mixer` here, and a method of `Recurrence` for its scan.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from reroll.kernels import pytorch
from reroll.kernels.interface import DeltaInputs, Recurrence, Spans
from reroll.kernels.state_cache import StateShape, StateSpec
from reroll.models.forward.layers import decoder_layers, own_kernel
from reroll.models.forward.packed_recurrence import PackedRecurrence


class Mixer(ABC):
    """A forward pass that takes the place of that of one recurrent layer."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.is_plain = (
            False  # While this is set, a call that brings no `Recurrence` is taken to be one whole row.
        )

    @property
    @abstractmethod
    def state_shape(self) -> StateShape:
        """What the layer carries from token to token."""

    @abstractmethod
    def mix(self, hidden: Tensor, recurrence: Recurrence) -> Tensor:
        """Compute the layer's output from its input. Both are [tokens, width]."""

    def __call__(self, hidden_states: Tensor, *args: Any, reroll_kernel: Any = None, **kwargs: Any) -> Tensor:
        """Run the layer over a packed sequence, [1, tokens, width]. Any other call goes to its own forward pass."""
        if reroll_kernel is not None:
            recurrence = own_kernel(reroll_kernel)
        elif self.is_plain:
            row = [Spans(prompt=range(hidden_states.shape[1]), completions=[])]
            window = self.state_shape.window
            recurrence = PackedRecurrence(row, window, pytorch.KERNELS.delta_rule, hidden_states.device)
        else:
            return type(self.layer).forward(self.layer, hidden_states, *args, **kwargs)
        return self.mix(hidden_states.squeeze(0), recurrence)[None]


class ShortConvolution(Mixer):
    """LFM2's layer: a convolution between two gates."""

    @property
    def state_shape(self) -> StateShape:
        channels, _, taps = self.layer.conv.weight.shape
        return StateShape(window=taps - 1, channels=channels)

    def mix(self, hidden: Tensor, recurrence: Recurrence) -> Tensor:
        layer = self.layer
        input_gate, output_gate, values = layer.in_proj(hidden).chunk(3, -1)
        convolved = recurrence.convolve(input_gate * values, layer.conv.weight.squeeze(1), layer.conv.bias)
        return layer.out_proj(output_gate * convolved)


class GatedDeltaNet(Mixer):
    """Qwen3.5's layer: a convolution of the queries, keys and values, the gated delta rule, and a gated norm."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._activate = ACT2FN[layer.activation]

    @property
    def state_shape(self) -> StateShape:
        layer = self.layer
        channels, _, taps = layer.conv1d.weight.shape
        return StateShape(taps - 1, channels, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)

    def mix(self, hidden: Tensor, recurrence: Recurrence) -> Tensor:
        layer = self.layer
        joined, gate, beta_logits, step_logits = self.project(hidden)
        convolved = recurrence.convolve(joined, layer.conv1d.weight.squeeze(1), layer.conv1d.bias)
        query, key, value = self._activate(convolved).split(
            [layer.key_dim, layer.key_dim, layer.value_dim], -1
        )

        step_sizes = F.softplus(step_logits.float() + layer.dt_bias)
        inputs = DeltaInputs(
            query=query.unflatten(1, (-1, layer.head_k_dim)),
            key=key.unflatten(1, (-1, layer.head_k_dim)),
            value=value.unflatten(1, (-1, layer.head_v_dim)),
            log_decay=-layer.A_log.float().exp() * step_sizes,
            beta=beta_logits.sigmoid(),
        )
        outputs = recurrence.delta_rule(inputs)
        normed = layer.norm(outputs.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
        return layer.out_proj(normed.view(-1, layer.value_dim))

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the queries, keys and values side by side, the norm's gate, and the logits of beta and of the step."""
        layer = self.layer
        return (
            layer.in_proj_qkv(hidden),
            layer.in_proj_z(hidden),
            layer.in_proj_b(hidden),
            layer.in_proj_a(hidden),
        )


class FusedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's layer, which gets the same four from two projections that are laid out by key head."""

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layer = self.layer
        parts = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden)[None], layer.in_proj_ba(hidden)[None]
        )
        query, key, value, gate, beta_logits, step_logits = (part.squeeze(0).flatten(1) for part in parts)
        return torch.cat([query, key, value], -1), gate, beta_logits, step_logits


# These go by the name of transformers' class.
_MIXERS: dict[str, type[Mixer]] = {
    "Lfm2ShortConv": ShortConvolution,
    "Lfm2MoeShortConv": ShortConvolution,
    "Qwen3_5GatedDeltaNet": GatedDeltaNet,
    "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet,
    "Qwen3NextGatedDeltaNet": FusedGatedDeltaNet,
}


def known_mixers(module: nn.Module) -> list[Mixer]:
    """Make a `Mixer` for each recurrent layer within `module` that we know. The layers stay as they are."""
    known_layers = [layer for layer in module.modules() if type(layer).__name__ in _MIXERS]
    return [_MIXERS[type(layer).__name__](layer) for layer in known_layers]


def state_spec(module: nn.Module) -> StateSpec | None:
    """Describe a model's recurrent layers. Returns None if we know none of them, or if they differ in shape."""
    mixers_by_layer = [known_mixers(layer) for layer in decoder_layers(module)]
    shapes = {mixer.state_shape for mixers in mixers_by_layer for mixer in mixers}
    if len(shapes) != 1:
        return None
    return StateSpec(is_recurrent=tuple(bool(mixers) for mixers in mixers_by_layer), shape=shapes.pop())


def take_over(module: nn.Module) -> None:
    """Replace the forward pass of each recurrent layer that we know by its `Mixer`."""
    for mixer in known_mixers(module):
        mixer.layer.forward = mixer


def give_back(module: nn.Module) -> None:
    """Undo `take_over`."""
    for mixer in _taken_over(module):
        del mixer.layer.forward


@contextmanager
def on_single_rows(module: nn.Module) -> Iterator[None]:
    """Within this, the model's own forward pass on a single row runs its recurrent layers with PyTorch's kernels.

    transformers would use fla's where that is installed, whose gradients are wrong on some cards.
    """
    mixers = _taken_over(module)
    were_plain = [mixer.is_plain for mixer in mixers]
    for mixer in mixers:
        mixer.is_plain = True
    try:
        yield
    finally:
        for mixer, was_plain in zip(mixers, were_plain, strict=True):
            mixer.is_plain = was_plain


def _taken_over(module: nn.Module) -> list[Mixer]:
    return [layer.forward for layer in module.modules() if isinstance(layer.forward, Mixer)]
