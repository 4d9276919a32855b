"""Running the model on rows that have their pages in the cache.

There are four passes. Each fills the cache, draws for its rows, and returns what it drew:

- `prefill` is for rows that have nothing in the cache.
- `extend` is for rows that have a few tokens beyond those in the cache, and `prefill_rest` for rows that have many.
- `decode` is for rows that are running.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reroll.kernels.interface import GREEDY, Attention, Distribution, LayerKernel, Spans, positions_of
from reroll.kernels.kv_cache import PAGE_SIZE, KVCache, pages_for, slots_at
from reroll.kernels.tensors import to_device
from reroll.models.forward.decode_weights import DecodeWeights
from reroll.models.forward.layers import run_backbone
from reroll.models.forward.runtime import Runtime
from reroll.models.vision.packed import PackedImages
from reroll.sampling.engine.batches import (
    pack_rows,
    page_table,
    prefill_batches,
    unread_tokens,
    whole_row_batches,
)
from reroll.sampling.engine.graphs import MAX_ROWS, DecodeBatch, DecodeGraphs, run_eagerly
from reroll.sampling.engine.prefix_cache import CacheCopy
from reroll.sampling.engine.row_states import RowStates
from reroll.sampling.rows import MAX_DECODE_STEPS, DecodeRow

_CONTEXT_WHERE_UNSTATED = 2**18
# The most tokens in one pass of `extend`. Each reads its row's whole cache, as a decode step does.
_EXTENDED_TOKENS = 256


class Draws(NamedTuple):
    """What a pass drew for each of its rows."""

    tokens: list[list[int]]
    logp: list[list[float]]


class Room(NamedTuple):
    """The size of a cache."""

    pages: int
    slots: int = 0  # of recurrent state


class ModelRunner:
    """Runs the model's passes over the cache. It and its CUDA graphs outlive a round, but the cache does not."""

    def __init__(self, runtime: Runtime, distribution: Distribution, prefill_tokens: int) -> None:
        findings = runtime.findings
        assert findings.paged_cache is not None
        self.runtime = runtime
        self.distribution = distribution
        self.is_greedy = False  # While this is set, the likeliest token is taken in place of a draw.
        self.cache = KVCache(findings.paged_cache, runtime.device, runtime.compute_dtype)
        self.states = RowStates(runtime, findings.states) if findings.states else None
        self.weights = DecodeWeights(runtime)
        self._prefill_tokens = prefill_tokens
        self._context = findings.context or _CONTEXT_WHERE_UNSTATED
        self._upload = partial(to_device, device=runtime.device)
        self._graphs: DecodeGraphs | None = None

    @property
    def decode_steps(self) -> int:
        """The number of tokens that are drawn before the host reads them from the device.

        A row that stops sooner runs on, and its surplus is dropped.
        """
        return 1 if self._is_eager_cpu else MAX_DECODE_STEPS

    def use_graphs(self, graphs: bool, compiled: bool = False) -> None:
        """Turn CUDA graphs on or off for decode steps. With `compiled`, the graphs hold compiled layers."""
        self._graphs = None
        if graphs:
            # A graph always draws from `distribution`. It leaves its hidden states here, for a greedy choice.
            head_weight = self.weights.head.weight
            self._graph_states = head_weight.new_empty(MAX_ROWS, head_weight.shape[1])
            step = partial(self.decode_step, compiled=compiled)
            max_pages = pages_for(self._context + MAX_DECODE_STEPS)
            self._graphs = DecodeGraphs(step, max_pages, self.runtime.device)

    @contextmanager
    def loaded(self, wanted: Room, least_pages: int, rows: int, on_demand: bool = False) -> Iterator[Room]:
        """Within this, there is a cache, and the policy's present weights are laid out for about `rows` rows.

        It yields the cache's size, which is `wanted` if memory allows, and has at least `least_pages`.
        With `on_demand`, pages on a CPU take memory only once they are used.
        """
        try:
            allocated = self._allocate_what_fits(wanted, least_pages, on_demand)
            with self.weights.in_use(rows):
                if self._graphs:
                    with self._inference():
                        self._graphs.capture(self.weights.addresses())
                yield allocated
        finally:
            self._free()

    def prefill(self, rows: Sequence[DecodeRow]) -> Draws:
        """Run rows that have nothing in the cache, and draw one token for each.

        A prompt runs once for the neighbouring rows that share it.
        """
        with self._inference():
            last_states = [self._prefill(batch) for batch in prefill_batches(rows, self._prefill_tokens)]
            return self._draw_one(rows, torch.cat(last_states))

    def extend(self, rows: Sequence[DecodeRow]) -> Draws:
        """Run the text of each row that is not in the cache yet as decode rows, and draw one token for each row."""
        unread = unread_tokens(rows)
        shifts = np.array([row.position_shift for row in rows])[unread.rows]
        table = page_table(rows)
        with self._inference():
            states = []
            for start in range(0, len(unread.ids), _EXTENDED_TOKENS):
                part = slice(start, start + _EXTENDED_TOKENS)
                positions = unread.positions[part]
                # A long row in another part must not pad this one.
                seen_pages = pages_for(positions.max() + 1)
                part_table = table[unread.rows[part], :seen_pages]
                attentions = self._over_cache(positions, part_table)
                kernels = self._with_resumed_states(attentions, rows, unread.rows[part])
                states.append(self._run(unread.ids[part], positions + shifts[part], kernels))
            last_states = torch.cat(states)[self._upload(unread.last_places)]
            return self._draw_one(rows, last_states)

    def prefill_rest(self, rows: Sequence[DecodeRow]) -> Draws:
        """Run each row's tokens that are not in the cache yet with a prefill's attention, and draw one more."""
        with self._inference():
            batches = whole_row_batches(rows, self._prefill_tokens)
            last_states = [self._prefill_rest(batch) for batch in batches]
            return self._draw_one(rows, torch.cat(last_states))

    def copy_pages(self, copies: Sequence[CacheCopy]) -> None:
        """Copy the keys and values of each copy's source page to its target page, in every layer."""
        self.cache.copy_pages(*self._sources_and_targets(copies))

    def copy_states(self, copies: Sequence[CacheCopy]) -> None:
        """Copy the recurrent state in each copy's source slot to its target slot, in every layer."""
        assert self.states is not None
        self.states.cache.copy_slots(*self._sources_and_targets(copies))

    def decode(self, rows: Sequence[DecodeRow], steps: int) -> Draws:
        """Draw `steps` more tokens for every row, and only then read them from the device.

        A row whose recurrent state has halted gets fewer.
        """
        with self._inference():
            batch = DecodeBatch.of(
                tokens=self._upload([row.ids[-1] for row in rows]),
                positions=self._upload([row.cached for row in rows]),
                table=self._upload(page_table(rows), dtype=np.int32),
                slots=self._upload([row.slot for row in rows]),
                room=self._upload([row.turn_room for row in rows]),
                uniforms=self._uniforms(rows, steps),
                shifts=self._upload([row.position_shift for row in rows]),
            )
            if self._graphs:
                after_step = self._redraw_greedily if self.is_greedy else None
                done = self._graphs(batch, after_step)
            else:
                done = run_eagerly(self.decode_step, batch)
            draws = Draws(done.drawn.tolist(), done.logp.tolist())

        if self.states:
            for row, tokens in zip(rows, draws.tokens, strict=True):
                del tokens[self.states.drawn_before_halt(row, tokens) :]
        return draws

    def decode_step(self, batch: DecodeBatch, compiled: bool = False) -> None:
        """Draw one token for every row, write it into `batch`, and move the batch on by one position.

        Nothing here waits for the device, so a CUDA graph can hold it.
        """
        attentions = self.runtime.kernels.paged_attention(self.cache, batch.table, batch.positions)
        kernels = self.states.for_decode_step(attentions, batch) if self.states else attentions
        positions = batch.positions.clamp(max=self._context - 1)  # Surplus steps may pass the end.
        if self.runtime.tower:
            positions = positions + batch.shifts
        hidden = run_backbone(self.runtime.module, batch.tokens, positions, kernels, compiled)

        uniforms = batch.uniforms.index_select(1, batch.step)[:, 0]
        if self._graphs:
            # A graph always samples. A greedy choice is made after its replay, from these states.
            self._graph_states[: len(hidden)].copy_(hidden)
        tokens, logp = self.draw(hidden, uniforms, greedily=self.is_greedy and not self._graphs)

        batch.drawn.index_copy_(1, batch.step, tokens[:, None])
        batch.logp.index_copy_(1, batch.step, logp[:, None].float())
        batch.tokens.copy_(tokens)
        batch.positions.add_(1)
        batch.step.add_(1)

    def draw(self, hidden: Tensor, uniforms: Tensor, greedily: bool = False) -> tuple[Tensor, Tensor]:
        """The token that follows each hidden state, given its two random numbers, and that token's log-prob."""
        runtime = self.runtime
        distribution = GREEDY if greedily else self.distribution
        return runtime.kernels.draw(
            hidden, self.weights.head, uniforms, distribution, runtime.findings.transform
        )

    def _redraw_greedily(self, batch: DecodeBatch) -> None:
        """Put each row's likeliest token in place of the one that a graph has just drawn for it.

        Greedy decoding thus needs no graphs of its own, and still never waits for the device.
        """
        hidden = self._graph_states[: len(batch.tokens)]
        tokens, logp = self.draw(hidden, batch.uniforms[:, 0], greedily=True)
        last_step = batch.step - 1
        batch.drawn.index_copy_(1, last_step, tokens[:, None])
        batch.logp.index_copy_(1, last_step, logp[:, None].float())
        batch.tokens.copy_(tokens)

    @property
    def _is_eager_cpu(self) -> bool:
        """Whether decode steps run on a CPU as plain calls, with no fixed shapes."""
        return self.runtime.device.type == "cpu" and not self._graphs

    def _draw_one(self, rows: Sequence[DecodeRow], hidden: Tensor) -> Draws:
        """Draw one token for each row from its last hidden state, and bring the result to the host."""
        uniforms = self._uniforms(rows, steps=1)[:, 0]
        tokens, logp = self.draw(hidden, uniforms, greedily=self.is_greedy)
        return Draws(tokens[:, None].tolist(), logp[:, None].tolist())

    def _allocate_what_fits(self, wanted: Room, least_pages: int, on_demand: bool) -> Room:
        """Allocate the `wanted` cache, or a smaller one down to `least_pages` and one slot. Returns its size.

        Memory that counts as free may be in pieces that are too small, so each failure is retried with a quarter less.
        """
        least = Room(least_pages, slots=min(wanted.slots, 1))
        room = Room(max(wanted.pages, least.pages), wanted.slots)
        while room != least:
            with suppress(torch.OutOfMemoryError):
                return self._allocate(room, on_demand)
            room = Room(max(room.pages * 3 // 4, least.pages), max(room.slots * 3 // 4, least.slots))
        return self._allocate(least, on_demand)

    def _allocate(self, room: Room, on_demand: bool) -> Room:
        self._free()  # An attempt that failed may have left a part behind.
        self.cache.allocate(room.pages, on_demand)
        if self.states:
            self.states.cache.allocate(room.slots)
        return room

    def _free(self) -> None:
        self.cache.free()
        if self.states:
            self.states.cache.free()

    def _sources_and_targets(self, copies: Sequence[CacheCopy]) -> tuple[Tensor, Tensor]:
        return self._upload([copy.source for copy in copies]), self._upload([copy.target for copy in copies])

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Within this, the model runs in its precision and without gradients."""
        # Inference mode saves time on a CPU. CUDA graphs would keep its tensors, which nothing else may change.
        without_gradients = torch.inference_mode() if self._is_eager_cpu else torch.no_grad()
        # A graph would also go on reading a cast that autocast had cached, after that is freed.
        with without_gradients, self.runtime.autocast(cache=False):
            yield

    def _uniforms(self, rows: Sequence[DecodeRow], steps: int) -> Tensor:
        """Each row's random numbers for its next `steps` tokens, [rows, steps, 2]."""
        ahead = [row.uniforms.of_tokens(len(row.ids), steps) for row in rows]
        return self._upload(ahead, dtype=np.float32)

    def _prefill(self, rows: list[DecodeRow]) -> Tensor:
        """Run rows as one packed sequence, and store their keys and values. Returns each row's last hidden state."""
        packed = pack_rows(rows)
        positions = positions_of(packed.spans)
        slots = self._slots(rows, positions[packed.stored], packed.stored_counts)

        images = PackedImages.of(self.runtime.tower, packed.ids, packed.spans, self.runtime.device)
        attentions = self._packed_attention(packed.spans, images)
        storing = self._storing(attentions, slots, places=self._upload(packed.stored))
        kernels = self.states.for_prefill(storing, packed.spans, rows) if self.states else storing
        hidden = self._run(packed.ids, positions, kernels, images)
        return hidden[self._upload(packed.last_places)]

    def _prefill_rest(self, rows: list[DecodeRow]) -> Tensor:
        """Run the rows' unread tokens, and store their keys and values. Returns each row's last hidden state.

        Attention alone sees the whole rows, laid end to end: it reads all their keys from the cache.
        """
        lengths = [len(row) for row in rows]
        starts = np.cumsum([0, *lengths])
        row_ranges = [range(start, stop) for start, stop in pairwise(starts.tolist())]
        spans = [Spans(prompt=row_range, completions=[]) for row_range in row_ranges]
        pages, offsets = self._slots(rows, positions_of(spans), counts=lengths)

        # Only the unread tokens go through the layers. `places` says where they lie among all the packed tokens.
        unread = unread_tokens(rows)
        unread_places = starts[unread.rows] + unread.positions
        places = self._upload(unread_places)
        ids = [token for row in rows for token in row.tokens(0, len(row))] if self.runtime.tower else []
        images = PackedImages.of(self.runtime.tower, ids, spans, self.runtime.device, read=unread_places)
        attentions = self._packed_attention(spans, images)
        over_whole_rows = self._over_whole_rows(attentions, (pages, offsets), places)
        storing = self._storing(over_whole_rows, slots=(pages[places], offsets[places]))

        kernels = self._with_resumed_states(storing, rows, unread.rows)
        hidden = self._run(unread.ids, unread.positions, kernels, images)
        return hidden[self._upload(unread.last_places)]

    def _packed_attention(self, spans: list[Spans], images: PackedImages | None) -> Iterable[Attention]:
        """Plan each layer's attention over whole rows that are laid end to end."""
        attentions = self.runtime.kernels.packed_attention(spans, self.runtime.device)
        return images.attending(attentions) if images else attentions

    def _slots(
        self, rows: list[DecodeRow], positions: np.ndarray, counts: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Find the page of the cache, and the offset in it, for tokens at these positions in their rows.

        The positions come row after row, and `counts` says how many of them each row has.
        """
        row_indices = np.repeat(np.arange(len(rows)), counts)
        table_columns, offsets = np.divmod(positions, PAGE_SIZE)
        pages = page_table(rows)[row_indices, table_columns]
        return self._upload(pages), self._upload(offsets)

    def _over_whole_rows(
        self, attentions: Iterable[Attention], slots: tuple[Tensor, Tensor], places: Tensor
    ) -> Iterator[Attention]:
        """Wrap each layer's packed attention, so that it takes the queries of only some of the packed tokens.

        `places` says which tokens those are. The keys and values of all tokens are read from the cache at `slots`.
        """

        def attend(
            layer: int, attention: Attention, query: Tensor, key: Tensor, value: Tensor, *settings: Any
        ) -> Tensor:
            cached_keys, cached_values = self.cache.views(layer)
            all_keys = cached_keys[slots]
            all_values = cached_values[slots]
            all_queries = query.new_zeros(len(all_keys), *query.shape[1:])  # Outputs of zeros are dropped.
            all_queries[places] = query
            return attention(all_queries, all_keys, all_values, *settings)[places]

        return (partial(attend, layer, attention) for layer, attention in enumerate(attentions))

    def _over_cache(self, positions: np.ndarray, table: np.ndarray) -> Iterator[Attention]:
        """Return each layer's attention for tokens that each run as a row of a decode step, over a line of `table`."""
        device_table = self._upload(table, dtype=np.int32)
        device_positions = self._upload(positions)
        attentions = self.runtime.kernels.paged_attention(self.cache, device_table, device_positions)
        # All keys are stored first, since a token attends to those before it in this very pass.
        return self._storing(attentions, slots_at(device_table, device_positions))

    def _with_resumed_states(
        self, attentions: Iterable[Attention], rows: Sequence[DecodeRow], row_of_token: np.ndarray
    ) -> Iterable[LayerKernel]:
        """Add the kernels of any recurrent layers, for tokens that go on from their rows' states."""
        if not self.states:
            return attentions
        indices, counts = np.unique(row_of_token, return_counts=True)
        return self.states.for_rest(attentions, counts.tolist(), [rows[index] for index in indices])

    def _run(
        self,
        ids: list[int],
        positions: np.ndarray,
        kernels: Iterable[LayerKernel],
        images: PackedImages | None = None,
    ) -> Tensor:
        """Run tokens through the model's layers, and return their hidden states."""
        return run_backbone(
            self.runtime.module, self._upload(ids), self._upload(positions), kernels, images=images
        )

    def _storing(
        self,
        attentions: Iterable[Attention],
        slots: tuple[Tensor, Tensor],
        places: Tensor | slice = slice(None),
    ) -> Iterator[Attention]:
        """Wrap each layer's attention, so that it first copies the keys and values at `places` into the cache.

        `slots` has the page, and the offset in it, to which each of them goes.
        """

        def store_and_attend(
            layer: int, attention: Attention, query: Tensor, key: Tensor, value: Tensor, *settings: Any
        ) -> Tensor:
            self.cache.store(layer, slots, key[places], value[places])
            return attention(query, key, value, *settings)

        return (partial(store_and_attend, layer, attention) for layer, attention in enumerate(attentions))
