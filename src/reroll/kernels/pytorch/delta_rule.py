"""The gated delta rule over segments of a packed sequence, a chunk of tokens at a time.

Each head has a state S, [key_size, value_size]. With unit queries and keys, a token does this (Yang et al., 2024):

    S = decay * S
    write = beta * (value - key @ S)
    S = S + outer(key, write)
    output = query @ S / sqrt(key_size)

A write depends on the earlier writes of its chunk only through the products of their keys. So a chunk's writes solve
one triangular system, and only the state has to pass from chunk to chunk. Step n runs chunk n of all segments at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reroll.kernels.interface import DeltaInputs
from reroll.kernels.tensors import full_precision, to_device, unit_vectors

CHUNK_SIZES = (8, 16, 32, 64)  # The smaller ones spare short segments their padding.


class _Chunks(NamedTuple):
    """All that is known of some chunks before their states are. Each tensor begins with [chunks, heads]."""

    query: Tensor  # [tokens, key_size]
    key: Tensor  # [tokens, key_size]
    value: Tensor  # [tokens, value_size]
    decay_from_start: Tensor  # [tokens, 1]: what is left at each token of the state before the chunk
    decay_to_end: Tensor  # [tokens, 1]: what is left of each token's write at the end of the chunk
    solver: Tensor  # [tokens, tokens]: turns the errors of the state before the chunk into the writes
    attention: Tensor  # [tokens, tokens]: how much each query reads of each write in the chunk


@dataclass(frozen=True)
class ChunkedScan:
    """The plan for some segments. They are sorted with the longest first, so each step runs a leading part of them."""

    tokens: Tensor  # [chunks, chunk_size]: places in the packed sequence, step after step
    is_real: Tensor  # [chunks, 1, chunk_size]: false for the padding at a segment's end
    chunks_per_step: list[int]
    segment_order: Tensor  # [segments]: their indices, from the longest
    segment_ranks: Tensor  # [segments]: each one's place in that order
    output_places: Tensor  # [tokens]: where the segments' tokens lie among the chunks' padded ones

    def __call__(self, inputs: DeltaInputs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the outputs of the segments' tokens, end to end, and each segment's final state."""
        with torch.autocast("cuda" if self.tokens.is_cuda else "cpu", enabled=False):
            chunks = self._prepare(inputs)
            if initial is None:
                _, heads, _, key_size = chunks.key.shape
                states = chunks.key.new_zeros(
                    len(self.segment_order), heads, key_size, chunks.value.shape[-1]
                )
            else:
                states = initial.index_select(0, self.segment_order)

            outputs = []
            final_states = []
            for step in zip(*(tensor.split(self.chunks_per_step) for tensor in chunks), strict=True):
                running = len(step[0])
                if running < len(states):
                    states, ended = states.split([running, len(states) - running])
                    final_states.append(ended.clone())  # A view would keep the running states' memory too.
                output, states = _run_chunks(_Chunks(*step), states)
                outputs.append(output.transpose(1, 2).to(inputs.value.dtype))
            final_states.append(states)

        padded_outputs = torch.cat(outputs).flatten(0, 1)
        longest_first = torch.cat(final_states[::-1])
        return padded_outputs.index_select(0, self.output_places), longest_first.index_select(
            0, self.segment_ranks
        )

    def _prepare(self, inputs: DeltaInputs) -> _Chunks:
        """Cut the inputs into chunks, and work out how the tokens of each chunk act on each other."""
        query, key, value, log_decay, beta = (self._in_chunks(tensor) for tensor in inputs)
        query = unit_vectors(query, length=query.shape[-1] ** -0.5)
        key = unit_vectors(key)
        heads_per_key = value.shape[1] // key.shape[1]
        if heads_per_key > 1:
            query = query.repeat_interleave(heads_per_key, 1)
            key = key.repeat_interleave(heads_per_key, 1)

        # A padding token writes nothing, and lets nothing decay.
        beta = beta * self.is_real
        log_totals = (log_decay * self.is_real).cumsum(-1)[..., None]

        # Entry [i, j] of `decays` is what is left at token i of the write of token j, and is 0 for a later j.
        identity = torch.eye(self.tokens.shape[1], dtype=key.dtype, device=key.device)
        hides_later = torch.full_like(identity, -torch.inf).triu(1)
        decays = (log_totals - log_totals.mT + hides_later).exp()
        overlaps = (key @ key.mT) * decays * beta[..., None]
        inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
        return _Chunks(
            query=query,
            key=key,
            value=value,
            decay_from_start=log_totals.exp(),
            decay_to_end=(log_totals[:, :, -1:] - log_totals).exp(),
            solver=inverse * beta[:, :, None],
            attention=(query @ key.mT) * decays,
        )

    def _in_chunks(self, tensor: Tensor) -> Tensor:
        """Gather [tokens, heads, ...] into [chunks, heads, chunk_size, ...], in full precision."""
        gathered = tensor.index_select(0, self.tokens.flatten()).unflatten(0, tuple(self.tokens.shape))
        return gathered.transpose(1, 2).contiguous().to(full_precision(tensor.dtype))


def _run_chunks(chunks: _Chunks, states: Tensor) -> tuple[Tensor, Tensor]:
    """Run one chunk from each of `states`. Returns the outputs, in the shape of the values, and the new states."""
    errors = torch.addcmul(chunks.value, chunks.decay_from_start, chunks.key @ states, value=-1)
    writes = chunks.solver @ errors
    outputs = torch.addcmul(chunks.attention @ writes, chunks.decay_from_start, chunks.query @ states)
    written = chunks.key.mT @ (chunks.decay_to_end * writes)
    return outputs, torch.addcmul(written, chunks.decay_from_start[:, :, -1:], states)


def plan(segments: Sequence[range], device: torch.device) -> ChunkedScan:
    """Cut segments into chunks, and order those by the step in which they run."""
    starts = np.array([segment.start for segment in segments])
    lengths = np.array([len(segment) for segment in segments])
    chunk_size = next((size for size in CHUNK_SIZES if size >= fmean(lengths)), CHUNK_SIZES[-1])
    order = np.argsort(-lengths, kind="stable")

    # Step n has a chunk of each segment that is longer than n chunks.
    step_starts = np.arange(0, lengths.max(), chunk_size)
    has_chunk = step_starts[:, None] < lengths[order]  # [steps, segments]
    steps, ranks = has_chunk.nonzero()
    owners = order[ranks][:, None]  # [chunks, 1]: each chunk's segment
    offsets = step_starts[steps][:, None] + np.arange(chunk_size)  # [chunks, chunk_size], within the segment
    is_real = offsets < lengths[owners]
    # Padding repeats its own segment's last token, so that not even a NaN can cross from one row to another.
    tokens = starts[owners] + np.minimum(offsets, lengths[owners] - 1)

    output_starts = np.cumsum(lengths) - lengths
    output_places = np.empty(lengths.sum(), np.int64)
    output_places[(output_starts[owners] + offsets)[is_real]] = np.flatnonzero(is_real)
    return ChunkedScan(
        tokens=to_device(tokens, device),
        is_real=to_device(is_real[:, None], device, bool),
        chunks_per_step=has_chunk.sum(1).tolist(),
        segment_order=to_device(order, device),
        segment_ranks=to_device(order.argsort(), device),
        output_places=to_device(output_places, device),
    )
