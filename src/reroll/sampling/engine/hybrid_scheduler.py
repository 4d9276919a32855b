"""Episodes on a model with recurrent layers, where a row can skip only those tokens after which a state was saved.

A row that is released or evicted leaves its state behind, so an agent's next request goes on from its last one. For
rows to share a prompt, a *reader* runs that prompt but for its last token, and leaves its state to them.
"""

from collections.abc import Hashable, Sequence

from reroll.images.tokens import has_images
from reroll.sampling.engine.prefix_cache import CacheCopy, Match, Tokens
from reroll.sampling.engine.scheduler import Admission, TurnScheduler
from reroll.sampling.engine.state_slots import StateSlots
from reroll.sampling.interface import Request
from reroll.sampling.rows import DecodeRow, new_rows


class HybridTurnScheduler(TurnScheduler):
    """A `TurnScheduler` whose rows also need a slot of state."""

    _slots: StateSlots

    def __init__(self, pages: int, max_rows: int, slots: int) -> None:
        super().__init__(pages, max_rows, slots)
        self._readers: dict[Tokens, DecodeRow] = {}  # those that have yet to run, by their tokens

    def add(self, rows: Sequence[DecodeRow]) -> None:
        """Queue a request's rows, behind a reader of their prompt if other rows are likely to share it."""
        beginning = rows[0].prompt.ids[:-1]
        known_tokens = self._match(rows[0]).length
        # An agent's episodes send their first requests one by one, so a prompt that is all new counts as shared.
        is_shared = len(rows) > 1 or not known_tokens
        needs_reader = is_shared and known_tokens < len(beginning) and tuple(beginning) not in self._readers
        would_cut_image = has_images(rows[0].prompt.ids[-1:])
        if needs_reader and not would_cut_image:
            (reader,) = new_rows(Request(beginning, count=1, seed=0), max_new_tokens=1)
            self._readers[tuple(beginning)] = reader
            super().add([reader])
        super().add(rows)

    def pause(self, rows: list[DecodeRow]) -> list[DecodeRow]:
        """Take running rows out of the batch, and return those that are not readers. A reader has done its work."""
        requested = []
        for row in super().pause(rows):
            if self._is_reader(row):
                self.release(row)
                del self._readers[tuple(row.prompt.ids)]
            else:
                requested.append(row)
        return requested

    def _is_reader(self, row: DecodeRow) -> bool:
        return bool(self._readers) and self._readers.get(tuple(row.prompt.ids)) is row

    def _match(self, row: DecodeRow) -> Match:
        """Find the longest beginning of a row for which the cache has both the keys and a state."""
        match = self._cache.match(row)
        state = self._slots.find(row, match)
        return match.cut_to(state.length if state else 0)

    def _beginning(self, row: DecodeRow, match: Match | None) -> Hashable | None:
        """Return the reader that this row is or waits for, if any. No other row's pass would leave it a state."""
        if self._is_reader(row):
            return row
        if match is None or not self._readers:
            return None
        return self._readers.get(tuple(row.tokens(0, len(row) - 1)))

    def _fits(self, row: DecodeRow, match: Match | None, reserved: int) -> bool:
        has_slot = bool(row.slot or self._slots.free_slots)
        return has_slot and super()._fits(row, match, reserved)

    def _admit_next(self, match: Match | None, admission: Admission) -> None:
        """Start the first waiting row, and add to `admission` the copy of the state that it starts from, if any."""
        row = self.waiting[0]
        state = None if match is None else self._slots.find(row, match)
        if state:
            self._slots.note_used(state)
        super()._admit_next(match, admission)
        if state:
            admission.state_copies.append(CacheCopy(state.slot, target=row.slot))

    def _free(self, row: DecodeRow) -> None:
        """Take back a row's pages and its slot, and keep its state for as long as no other row needs that slot."""
        if row.slot:
            self._cache.remember(row)
            self._slots.save(row, self._cache.last_whole_page(row), is_shared=self._is_reader(row))
        super()._free(row)
