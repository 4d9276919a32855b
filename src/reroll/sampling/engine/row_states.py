"""The recurrent layers of a hybrid model in the runner's passes, with each row's state in its slot."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from reroll.kernels.interface import Attention, DeltaInputs, LayerKernel, Spans
from reroll.kernels.state_cache import StateCache, StateSpec
from reroll.kernels.tensors import to_device
from reroll.models.forward.packed_recurrence import PackedConvolution, PackedScan
from reroll.models.forward.runtime import Runtime
from reroll.sampling.engine.graphs import DecodeBatch
from reroll.sampling.rows import DecodeRow


class RowStates:
    """Adds the recurrent layers' kernels to those of the attention layers, for each kind of pass.

    The host learns only after several decode steps that a row has stopped, and a state cannot be wound back. So the
    device *halts* a row's state at the end of its turn's room, and at any token that may end the turn.
    """

    def __init__(self, runtime: Runtime, spec: StateSpec) -> None:
        self._runtime = runtime
        self._spec = spec
        self.cache = StateCache(spec, runtime.device, runtime.compute_dtype)
        self._halting_ids: frozenset[int] = frozenset()
        self._is_halting = torch.zeros(runtime.source.vocab_size, dtype=torch.bool, device=runtime.device)

    def for_prefill(
        self, attentions: Iterable[Attention], groups: Sequence[Spans], rows: Sequence[DecodeRow]
    ) -> Iterator[LayerKernel]:
        """Return each layer's kernel for rows that are read from their beginning. Each is one of the completions."""
        return self._in_packed_pass(attentions, groups, rows, is_resumed=False)

    def for_rest(
        self, attentions: Iterable[Attention], counts: Sequence[int], rows: Sequence[DecodeRow]
    ) -> Iterator[LayerKernel]:
        """Return each layer's kernel for rows that go on from their states, each with its count of new tokens."""
        bounds = pairwise([0, *accumulate(counts)])
        groups = [Spans(prompt=range(start, stop), completions=[range(stop, stop)]) for start, stop in bounds]
        return self._in_packed_pass(attentions, groups, rows, is_resumed=True)

    def for_decode_step(self, attentions: Iterable[Attention], batch: DecodeBatch) -> Iterator[LayerKernel]:
        """Return each layer's kernel for one decode step, after sending the rows that have halted to slot 0."""
        # At the first step, a row's token is one that the host has seen and let pass.
        has_drawn_halt = self._is_halting[batch.tokens] & (batch.step > 0)
        batch.slots.masked_fill_(has_drawn_halt | (batch.step >= batch.room), 0)
        recurrences = self._runtime.kernels.state_step(self.cache, batch.slots)
        return self._spec.in_layer_order(attentions, recurrences)

    def halt_at(self, token_ids: frozenset[int]) -> None:
        """Halt rows at these tokens from now on. The table keeps its address, which the graphs read."""
        if token_ids != self._halting_ids:
            is_halting = np.isin(np.arange(len(self._is_halting)), list(token_ids))
            self._is_halting.copy_(to_device(is_halting, self._runtime.device, bool))
            self._halting_ids = token_ids

    def drawn_before_halt(self, row: DecodeRow, tokens: list[int]) -> int:
        """Count the tokens that decode steps drew for a row from its true state. The others mean nothing."""
        for count, token in enumerate(tokens, start=1):
            if token in self._halting_ids or count == row.turn_room:
                return count
        return len(tokens)

    def _in_packed_pass(
        self,
        attentions: Iterable[Attention],
        groups: Sequence[Spans],
        rows: Sequence[DecodeRow],
        is_resumed: bool,
    ) -> Iterator[LayerKernel]:
        """Plan the recurrent layers over a packed sequence, and return all the layers' kernels in their order."""
        device = self._runtime.device
        convolution = PackedConvolution(groups, self._spec.shape.window, device, has_windows=is_resumed)
        scan = PackedScan(groups, self._runtime.kernels.delta_rule, device)
        slots = to_device([row.slot for row in rows], device)
        recurrences = (
            _StoringRecurrence(convolution, scan, windows, matrices, slots, is_resumed)
            for windows, matrices in zip(self.cache.windows, self.cache.matrices, strict=True)
        )
        return self._spec.in_layer_order(attentions, recurrences)


@dataclass(frozen=True)
class _StoringRecurrence:
    """One layer's recurrence over a packed sequence, which leaves each row's final state in its slot."""

    convolution: PackedConvolution
    scan: PackedScan
    windows: Tensor
    matrices: Tensor
    slots: Tensor  # [rows]
    is_resumed: bool  # whether the rows start from what their slots hold

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        earlier = self.windows[self.slots] if self.is_resumed else None
        self.windows[self.slots] = self.convolution.final_windows(inputs, earlier).to(self.windows.dtype)
        return self.convolution(inputs, weight, bias, earlier)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        initial = self.matrices[self.slots] if self.is_resumed else None
        outputs, self.matrices[self.slots] = self.scan.outputs_and_states(inputs, initial)
        return outputs
