"""Which rows run next. Rows come in by the memory in use, and are evicted when it runs out.

A row is waiting, running or paused. An evicted row loses its pages, and keeps its tokens and its random numbers. When
it comes back its keys are computed again, and it goes on as it would have.

On a model with recurrent layers, a row also holds a slot of state for as long as it holds pages.

The two schedulers differ in how rows come in: `GroupScheduler` is for single turns, and `TurnScheduler` for episodes.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from reroll.kernels.kv_cache import PAGE_SIZE, pages_for
from reroll.sampling.engine.block_manager import BlockManager
from reroll.sampling.engine.prefix_cache import CacheCopy, Match, PrefixCache
from reroll.sampling.engine.state_slots import StateSlots
from reroll.sampling.rows import DecodeRow

HEADROOM = 128  # tokens that every running row must have room to grow by, before another comes in
_TOKENS_WORTH_WAITING = 8  # A row waits one pass if another row is about to read this many of its tokens.


class Admission(NamedTuple):
    rows: list[DecodeRow]  # They have just begun to run, and have tokens that are not in the cache yet.
    # These must be made before those tokens are read.
    copies: list[CacheCopy]
    state_copies: list[CacheCopy]


class Scheduler(ABC):
    """The queues of rows, and their eviction. The pages must hold any one row at its longest."""

    def __init__(self, blocks: BlockManager | PrefixCache, max_rows: int, slots: int) -> None:
        """`slots` is the number of slots of state, which is 0 for a model that has only attention."""
        self._blocks = blocks
        self._slots = StateSlots(slots) if slots else None
        self._max_rows = min(max_rows, slots) if slots else max_rows
        self.waiting: deque[DecodeRow] = deque()
        self.running: list[DecodeRow] = []
        self._paused: set[DecodeRow] = set()
        self._idle: dict[DecodeRow, None] = {}  # paused or resumed rows that still have pages, oldest first
        self.evictions = 0

    def add(self, rows: Sequence[DecodeRow]) -> None:
        """Queue the rows of one request."""
        self.waiting += rows

    @abstractmethod
    def admit(self) -> Admission:
        """Start as many waiting rows as fit, each with pages for the tokens that it has."""

    @abstractmethod
    def note_read(self, rows: list[DecodeRow]) -> None:
        """Take note that the tokens of these admitted rows are now in the cache."""

    def reserve(self, steps: int) -> None:
        """Give the running rows pages for `steps` decode steps. Idle rows are evicted first, and then the youngest."""
        growing = [row for row in self.running if pages_for(row.cached + steps) > len(row.pages)]
        while not self._can_grow(growing, steps):
            if self._idle:
                self._evict_oldest_idle()
            else:
                youngest = self.running.pop()
                self._evict(youngest)
                self.waiting.appendleft(youngest)
                growing = [row for row in growing if row is not youngest]
        for row in growing:
            self._blocks.grow(row, row.cached + steps)

    def pause(self, rows: list[DecodeRow]) -> list[DecodeRow]:
        """Take running rows out of the batch, and return them. They keep their pages for as long as memory allows."""
        if rows:
            self._paused.update(rows)
            self._idle |= dict.fromkeys(rows)
            self.running = [row for row in self.running if row not in self._idle]
        return rows

    def drop_state(self, row: DecodeRow) -> None:
        """Evict a row that has stopped, and whose recurrent state has run past its last token."""
        assert self._slots is not None
        self._slots.free(row)
        self._evict(row)

    def resume(self, row: DecodeRow) -> None:
        """Queue a paused row ahead of all others, since it may still hold pages."""
        self._paused.discard(row)
        self.waiting.appendleft(row)

    def release(self, row: DecodeRow) -> None:
        """Forget a row, whether it is paused, running or waiting, and take back its pages."""
        if row in self._paused:
            self._paused.remove(row)
        elif row in self.running:
            self.running.remove(row)
        elif row in self.waiting:
            self.waiting.remove(row)
        self._free(row)

    def _can_grow(self, rows: list[DecodeRow], steps: int) -> bool:
        """Whether there are enough free pages for all these rows to run `steps` more decode steps."""
        lengths = [row.cached + steps for row in rows]
        return self._blocks.missing(rows, lengths) <= self._blocks.free_pages

    def _start_next(self) -> None:
        """Move the first waiting row into the batch, with pages for the tokens that it has."""
        row = self.waiting.popleft()
        self._idle.pop(row, None)
        self._blocks.grow(row, len(row))
        if self._slots:
            self._slots.take(row)
        self.running.append(row)

    def _evict_oldest_idle(self) -> None:
        """Take the pages of the row that has held them for the longest without running."""
        oldest = next(iter(self._idle))
        self._evict(oldest)

    def _evict(self, row: DecodeRow) -> None:
        """Take the pages of a row that will need them again, and count that."""
        self._free(row)
        self.evictions += 1

    def _free(self, row: DecodeRow) -> None:
        """Take back a row's pages and its slot, after which it no longer counts as idle."""
        self._idle.pop(row, None)
        self._blocks.free(row)
        if self._slots:
            self._slots.free(row)


