"""Which slot of the state cache belongs to which row, and which slots keep a state that a later row may start from.

A recurrent state sums up all the tokens before it, and cannot be wound back. So a row can use a saved state only if it
begins with exactly those tokens. They are named by their last whole page in the prefix cache, and the few after it.
"""

from collections import OrderedDict
from typing import NamedTuple

from reroll.kernels.kv_cache import PAGE_SIZE
from reroll.sampling.engine.prefix_cache import CachedPage, Match, Tokens
from reroll.sampling.rows import DecodeRow


class SavedState(NamedTuple):
    slot: int
    page: CachedPage | None  # the last whole page of its tokens, if they fill any
    tail: Tokens  # its tokens after that page
    length: int  # the number of all its tokens
    is_shared: bool  # whether several rows are expected to start from it, as from a prompt's


class StateSlots:
    """Slots 1 to `count`. One that holds a saved state counts as free, and is taken only when no other is left."""

    def __init__(self, count: int) -> None:
        self._empty = list(range(count, 0, -1))
        self._saved: OrderedDict[int, SavedState] = (
            OrderedDict()
        )  # by slot, with the first to be dropped first
        self._saved_after: dict[CachedPage | None, dict[Tokens, SavedState]] = {}  # by page, and then by tail

    @property
    def free_slots(self) -> int:
        return len(self._empty) + len(self._saved)

    def take(self, row: DecodeRow) -> None:
        """Give a row a slot, unless it has one."""
        if row.slot:
            return
        if self._empty:
            row.slot = self._empty.pop()
        else:
            row.slot, dropped = self._saved.popitem(last=False)
            tails = self._saved_after[dropped.page]
            del tails[dropped.tail]
            if not tails:
                del self._saved_after[dropped.page]

    def free(self, row: DecodeRow) -> None:
        """Take back a row's slot, if it has one, and forget its state."""
        if row.slot:
            self._empty.append(row.slot)
            row.slot = 0

    def save(self, row: DecodeRow, page: CachedPage | None, is_shared: bool) -> None:
        """Take back a row's slot, and keep its state for later rows. `page` is the last whole one that it has read."""
        tail = tuple(row.tokens(row.cached - row.cached % PAGE_SIZE, row.cached))
        tails = self._saved_after.setdefault(page, {})
        if tail in tails:
            self._saved.move_to_end(tails[tail].slot)
            self.free(row)
            return
        tails[tail] = self._saved[row.slot] = SavedState(row.slot, page, tail, row.cached, is_shared)
        row.slot = 0

    def find(self, row: DecodeRow, match: Match) -> SavedState | None:
        """Find the latest saved state within `match`, which is the beginning of `row` whose keys are cached."""
        pages = [None, *match.whole_pages]
        for index in reversed(range(len(pages))):
            tails = self._saved_after.get(pages[index])
            if not tails:
                continue
            start = index * PAGE_SIZE
            tokens = tuple(row.tokens(start, min(start + PAGE_SIZE - 1, match.length)))
            for length in reversed(range(len(tokens) + 1)):
                if tokens[:length] in tails:
                    return tails[tokens[:length]]
        return None

    def note_used(self, state: SavedState) -> None:
        """Keep a shared state for the longest. Any other is dropped first, since its episode has now gone past it."""
        self._saved.move_to_end(state.slot, last=state.is_shared)
