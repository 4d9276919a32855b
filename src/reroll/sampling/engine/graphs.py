"""Decode steps with fixed shapes and addresses, which a GPU replays as CUDA graphs."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reroll.sampling.rows import MAX_DECODE_STEPS

# These must be in rising order, since a batch is padded to the first that holds it.
BATCH_SIZES = (4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
MAX_ROWS = BATCH_SIZES[-1]


class DecodeBatch(NamedTuple):
    """All that decode steps read and write. Each step moves `tokens`, `positions` and `step` on."""

    tokens: Tensor  # [rows]: each row's last token
    positions: Tensor  # [rows]: where that token stands in its row
    shifts: Tensor  # [rows]: what the row's images add to that, for the rotary embedding
    table: Tensor  # [rows, pages]: each row's pages of the cache
    slots: Tensor  # [rows]: each row's slot of recurrent state, or 0 once it has halted
    room: Tensor  # [rows]: how many tokens each row may draw in its turn, from the first step on
    uniforms: Tensor  # [rows, steps, 2]: the random numbers for each draw
    drawn: Tensor  # output, [rows, steps]
    logp: Tensor  # output, [rows, steps]
    step: Tensor  # [1]: the number of steps that have run

    @classmethod
    def of(
        cls,
        tokens: Tensor,
        positions: Tensor,
        table: Tensor,
        slots: Tensor,
        room: Tensor,
        uniforms: Tensor,
        shifts: Tensor | None = None,
    ) -> "DecodeBatch":
        """Make a batch at its first step, with empty outputs for as many steps as `uniforms` has."""
        rows, steps, _ = uniforms.shape
        return cls(
            tokens=tokens,
            positions=positions,
            shifts=torch.zeros_like(positions) if shifts is None else shifts,
            table=table,
            slots=slots,
            room=room,
            uniforms=uniforms,
            drawn=tokens.new_empty(rows, steps),
            logp=uniforms.new_empty(rows, steps),
            step=tokens.new_zeros(1),
        )

    def first(self, rows: int) -> "DecodeBatch":
        """Return a view of the batch's first rows, which shares its memory and its count of steps."""
        return DecodeBatch(
            tokens=self.tokens[:rows],
            positions=self.positions[:rows],
            shifts=self.shifts[:rows],
            table=self.table[:rows],
            slots=self.slots[:rows],
            room=self.room[:rows],
            uniforms=self.uniforms[:rows],
            drawn=self.drawn[:rows],
            logp=self.logp[:rows],
            step=self.step,
        )


def run_eagerly(step: Callable[[DecodeBatch], None], batch: DecodeBatch) -> DecodeBatch:
    """Run all of a batch's decode steps as plain calls, with no graph, and return the batch."""
    steps = batch.uniforms.shape[1]
    for _ in range(steps):
        step(batch)
    return batch


class DecodeGraphs:
    """A graph of the decode step for each of a few batch sizes. All of them work on one static batch.

    A batch is padded to the next of those sizes. Padding rows have page 0 and slot 0, and their tokens are dropped.
    Away from CUDA the same steps are simply called, so all of this but the capture runs on any machine.
    """

    def __init__(self, step: Callable[[DecodeBatch], None], max_pages: int, device: torch.device) -> None:
        self._static = DecodeBatch.of(
            tokens=torch.zeros(MAX_ROWS, dtype=torch.int64, device=device),
            positions=torch.zeros(MAX_ROWS, dtype=torch.int64, device=device),
            table=torch.zeros(MAX_ROWS, max_pages, dtype=torch.int32, device=device),
            slots=torch.zeros(MAX_ROWS, dtype=torch.int64, device=device),
            room=torch.zeros(MAX_ROWS, dtype=torch.int64, device=device),
            uniforms=torch.zeros(MAX_ROWS, MAX_DECODE_STEPS, 2, device=device),
        )
        self._step = step
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None
        self._replays: dict[int, Callable[[], None]] = {}  # by batch size
        self._addresses: list[int] = []  # of the weights that the graphs read

    def capture(self, weight_addresses: list[int]) -> None:
        """Capture a graph for every batch size, unless the weights are still where the last capture found them.

        All are captured at once, so that no size is first met in the middle of a run.
        """
        if weight_addresses == self._addresses:
            return
        self._replays = {size: partial(self._step, self._static.first(size)) for size in BATCH_SIZES}
        if self._stream is not None:
            self._record_all(self._stream)
        self._addresses = weight_addresses

    def __call__(
        self, batch: DecodeBatch, after_step: Callable[[DecodeBatch], None] | None = None
    ) -> DecodeBatch:
        """Replay the batch's steps. `after_step` runs outside the graph, and may change what a step has drawn."""
        rows, pages = batch.table.shape
        steps = batch.uniforms.shape[1]
        padded_rows = next(size for size in BATCH_SIZES if size >= rows)

        # A graph reads only the static batch, so the inputs are copied into its first rows.
        self._clear(padded_rows)
        live = self._static.first(rows)
        live.tokens[:] = batch.tokens
        live.positions[:] = batch.positions
        live.shifts[:] = batch.shifts
        live.table[:, :pages] = batch.table
        live.slots[:] = batch.slots
        live.room[:] = batch.room
        live.uniforms[:, :steps] = batch.uniforms

        for _ in range(steps):
            self._replays[padded_rows]()
            if after_step:
                after_step(live)
        return live._replace(drawn=live.drawn[:, :steps], logp=live.logp[:, :steps])

    def _record_all(self, stream: torch.cuda.Stream) -> None:
        """Replace each batch size's plain call with the replay of a CUDA graph. The graphs share their memory."""
        # During a capture no memory can be reclaimed, and no old graph may be destroyed.
        gc.collect()
        torch.cuda.empty_cache()

        # The largest goes first, so that the smaller ones fit in its memory.
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(BATCH_SIZES):
            self._clear(size)
            self._replays[size] = _record(self._replays[size], stream, pool)

        # No other stream could use the memory that the warm-up steps took.
        torch.cuda.empty_cache()

    def _clear(self, size: int) -> None:
        """Turn the first `size` rows of the static batch into padding rows, and go back to its first step."""
        batch = self._static.first(size)
        for tensor in (batch.tokens, batch.positions, batch.shifts, batch.table, batch.slots, batch.step):
            tensor.zero_()


def _record(step: Callable[[], None], stream: torch.cuda.Stream, pool: Any) -> Callable[[], None]:
    """Capture `step` as a CUDA graph on a side stream, with memory from `pool`. Returns the call that replays it."""
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with ExitStack() as stack:
        stack.callback(torch.cuda.current_stream().wait_stream, stream)
        stack.enter_context(torch.cuda.stream(stream))
        step()  # This warm-up builds the kernels, which is not allowed during a capture.

        graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        with _refusing_waits():
            step()
    return graph.replay


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Within this, torch raises an error at any call that would wait for the GPU.

    Such a wait would leave CUDA's state damaged if it happened during a capture.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
