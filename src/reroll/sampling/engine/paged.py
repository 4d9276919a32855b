"""Continuous batching over a paged cache: a row that stops leaves the batch, and waiting rows take its place.

The `Scheduler` says which rows run, and the `ModelRunner` runs them. `generate` shows the loop. Within
`open_turns` the caller runs that loop, and may `resume` a row that has stopped with more tokens, at once or later.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from reroll.images.tokens import has_images
from reroll.kernels import pytorch
from reroll.kernels.kv_cache import PAGE_SIZE, pages_for
from reroll.models.memory.footprint import cache_budget, logit_bytes
from reroll.models.vision.packed import position_shift
from reroll.sampling.engine.graphs import MAX_ROWS
from reroll.sampling.engine.hybrid_scheduler import HybridTurnScheduler
from reroll.sampling.engine.model_runner import Draws, ModelRunner, Room
from reroll.sampling.engine.scheduler import Admission, GroupScheduler, Scheduler, TurnScheduler
from reroll.sampling.interface import Request
from reroll.sampling.rows import DecodeRow, new_rows
from reroll.sampling.stopping import StopCriteria

# `extend` reads a row's whole cache for every token. `prefill_rest` has a much faster attention, but spends it on the
# cached tokens too. On a CPU they take about the same time where this share of a row is unread.
_MOST_EXTENDED_SHARE = 1 / 6
# On a CPU, pages are faster if they get their memory at once. Past this limit, most of them might never be used.
_MOST_TOKENS_SET_ASIDE = 1024

Pass = Callable[[Sequence[DecodeRow]], Draws]


class PagedDecoder:
    """The fast `Decoder`. Within `open_turns` it is also the `Turns` that the caller steps."""

    scheduler: Scheduler  # Each call of `generate` or `open_turns` makes a new one.

    def __init__(self, runner: ModelRunner, criteria: StopCriteria, cache_bytes: int | None = None) -> None:
        self._runner = runner
        self._criteria = criteria
        self._cache_bytes = cache_bytes
        self._max_new_tokens = criteria.max_new_tokens
        self._room = Room(pages=0)

    @property
    def has_work(self) -> bool:
        """Whether any row is waiting or running. Paused rows do not count."""
        return bool(self.scheduler.waiting or self.scheduler.running)

    def generate(self, requests: Sequence[Request]) -> list[list[DecodeRow]]:
        """Draw each request's rows until they stop."""
        on_demand = self._max_new_tokens > _MOST_TOKENS_SET_ASIDE
        with self._loaded(requests, on_demand, slots_per_row=1) as max_rows:
            self.scheduler = GroupScheduler(
                self._room.pages, max_rows, self._max_new_tokens, self._room.slots
            )
            groups = [self.add(request) for request in requests]
            while self.has_work:
                for row in self.step():
                    self.release(row)
        return groups

    @contextmanager
    def open_turns(self, requests: Sequence[Request]) -> Iterator[Self]:
        """Open a session for episodes of several turns, in which the caller adds, steps and resumes rows.

        The session has a prefix cache, so tokens that one row has run through the model are not run again for another.

        `requests` only size the cache. Other requests may be added, if none is longer than the longest of these.
        """
        # The second slot is for a state that was saved: a prompt's, or that of an agent's last request.
        with self._loaded(requests, on_demand=True, slots_per_row=2) as max_rows:
            kind = HybridTurnScheduler if self._runner.states else TurnScheduler
            self.scheduler = kind(self._room.pages, max_rows, self._room.slots)
            yield self

    def set_greedy(self, is_greedy: bool) -> None:
        self._runner.is_greedy = is_greedy

    def add(self, request: Request) -> list[DecodeRow]:
        """Queue a request's rows, and return them."""
        new_tokens = request.limit_within(self._max_new_tokens)
        if self._pages_of_row(len(request.prompt) + new_tokens) > self._room.pages:
            raise ValueError("This request is longer than any that the cache was opened for.")
        rows = new_rows(request, self._max_new_tokens)
        self.scheduler.add(rows)
        return rows

    def step(self) -> list[DecodeRow]:
        """Draw more tokens, and return the rows that stopped. Each is paused until it is released or resumed."""
        admission = self.scheduler.admit()
        if admission.rows:
            stopped = self._start(admission)
        else:
            stopped = self._decode_running()
        return self.scheduler.pause(stopped)

    def resume(self, row: DecodeRow, tokens: Sequence[int]) -> None:
        """Give a paused row more tokens, and let it draw on from its cache."""
        row.give(tokens)
        self.scheduler.resume(row)

    def release(self, row: DecodeRow) -> None:
        """Free the cache of a row that will draw no more. One that is waiting or running is cancelled."""
        self.scheduler.release(row)

    @contextmanager
    def _loaded(self, requests: Sequence[Request], on_demand: bool, slots_per_row: int) -> Iterator[int]:
        """Within this, the runner has a cache of the size `self._room`. It yields the most rows that may run at once.

        The cache holds as much of `requests` as the budget allows, and the longest row in any case.
        """
        budget = cache_budget(self._runner.runtime.module, self._cache_bytes)
        max_rows = self._most_rows(budget)
        rows = sum(request.count for request in requests)
        wanted_pages = sum(self._pages_of_group(request) for request in requests)
        wanted = self._within_budget(wanted_pages, slots_per_row * min(rows, MAX_ROWS), budget)

        longest_prompt = max(len(request.prompt) for request in requests)
        least_pages = self._pages_of_row(longest_prompt + self._max_new_tokens)
        with self._runner.loaded(wanted, least_pages, min(rows, max_rows), on_demand) as self._room:
            yield max_rows

    def _within_budget(self, pages: int, slots: int, budget: int) -> Room:
        """Cut the wanted pages and slots down to `budget` bytes. Where both want more, the slots get half."""
        runtime = self._runner.runtime
        page_bytes = self._runner.cache.spec.page_bytes(runtime.compute_dtype)
        if runtime.findings.states is None:
            return Room(min(pages, budget // page_bytes))

        slot_bytes = runtime.findings.states.slot_bytes(runtime.compute_dtype)
        bytes_for_slots = max(budget // 2, budget - pages * page_bytes)
        slots = max(1, min(slots, bytes_for_slots // slot_bytes))
        return Room(min(pages, (budget - slots * slot_bytes) // page_bytes), slots)

    def _start(self, admission: Admission) -> list[DecodeRow]:
        """Run the admitted rows' tokens that are not in the cache yet, and draw one more. Returns rows that stopped."""
        if admission.copies:
            self._runner.copy_pages(admission.copies)
        if admission.state_copies:
            self._runner.copy_states(admission.state_copies)

        rows_by_pass: dict[Pass, list[DecodeRow]] = {}
        tower = self._runner.runtime.tower
        for row in admission.rows:
            if tower:
                row.position_shift = position_shift(tower, row.tokens(0, len(row)))
            rows_by_pass.setdefault(self._cheapest_pass(row), []).append(row)
        stopped = []
        for run_pass, rows in rows_by_pass.items():
            stopped += self._append(rows, run_pass(rows))
        self.scheduler.note_read(admission.rows)
        return stopped

    def _cheapest_pass(self, row: DecodeRow) -> Pass:
        """Choose the runner's pass that reads the rest of this row in the least time."""
        if not row.cached:
            return self._runner.prefill
        unread_share = (len(row) - row.cached) / len(row)
        if unread_share < _MOST_EXTENDED_SHARE and not has_images(row.tokens(row.cached, len(row))):
            return self._runner.extend
        return self._runner.prefill_rest

    def _decode_running(self) -> list[DecodeRow]:
        """Draw a few tokens for every running row. Returns the rows that stopped."""
        shortest = min(len(row.ids) for row in self.scheduler.running)
        steps = min(self._runner.decode_steps, self._max_new_tokens - shortest)
        self.scheduler.reserve(steps)  # This may evict some of the running rows.
        rows = self.scheduler.running
        if self._runner.states and steps > 1:
            self._runner.states.halt_at(self._criteria.halting_tokens(rows))
        return self._append(rows, self._runner.decode(rows, steps))

    def _append(self, rows: list[DecodeRow], draws: Draws) -> list[DecodeRow]:
        """Add to each row the tokens that it drew. Returns the rows that stopped."""
        stopped = []
        for row, tokens, logp in zip(rows, draws.tokens, draws.logp, strict=True):
            length_with_all = len(row) + len(tokens)
            has_stopped = self._criteria.append(row, tokens, logp)
            if has_stopped:
                stopped.append(row)
            row.cached = len(row) - 1  # Its last token has been drawn, but not yet run.
            if self._runner.states and len(row) < length_with_all:
                self.scheduler.drop_state(row)  # The device did not halt it where it stopped.
        return stopped

    def _pages_of_row(self, length: int) -> int:
        """The pages that a row of `length` tokens takes, with the steps that may run past its end."""
        surplus = self._runner.decode_steps - 1
        return pages_for(length + surplus)

    def _pages_of_group(self, request: Request) -> int:
        """The pages that all rows of a request take at their longest. They share their prompt's whole pages."""
        shared = len(request.prompt) // PAGE_SIZE
        per_row = self._pages_of_row(len(request.prompt) + self._max_new_tokens)
        return shared + request.count * (per_row - shared)

    def _most_rows(self, budget: int) -> int:
        """The most rows that may run at once, given that the cache may take `budget` bytes."""
        runtime = self._runner.runtime
        if runtime.kernels.draw is not pytorch.KERNELS.draw:
            return MAX_ROWS
        # PyTorch's draw holds every row's logits, which should take no more than the cache.
        fitting = budget // logit_bytes(runtime.source.vocab_size)
        return min(max(1, fitting), MAX_ROWS)