class GroupScheduler(Scheduler):
    """Schedules rows that are released as soon as they stop. The rows of a request share their prompt."""

    def __init__(self, pages: int, max_rows: int, max_new_tokens: int, slots: int = 0) -> None:
        super().__init__(BlockManager(pages), max_rows, slots)
        self._max_new_tokens = max_new_tokens

    def admit(self) -> Admission:
        """Start waiting rows. A group comes in whole, so that its prompt runs once, unless it cannot fit even alone."""
        already_running = len(self.running)
        reserved = self._headroom(self.running) if self.waiting else 0
        while self.waiting and len(self.running) < self._max_rows:
            group = self._next_group()
            # A group that is too large for an empty cache comes in with as many rows as fit.
            while not self.running and not self._fits(group, reserved=0):
                group.pop()
            if not self._fits(group, reserved):
                break
            for _ in group:
                self._start_next()
            reserved += self._headroom(group)
        return Admission(self.running[already_running:], copies=[], state_copies=[])

    def note_read(self, rows: list[DecodeRow]) -> None:
        """Do nothing, since no other request will look for these tokens."""

    def _next_group(self) -> list[DecodeRow]:
        """The rows at the front of the queue that share a prompt, up to a full batch."""
        prompt = self.waiting[0].prompt
        candidates = islice(self.waiting, self._max_rows)
        return list(takewhile(lambda row: row.prompt is prompt, candidates))

    def _fits(self, group: list[DecodeRow], reserved: int) -> bool:
        """Whether the batch and the cache have room for a group, if `reserved` free pages are kept for others."""
        has_places = len(self.running) + len(group) <= self._max_rows
        return has_places and reserved + self._headroom(group) <= self._blocks.free_pages

    def _headroom(self, rows: list[DecodeRow]) -> int:
        """The number of pages that these rows lack for their present tokens and for `HEADROOM` more."""
        lengths = []
        for row in rows:
            new_tokens = min(len(row.ids) + HEADROOM, self._max_new_tokens)
            lengths.append(len(row.prompt.ids) + new_tokens)
        return self._blocks.missing(rows, lengths)


class TurnScheduler(Scheduler):
    """Schedules rows that come and go at any time. Each begins with as much of its tokens as the prefix cache has.

    Of several rows with the same uncached beginning, one comes in and reads it. The others come in at the next step,
    and find it in the cache.
    """

    def __init__(self, pages: int, max_rows: int, slots: int = 0) -> None:
        self._cache = PrefixCache(pages)
        super().__init__(self._cache, max_rows, slots)

    def admit(self) -> Admission:
        """Start waiting rows in their order, but for those that do better to wait for another row's pass."""
        admission = Admission(rows=[], copies=[], state_copies=[])
        deferred: list[DecodeRow] = []
        beginnings: set[Hashable] = set()  # what the admitted rows are about to read
        reserved = 0  # free pages that are kept for the rows ahead to grow into
        if self.waiting:
            reserved = sum(self._headroom(row) for row in self.running)

        while self.waiting and len(self.running) + len(deferred) < self._max_rows:
            row = self.waiting[0]
            match = None if row.pages else self._match(row)
            beginning = self._beginning(row, match)
            if beginning is not None and beginning in beginnings:
                # Another row is about to read these very tokens, so this one finds them cached at the next step.
                deferred.append(self.waiting.popleft())
                reserved += pages_for(min(HEADROOM, row.turn_room))  # Later rows must not take its room.
            elif self._fits(row, match, reserved):
                self._admit_next(match, admission)
                beginnings.add(beginning)
                reserved += self._headroom(row)
            elif self.running:
                break  # The row waits until a running one has stopped.
            else:
                self._evict_oldest_idle()

        self.waiting.extendleft(reversed(deferred))
        return admission

    def note_read(self, rows: list[DecodeRow]) -> None:
        """Offer the tokens that these rows have just read to all later rows."""
        for row in rows:
            self._cache.remember(row)

    def _match(self, row: DecodeRow) -> Match:
        """Find the longest beginning of a row that it need not read."""
        return self._cache.match(row)

    def _beginning(self, row: DecodeRow, match: Match | None) -> Hashable | None:
        """Return a key for the first few tokens of a row that the prefix cache lacks. `match` is what the cache has.

        Rows with equal keys would compute the same tokens, so all but one can wait and then find those cached. The
        key is None where waiting gains nothing: for a row with its own pages, or with only its last token to read.
        """
        if match is None or match.length == len(row) - 1:
            return None
        last_whole_page = match.whole_pages[-1] if match.whole_pages else None
        start = len(match.whole_pages) * PAGE_SIZE
        return last_whole_page, tuple(row.tokens(start, match.length + _TOKENS_WORTH_WAITING))

    def _admit_next(self, match: Match | None, admission: Admission) -> None:
        """Start the first waiting row, and add it and any page copy that it needs to `admission`.

        `match` is the row's prefix in the cache. It is None for a resumed row, which still has its own pages.
        """
        row = self.waiting[0]
        if match is not None:
            copy = self._cache.attach(row, match)
            if copy is not None:
                admission.copies.append(copy)
        self._start_next()
        admission.rows.append(row)

    def _fits(self, row: DecodeRow, match: Match | None, reserved: int) -> bool:
        """Whether the cache has room for a row, if `reserved` free pages are kept for others."""
        shared_pages = 0 if match is None else self._cache.held_pages(match)
        return reserved + self._headroom(row) - shared_pages <= self._cache.free_pages

    def _headroom(self, row: DecodeRow) -> int:
        """The number of pages that a row lacks for its present tokens and for up to `HEADROOM` more."""
        length = len(row) + min(HEADROOM, row.turn_room)
        return max(0, pages_for(length) - len(row.pages))
