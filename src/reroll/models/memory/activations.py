"""The bytes of a model's activations in one pass, with or without each measure for long sequences.

The constants were fitted to the peak of live tensors in small models, which `python -m benchmarks.long_contexts` shows.
"""

from dataclasses import dataclass
from typing import NamedTuple

from reroll.models.forward import long_sequences
from reroll.models.memory.sizes import Sizes

_FP32_BYTES = 4
_STREAM_BYTES = 14  # for each unit of width: the embeddings, the residual stream and their gradients
# While a layer's gradient is computed, each input and output of its attention's products takes this many bytes, and
# each of its MLP's this many values. Much of the former is in fp32, whatever the precision.
_ATTENTION_PEAK_BYTES = 3.5
_MLP_PEAK_VALUES = 1.5
_PREFILL_VALUES = 1.3  # the same for all products, in a pass without gradients


class PassBytes(NamedTuple):
    """The activations of a forward and backward pass."""

    kept: int  # from the forward pass, while the head runs
    in_a_layer: int  # on top of that, while one layer's gradient is computed
    on_host: int


@dataclass(frozen=True)
class Activations:
    sizes: Sizes
    width: int
    value_bytes: int  # of one number in the precision that the model computes in
    trains_all_weights: bool
    is_compiled: bool

    def in_update(self, tokens: int, checkpointed: bool, sliced: bool, offloaded: bool) -> PassBytes:
        """The bytes of a pass of this many tokens with gradients."""
        sizes = self.sizes
        recurrent = sizes.recurrent
        stream = tokens * _STREAM_BYTES * self.width
        if not checkpointed:
            products = sizes.product_values * self.value_bytes
            kept = tokens * (products + self._norm_bytes(self.is_compiled) + recurrent.kept)
            return PassBytes(stream + kept, in_a_layer=tokens * recurrent.passing, on_host=0)

        # Only each layer's input is kept, and one layer's activations exist while it is recomputed.
        in_attention = _ATTENTION_PEAK_BYTES * self._attention_values + recurrent.kept_by_one
        in_norms = self._norm_bytes(is_compiled=False) / sizes.layers
        in_mlp = _MLP_PEAK_VALUES * self._mlp_values * self.value_bytes
        # The MLP's activations are freed before the backward pass reaches a recurrent layer's scan.
        passing = max(self._mlp_tokens(tokens, sliced) * in_mlp, tokens * recurrent.passing)
        in_a_layer = int(tokens * (in_attention + in_norms) + passing)

        layer_input = tokens * self.width * (_FP32_BYTES if self.trains_all_weights else self.value_bytes)
        if offloaded:
            pinned = 1 << (layer_input - 1).bit_length()  # torch rounds pinned memory up to a power of two.
            return PassBytes(stream, in_a_layer, on_host=sizes.layers * pinned)
        return PassBytes(stream + sizes.layers * layer_input, in_a_layer, on_host=0)

    def in_prefill(self, tokens: int, sliced: bool) -> int:
        """The bytes of a pass of this many tokens without gradients, in which one layer's activations exist."""
        recurrent = self.sizes.recurrent
        values = tokens * self._attention_values + self._mlp_tokens(tokens, sliced) * self._mlp_values
        others = _STREAM_BYTES * self.width + recurrent.kept_by_one + recurrent.passing
        return int(_PREFILL_VALUES * values * self.value_bytes) + tokens * others

    @property
    def _attention_values(self) -> float:
        """The inputs and outputs of one layer's products for one token, but for those that can run in slices."""
        return (self.sizes.product_values - self.sizes.mlp_values) / self.sizes.layers

    @property
    def _mlp_values(self) -> float:
        return self.sizes.mlp_values / self.sizes.layers

    def _mlp_tokens(self, tokens: int, sliced: bool) -> int:
        return min(tokens, long_sequences.SLICE_TOKENS) if sliced else tokens

    def _norm_bytes(self, is_compiled: bool) -> int:
        """The bytes that the norms of all layers keep for one token."""
        if is_compiled:
            return _FP32_BYTES * self.sizes.norm_values
        # A norm keeps its input in fp32. To train its weight, it also keeps its result.
        copies = 2 if self.trains_all_weights else 1
        return copies * _FP32_BYTES * self.sizes.norm_values
