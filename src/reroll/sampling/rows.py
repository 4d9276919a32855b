"""What the engine knows of each completion while it is being drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from reroll.sampling.interface import Request

MAX_DECODE_STEPS = 16  # The host reads the drawn tokens from the device after at most this many steps.
_FIRST_UNIFORMS = 256


class Uniforms:
    """A row's own random numbers, two for each token. They are made as they are needed."""

    def __init__(self, seed: int, skipped_tokens: int) -> None:
        """Take the numbers of this seed from `skipped_tokens` on. One step of the generator makes one token's."""
        self._generator = np.random.Generator(np.random.PCG64(seed).advance(skipped_tokens))
        self._numbers = np.empty((0, 2), np.float32)

    def of_tokens(self, start: int, count: int) -> np.ndarray:
        """Return the numbers for `count` tokens from the index `start` on, [count, 2]."""
        stop = start + count
        if stop > len(self._numbers):
            more = self._generator.random((max(stop, _FIRST_UNIFORMS), 2), np.float32)
            self._numbers = np.concatenate([self._numbers, more])
        return self._numbers[start:stop]


@dataclass(eq=False, slots=True)
class SharedPrompt:
    """The prompt of a request's rows. Its whole pages are in the cache once, for as long as any of those rows is."""

    ids: list[int]
    pages: list[int] = field(default_factory=list)
    holders: int = 0  # the number of rows that have those pages


@dataclass(eq=False, slots=True)
class DecodeRow:
    """One completion, or one episode of several turns, with its place in the cache."""

    prompt: SharedPrompt
    uniforms: Uniforms  # They are its own, so that other rows cannot change its draws.
    limit: int  # the most tokens in `ids`
    turn_limit: int | None = None  # the most tokens that it draws in one turn
    stop: tuple[str, ...] = ()  # its stop texts, besides the run's
    ids: list[int] = field(default_factory=list)  # the tokens after the prompt, whether drawn or given
    logp: list[float] = field(default_factory=list)  # 0 for a token that was given
    turn_start: int = 0  # the index in `ids` at which its last turn begins
    pages: list[int] = field(default_factory=list)  # its page table
    cached: int = 0  # the number of tokens, of the prompt and of `ids`, whose keys are in those pages
    slot: int = 0  # where its recurrent state is, which has read the same tokens; 0 while it has none
    position_shift: int = 0  # what its images add to the position of each token after them

    def __len__(self) -> int:
        return len(self.prompt.ids) + len(self.ids)

    @property
    def room(self) -> int:
        """How many more tokens the row may have, whether drawn or given."""
        return self.limit - len(self.ids)

    @property
    def turn_room(self) -> int:
        """How many more tokens the row may draw in its present turn."""
        if self.turn_limit is None:
            return self.limit - len(self.ids)
        return min(self.limit, self.turn_start + self.turn_limit) - len(self.ids)

    def tokens(self, start: int, stop: int) -> list[int]:
        """The tokens at the positions from `start` up to `stop`, where position 0 is the prompt's first token."""
        prompt_length = len(self.prompt.ids)
        start_in_ids = max(0, start - prompt_length)
        stop_in_ids = max(0, stop - prompt_length)
        return self.prompt.ids[start:stop] + self.ids[start_in_ids:stop_in_ids]

    def give(self, tokens: Sequence[int]) -> None:
        """Add tokens that the row did not draw, and begin its next turn after them."""
        if len(tokens) >= self.room:
            raise ValueError("These tokens would leave the row no room to draw within max_new_tokens.")
        self.ids += tokens
        self.logp += [0.0] * len(tokens)
        self.turn_start = len(self.ids)


def new_rows(request: Request, max_new_tokens: int) -> list[DecodeRow]:
    """A request's rows, which share its prompt. Each has its own stretch of the seed's random numbers."""
    prompt = SharedPrompt(request.prompt)
    limit = request.limit_within(max_new_tokens)
    rows = []
    for index in range(request.count):
        uniforms = Uniforms(request.seed, skipped_tokens=index * max_new_tokens)
        rows.append(DecodeRow(prompt, uniforms, limit, turn_limit=request.turn_limit, stop=request.stop))
    return rows
