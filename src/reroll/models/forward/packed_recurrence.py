"""Recurrent layers over a packed sequence. A prompt runs once, and each completion starts from its final state.

The gradient flows back through that state into the prompt. No state passes between neighbours in the sequence.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from reroll.kernels.interface import Attention, DeltaInputs, DeltaRule, Kernels, LayerKernel, Spans
from reroll.kernels.state_cache import StateSpec
from reroll.kernels.tensors import full_precision, product_dtype, to_device
from reroll.models import compat


class PackedConvolution:
    """A short causal convolution over a packed sequence, in which a completion's first tokens read its prompt's last.

    It reads from *sources*: first each group's window of the inputs before its prompt, and then the sequence's inputs.
    Where the prompts begin their rows, the windows are zeros, and all groups share one.
    """

    def __init__(self, groups: Sequence[Spans], window: int, device: torch.device, has_windows: bool) -> None:
        first_input = window * len(groups) if has_windows else window
        last_span = [groups[-1].prompt, *groups[-1].completions][-1]

        # Most sources follow the one before them. Only a span's first token follows another.
        previous = np.arange(first_input + last_span.stop) - 1
        row_ends = []
        for index, (prompt, completions) in enumerate(groups):
            window_index = index if has_windows else 0
            previous[first_input + prompt.start] = (window_index + 1) * window - 1
            for completion in completions:
                if completion:
                    previous[first_input + completion.start] = first_input + prompt[-1]
                row_ends.append(first_input + (completion or prompt)[-1])

        self._window = window
        token_taps = _walk_back(previous[first_input:], previous, window)
        self._taps = [to_device(sources, device) for sources in token_taps]
        for sources in self._taps:
            compat.mark_dynamic(sources, dimension=0)
        self._row_end_taps = to_device(
            np.stack(_walk_back(np.array(row_ends, int), previous, window), 1), device
        )

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, windows: Tensor | None) -> Tensor:
        """Convolve `inputs`, [tokens, channels]. `windows`, [groups, window, channels], precede the prompts."""
        inputs = inputs.to(product_dtype(inputs))
        sources = self._sources(inputs, windows)
        *earlier_weights, own_weight = weight.T.to(full_precision(inputs.dtype)).contiguous()
        outputs = inputs * own_weight
        for taps, tap_weight in zip(self._taps, earlier_weights, strict=True):
            outputs = torch.addcmul(outputs, sources.index_select(0, taps), tap_weight)
        if bias is not None:
            outputs = outputs + bias
        return outputs.to(inputs.dtype)

    def final_windows(self, inputs: Tensor, windows: Tensor | None) -> Tensor:
        """Return the last inputs of each completion's row, [completions, window, channels]."""
        return self._sources(inputs, windows)[self._row_end_taps]

    def _sources(self, inputs: Tensor, windows: Tensor | None) -> Tensor:
        if windows is None:
            return F.pad(inputs, (0, 0, self._window, 0))
        return torch.cat([windows.flatten(0, 1).to(inputs.dtype), inputs])


def _walk_back(newest: np.ndarray, previous: np.ndarray, count: int) -> list[np.ndarray]:
    """Return `count` arrays of sources that follow each other in their rows, of which the last is `newest`."""
    taps = [newest]
    while len(taps) < count:
        taps.insert(0, previous[taps[0]])
    return taps


class PackedScan:
    """The gated delta rule over a packed sequence, in two scans: of the prompts, and then of the completions."""

    def __init__(self, groups: Sequence[Spans], delta_rule: DeltaRule, device: torch.device) -> None:
        prompts = [spans.prompt for spans in groups]
        completions: list[range] = []
        parents = []  # the index of each completion's prompt
        row_ends = []  # for each completion, the index of its last segment among the prompts and the completions
        for index, spans in enumerate(groups):
            for completion in spans.completions:
                if completion:
                    row_ends.append(len(prompts) + len(completions))
                    completions.append(completion)
                    parents.append(index)
                else:
                    row_ends.append(index)

        self._scan_prompts = delta_rule(prompts, device)
        self._scan_completions = delta_rule(completions, device) if completions else None
        self._parents = to_device(parents, device)
        self._row_ends = to_device(row_ends, device)
        scanned = np.concatenate([np.arange(span.start, span.stop) for span in prompts + completions])
        self._output_places = to_device(scanned.argsort(), device)

    def outputs(self, inputs: DeltaInputs) -> Tensor:
        """Return each token's output, where the prompts start from nothing."""
        outputs, _ = self._run(inputs, initial=None)
        return outputs

    def outputs_and_states(self, inputs: DeltaInputs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each token's output and each completion's final state, where the prompts start from `initial`."""
        outputs, states = self._run(inputs, initial)
        return outputs, torch.cat(states)[self._row_ends]

    def _run(self, inputs: DeltaInputs, initial: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs in the sequence's order, and the final states of the prompts and of the completions."""
        prompt_outputs, prompt_states = self._scan_prompts(inputs, initial)
        if self._scan_completions is None:
            return prompt_outputs, [prompt_states]
        starts = prompt_states.index_select(0, self._parents)
        completion_outputs, completion_states = self._scan_completions(inputs, starts)
        outputs = torch.cat([prompt_outputs, completion_outputs]).index_select(0, self._output_places)
        return outputs, [prompt_states, completion_states]


class PackedRecurrence:
    """The `Recurrence` of every recurrent layer over one packed sequence, whose prompts begin their rows."""

    def __init__(
        self, groups: Sequence[Spans], window: int, delta_rule: DeltaRule, device: torch.device
    ) -> None:
        self._convolution = PackedConvolution(groups, window, device, has_windows=False)
        self._scan = PackedScan(groups, delta_rule, device)

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolution(inputs, weight, bias, windows=None)

    @torch.compiler.disable  # The segments differ in every micro-batch.
    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """Run the scans, and keep only their inputs for the backward pass.

        They make a state for every chunk and every completion, which would take more memory than the rest of the layer.
        """
        if not torch.is_grad_enabled():
            return self._scan.outputs(inputs)
        return checkpoint(self._outputs, *inputs, use_reentrant=False, preserve_rng_state=False)

    def _outputs(self, *inputs: Tensor) -> Tensor:
        return self._scan.outputs(DeltaInputs(*inputs))


@dataclass(frozen=True)
class HybridPlan:
    """A hybrid model's plan for one packed sequence. Iterating over it gives each layer's kernel for one pass."""

    spec: StateSpec
    attention: Iterable[Attention]
    recurrence: PackedRecurrence

    def __iter__(self) -> Iterator[LayerKernel]:
        return self.spec.in_layer_order(self.attention, repeat(self.recurrence))


def plan_layers(
    kernels: Kernels, states: StateSpec | None, groups: Sequence[Spans], device: torch.device
) -> Iterable[LayerKernel]:
    """Plan each layer's kernel over one packed sequence. `states` is None for a model that has only attention."""
    attention = kernels.packed_attention(groups, device)
    if states is None:
        return attention
    recurrence = PackedRecurrence(groups, states.shape.window, kernels.delta_rule, device)
    return HybridPlan(states, attention, recurrence)
