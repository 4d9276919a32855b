"""The signature of each kernel. The two bodies of a kernel differ only in speed and rounding.

A kernel's inputs may differ in type. Paged attention computes in the cache's type, the head in the type that it is
given, a draw in the type of the head's weights, a recurrent state in fp32, and the others in autocast's type.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from reroll.kernels.kv_cache import KVCache
from reroll.kernels.state_cache import StateCache
from reroll.kernels.tensors import softcapped


class Spans(NamedTuple):
    """Where a group lies in a packed sequence. Its completions follow its prompt, with no gaps."""

    prompt: range
    completions: list[range]


def positions_of(groups: Sequence[Spans]) -> np.ndarray:
    """Return the position id of each token in a packed sequence. Every completion counts on from its prompt.

    A prompt of 2 tokens with completions of 2 and 1 tokens gives [0, 1, 2, 3, 2].
    """
    origins = []  # for each span, the index in the sequence that would have position 0
    lengths = []
    for prompt, completions in groups:
        origins.append(prompt.start)
        lengths.append(len(prompt))
        for completion in completions:
            origins.append(completion.start - len(prompt))
            lengths.append(len(completion))
    return np.arange(sum(lengths)) - np.repeat(origins, lengths)


class Distribution(NamedTuple):
    """How logits become the distribution that a token is drawn from."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0


GREEDY = Distribution(temperature=0.0)


class LogitTransform(NamedTuple):
    """What a model does to its head's output: it multiplies by `scale`, and then caps softly."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return softcapped(logits, self.softcap)

    def with_temperature(self, temperature: float) -> "LogitTransform":
        """Return the transform that applies this one and then divides the logits by `temperature`."""
        softcap = None if self.softcap is None else self.softcap / temperature
        return LogitTransform(self.scale / temperature, softcap)


IDENTITY = LogitTransform()


class Attention(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Compute one layer's attention. The query, key, value and result are [tokens, heads, head_size].

        A query sees its last `window` keys, or all of them if `window` is 0. `sinks`, [heads], adds one logit to
        each softmax, for a key whose value is zero.
        """


class PackedAttention(Protocol):
    def __call__(self, groups: Sequence[Spans], device: torch.device) -> Iterable[Attention]:
        """Plan attention over a packed sequence, in which each completion sees its prompt and itself.

        Iterating over the result gives an attention function for each layer of one forward pass.
        """


class PagedAttention(Protocol):
    def __call__(self, cache: KVCache, table: Tensor, positions: Tensor) -> Iterable[Attention]:
        """Plan one decode step, and return an attention function for each layer.

        Each function stores one new token a row at `positions`, [rows], and attends over that row so far.
        `table`, [rows, pages] in int32, lists each row's pages. Rows share a prompt by listing the same ones.
        """


class DeltaInputs(NamedTuple):
    """What the gated delta rule takes for each token. `pytorch/delta_rule.py` has its equations."""

    query: Tensor  # [tokens, key_heads, key_size], of any length
    key: Tensor  # [tokens, key_heads, key_size], of any length
    value: Tensor  # [tokens, heads, value_size]
    log_decay: Tensor  # [tokens, heads]
    beta: Tensor  # [tokens, heads]


class Recurrence(Protocol):
    """What crosses from token to token in one recurrent layer. It knows which tokens belong to which row."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve each channel of `inputs`, [tokens, channels], with its `weight`, [channels, taps], causally."""

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """Apply the gated delta rule, and return the outputs, which have the values' shape and type."""


LayerKernel = Attention | Recurrence  # What one layer gets, by its kind, for one forward pass.


class Scan(Protocol):
    def __call__(self, inputs: DeltaInputs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        """Apply the gated delta rule to each planned segment, from its state in `initial`, or else from zeros.

        Returns the outputs of the segments' tokens, end to end, and the segments' final states. States are
        [segments, heads, key_size, value_size]. Gradients flow from both results to `inputs` and to `initial`.
        """


class DeltaRule(Protocol):
    def __call__(self, segments: Sequence[range], device: torch.device) -> Scan:
        """Plan a scan over some segments of a packed sequence, none of which is empty."""


class StateStep(Protocol):
    def __call__(self, cache: StateCache, slots: Tensor) -> Iterable[Recurrence]:
        """Plan one decode step, and return a `Recurrence` for each recurrent layer.

        Each takes one new token a row, and moves the state in that row's slot on. `slots` is [rows]. A row whose
        slot is 0 changes no row's state, and its outputs mean nothing.
        """


class Head(Protocol):
    def __call__(
        self,
        hidden: Tensor,
        head: nn.Linear,
        targets: Tensor,
        temperature: float,
        with_entropy: bool,
        dtype: torch.dtype,
        transform: LogitTransform = IDENTITY,
    ) -> tuple[Tensor, Tensor]:
        """Return each target token's log-prob and, if asked for, the entropy of its distribution.

        `hidden` is [tokens, width], and `targets` and both results are [tokens]. The full logits never exist.
        """


class Draw(Protocol):
    def __call__(
        self,
        hidden: Tensor,
        head: nn.Linear,
        uniforms: Tensor,
        distribution: Distribution,
        transform: LogitTransform = IDENTITY,
    ) -> tuple[Tensor, Tensor]:
        """Draw each row's next token, and return the tokens and their log-probs before any top-k or top-p filter.

        `hidden` is [rows, width]. `uniforms`, [rows, 2], holds the random numbers, which are in [0, 1).
        Logits that are not finite give a log-prob that is not finite, and a token that is in the vocabulary.
        """


class GroupedMatmul(Protocol):
    def __call__(self, inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Apply each expert's linear layer to its run of `inputs`, [rows, in]. `weights` is [experts, out, in].

        The runs follow each other and cover all rows. `ends`, [experts] in int32, has where each stops.
        """


@dataclass(frozen=True)
class Kernels:
    """One body for each kernel. PyTorch's and Triton's may be mixed."""

    packed_attention: PackedAttention
    head: Head
    paged_attention: PagedAttention
    draw: Draw
    grouped_matmul: GroupedMatmul
    delta_rule: DeltaRule
    state_step: StateStep
