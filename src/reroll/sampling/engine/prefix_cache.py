"""A cache of prefixes, so that tokens which the model has read once are not read again.

The pages whose tokens are known form a tree. A page is found among the children of the page before it, by the hash of
its tokens, so its key stands for all the tokens from the start. Tokens are also compared, so a collision does no harm.

    root - [system prompt, 1/2] - [system prompt, 2/2] - [question A] - [answer, partly filled]
                                                       \\ [question B]

Rows share the whole pages that they begin with, and never write to those. Where a row agrees with only a part of a
page, it gets a copy of that page and writes on from there. A page that no row holds stays in the tree until its memory
is needed, and the least recently used goes first.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from reroll.kernels.kv_cache import PAGE_SIZE, pages_for
from reroll.sampling.rows import DecodeRow

Tokens = tuple[int, ...]


@dataclass(eq=False, slots=True)
class CachedPage:
    """A page in the tree, which has the keys and values of `tokens`. Only a whole page has children."""

    number: int
    tokens: Tokens
    parent: "CachedPage | None"
    children: dict[Tokens, "CachedPage"] = field(default_factory=dict)
    sorted_keys: list[Tokens] = field(default_factory=list)  # the keys of `children`

    @property
    def is_whole(self) -> bool:
        return len(self.tokens) == PAGE_SIZE

    def closest_child(self, tokens: Tokens) -> tuple["CachedPage | None", int]:
        """Find the child whose tokens agree with `tokens` for the longest. Returns it, or None, and that length."""
        # In sorted order, the longest common beginning is with one of the two neighbours.
        index = bisect_left(self.sorted_keys, tokens)
        neighbours = self.sorted_keys[max(0, index - 1) : index + 1]
        closest = None
        most_tokens = 0
        for key in neighbours:
            common_tokens = _common_length(key, tokens)
            if common_tokens > most_tokens:
                closest = self.children[key]
                most_tokens = common_tokens
        return closest, most_tokens


class Match(NamedTuple):
    """The longest beginning of a row that is in the cache."""

    whole_pages: list[CachedPage]
    partial_page: CachedPage | None  # a further page, of which the row can use the first tokens
    length: int  # in tokens

    def cut_to(self, length: int) -> "Match":
        """Return the match of only the first `length` of these tokens."""
        whole_count, rest = divmod(length, PAGE_SIZE)
        next_page = [*self.whole_pages, self.partial_page][whole_count]
        return Match(self.whole_pages[:whole_count], next_page if rest else None, length)


class CacheCopy(NamedTuple):
    """A copy to be made from one page to another, or from one slot of state to another."""

    source: int
    target: int


class PrefixCache:
    """Says which pages belong to which row, as `BlockManager` does, and lets rows share any common beginning."""

    def __init__(self, pages: int) -> None:
        self._total_pages = pages
        self._root = CachedPage(number=0, tokens=(), parent=None)
        self._tree: dict[int, CachedPage] = {}  # by page number
        self._holders: Counter[int] = Counter()  # each page's reference count: the rows that use it
        # The pages of the tree that no row holds, least recently used first. A child comes before its parent.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._emptied: list[int] = []  # pages that have been used, and now hold nothing of worth
        self._highest_used = 0  # No page above this has been touched.

    @property
    def free_pages(self) -> int:
        """The number of pages that no row holds, whether or not they are in the tree."""
        return self._total_pages - len(self._holders)

    def match(self, row: DecodeRow) -> Match:
        """Find the longest cached beginning of a row. It never has the last token, whose output the draw needs."""
        tokens = row.tokens(0, len(row) - 1)
        whole_pages = []
        parent = self._root
        length = 0
        while True:
            page_tokens = tuple(tokens[length : length + PAGE_SIZE])
            page = parent.children.get(page_tokens)
            if page is None or not page.is_whole:
                break
            whole_pages.append(page)
            parent = page
            length += PAGE_SIZE

        partial_page, common_tokens = parent.closest_child(page_tokens)
        return Match(whole_pages, partial_page, length + common_tokens)

    def held_pages(self, match: Match) -> int:
        """How many of a match's whole pages some row holds already, so that sharing them takes no free page."""
        return sum(page.number in self._holders for page in match.whole_pages)

    def attach(self, row: DecodeRow, match: Match) -> CacheCopy | None:
        """Give a new row the cached pages that hold its first tokens.

        Whole pages are shared. A page that matches only in part must usually be copied, since the row will write in
        it, and then that copy is returned. The caller must make it before the model's next pass, because its source
        page may be evicted and given to another row meanwhile.
        """
        row.pages = [self._retain_page(page.number) for page in match.whole_pages]
        row.cached = match.length
        source = match.partial_page
        if source is None:
            return None

        is_unheld = source.number in self._evictable
        if is_unheld and len(source.tokens) == match.length % PAGE_SIZE:
            # The row will write only behind this page's tokens, so it can have the page itself.
            row.pages.append(self._retain_page(source.number))
            return None
        if is_unheld:
            self._evictable.move_to_end(source.number)  # It has just been of use, so it is evicted last.
        row.pages.append(self._allocate_page())
        return CacheCopy(source.number, target=row.pages[-1])

    def missing(self, rows: Sequence[DecodeRow], lengths: Sequence[int]) -> int:
        """The number of pages that it would take to give each row room for its length in tokens."""
        pairs = zip(rows, lengths, strict=True)
        return sum(max(0, pages_for(length) - len(row.pages)) for row, length in pairs)

    def grow(self, row: DecodeRow, length: int) -> None:
        """Give a row enough pages for `length` tokens."""
        while len(row.pages) < pages_for(length):
            row.pages.append(self._allocate_page())

    def remember(self, row: DecodeRow) -> None:
        """Put the pages that a row has filled into the tree, where other rows can find them."""
        # The row's pages up to the last one that is whole in the tree need nothing.
        first_new = row.cached // PAGE_SIZE
        while first_new and not self._is_whole_in_tree(row.pages[first_new - 1]):
            first_new -= 1
        for index in range(first_new, pages_for(row.cached)):
            self._remember_page(row, index)

    def last_whole_page(self, row: DecodeRow) -> CachedPage | None:
        """Return the last page that a row has filled, if there is one. The row must have been remembered."""
        whole_count = row.cached // PAGE_SIZE
        return self._tree[row.pages[whole_count - 1]] if whole_count else None

    def free(self, row: DecodeRow) -> None:
        """Take a row's pages from it. What it has filled stays in the tree until the memory is needed."""
        self.remember(row)
        for page in reversed(row.pages):  # Thus a child is evicted before its parent.
            self._release_page(page)
        row.pages = []
        row.cached = 0

    def _remember_page(self, row: DecodeRow, index: int) -> None:
        """Add the page at `index` of a row to the prefix tree, unless a page there already has the same tokens.

        The row's earlier pages must be in the tree already, since this one becomes a child of the page before it.
        """
        number = row.pages[index]
        if number in self._tree:
            self._remove(number)  # It went in when it had fewer tokens.
        parent = self._tree[row.pages[index - 1]] if index else self._root
        start = index * PAGE_SIZE
        tokens = tuple(row.tokens(start, min(start + PAGE_SIZE, row.cached)))

        other, common_tokens = parent.closest_child(tokens)
        if other is None or common_tokens < len(tokens):
            self._insert(CachedPage(number, tokens, parent))
        elif len(tokens) == PAGE_SIZE:
            # Two rows have filled equal pages. This one moves to the tree's, under which its later pages will go.
            row.pages[index] = self._retain_page(other.number)
            self._release_page(number)

    def _is_whole_in_tree(self, number: int) -> bool:
        """Whether the page with this number is in the tree, with a full page of tokens."""
        return number in self._tree and self._tree[number].is_whole

    def _insert(self, page: CachedPage) -> None:
        """Put a page into the tree, as a child of its parent."""
        assert page.parent is not None
        self._tree[page.number] = page
        page.parent.children[page.tokens] = page
        insort(page.parent.sorted_keys, page.tokens)

    def _remove(self, number: int) -> None:
        """Take a page that has no children out of the tree."""
        page = self._tree.pop(number)
        parent = page.parent
        assert parent is not None
        del parent.children[page.tokens]
        del parent.sorted_keys[bisect_left(parent.sorted_keys, page.tokens)]

    def _allocate_page(self) -> int:
        """Allocate a page for one row, and return its number. A cached page is evicted only if no other is free."""
        if self._emptied:
            number = self._emptied.pop()
        elif self._highest_used < self._total_pages:
            self._highest_used += 1
            number = self._highest_used
        else:
            number, _ = self._evictable.popitem(last=False)
            self._remove(number)
        return self._retain_page(number)

    def _retain_page(self, number: int) -> int:
        """Add one to a page's reference count, so that it cannot be evicted, and return the page's number."""
        self._holders[number] += 1
        self._evictable.pop(number, None)
        return number

    def _release_page(self, number: int) -> None:
        """Take one from a page's reference count.

        A page that no row uses any more becomes evictable if it is in the prefix tree, and else is free to reuse.
        """
        self._holders[number] -= 1
        if self._holders[number]:
            return
        del self._holders[number]
        if number in self._tree:
            self._evictable[number] = None
        else:
            self._emptied.append(number)


def _common_length(first: Tokens, second: Tokens) -> int:
    """Return the length of the longest beginning that two runs of tokens have in common."""
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))
