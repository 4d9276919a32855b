"""Decoding padded rows side by side, through the model's own layers and cache, and our head.

Each prompt runs once, and its cache is copied for its rows. Rows that have stopped leave the batch, a few at a time.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import chain, takewhile

import numpy as np
import torch
from torch import Tensor

from reroll.kernels.interface import GREEDY, Distribution
from reroll.kernels.tensors import to_device
from reroll.models.forward.decode_weights import DecodeWeights
from reroll.models.forward.own_cache import CachedRows
from reroll.models.forward.runtime import Runtime
from reroll.models.memory.footprint import cache_budget, logit_bytes
from reroll.models.memory.planning import Plan
from reroll.sampling.engine.graphs import MAX_ROWS
from reroll.sampling.interface import Request, Turns
from reroll.sampling.rows import DecodeRow, SharedPrompt, new_rows
from reroll.sampling.stopping import StopCriteria
from reroll.sampling.turns import uncached_turns

# Once this share of a batch has stopped, dropping those rows is worth a copy of the cache.
_STOPPED_SHARE = 1 / 8
# A batch's prompts run in one pass. It keeps nothing for a backward pass, so it may be this many micro-batches long.
_PREFILL_MICRO_BATCHES = 4


class PaddedDecoder:
    """The `Decoder` for a model whose layers must run on their own cache, such as recurrent ones."""

    def __init__(
        self, runtime: Runtime, distribution: Distribution, criteria: StopCriteria, plan: Plan
    ) -> None:
        assert runtime.findings.own_cache is not None
        self._cache_size = runtime.findings.own_cache
        self._runtime = runtime
        self._sampling_distribution = distribution
        self._distribution = distribution
        self._criteria = criteria
        self._plan = plan
        self._weights = DecodeWeights(runtime)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[list[DecodeRow]]:
        """Draw each request's rows until they stop, in batches whose prompts are of similar length."""
        groups = [new_rows(request, self._criteria.max_new_tokens) for request in requests]
        rows = list(chain.from_iterable(groups))
        _share_equal_prompts(rows)
        rows.sort(key=lambda row: -len(row.prompt.ids))

        batches = self._batches(rows)
        most_rows = max(map(len, batches), default=1)
        with self._weights.in_use(most_rows), self._runtime.autocast(cache=False):
            for batch in batches:
                self._decode(batch)
        return groups

    def open_turns(self, requests: Sequence[Request]) -> AbstractContextManager[Turns]:
        """Open a session for episodes of several turns. It keeps no cache, so it needs no room for `requests`."""
        return uncached_turns(self.generate, self._criteria)

    def set_greedy(self, is_greedy: bool) -> None:
        self._distribution = GREEDY if is_greedy else self._sampling_distribution

    def _batches(self, rows: list[DecodeRow]) -> list[list[DecodeRow]]:
        """Cut rows, which come with the longest prompt first, into batches that each fit in memory."""
        budget = cache_budget(self._runtime.module, self._plan.cache_bytes)
        batches = []
        while rows:
            batch = self._first_batch(rows, budget)
            batches.append(batch)
            rows = rows[len(batch) :]
        return batches

    def _first_batch(self, rows: list[DecodeRow], budget: int) -> list[DecodeRow]:
        """The leading rows whose caches fit in `budget` bytes, and whose prompts fit in one forward pass."""
        longest_prompt = len(rows[0].prompt.ids)
        longest_row = longest_prompt + self._criteria.max_new_tokens
        cache_bytes = self._cache_size.fixed + self._cache_size.per_token * longest_row
        # A cache grows by being copied, which takes half as much again.
        row_bytes = 3 * cache_bytes // 2 + logit_bytes(self._runtime.source.vocab_size)
        most_rows = max(1, min(MAX_ROWS, budget // row_bytes))
        fitting = rows[:most_rows]

        prefill_tokens = _PREFILL_MICRO_BATCHES * self._plan.micro_batch_tokens
        most_prompts = max(1, prefill_tokens // longest_prompt)
        admitted = set(_distinct_prompts(fitting)[:most_prompts])
        return list(takewhile(lambda row: row.prompt in admitted, fitting))

    def _decode(self, rows: list[DecodeRow]) -> None:
        """Draw tokens for one batch of rows, until all have stopped."""
        cached = self._prefill(rows)
        live = list(range(len(rows)))
        for step in range(self._criteria.max_new_tokens):
            tokens, logp = self._draw(rows, cached.hidden, step)
            live = self._append(rows, live, tokens.tolist(), logp.tolist())
            if not live:
                return

            many_have_stopped = len(live) <= (1 - _STOPPED_SHARE) * len(rows)
            # A row at its limit must leave at once, since another step could pass the model's context.
            any_is_full = not all(row.room for row in rows)
            if many_have_stopped or any_is_full:
                cached.select(live)
                tokens = tokens[to_device(live, self._runtime.device)]
                rows = [rows[index] for index in live]
                live = list(range(len(rows)))
            cached.step(tokens)

    def _prefill(self, rows: list[DecodeRow]) -> CachedRows:
        """Run each distinct prompt once, and give every row a copy of its prompt's cache."""
        prompts = _distinct_prompts(rows)
        cached = CachedRows(self._runtime.module, [prompt.ids for prompt in prompts])
        index_of = {prompt: index for index, prompt in enumerate(prompts)}
        cached.select([index_of[row.prompt] for row in rows])
        return cached

    def _draw(self, rows: list[DecodeRow], hidden: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Each row's next token and its log-prob, from its hidden state and its random numbers for this step."""
        runtime = self._runtime
        uniforms = to_device([row.uniforms.of_tokens(step, 1)[0] for row in rows], runtime.device, np.float32)
        return runtime.kernels.draw(
            hidden, self._weights.head, uniforms, self._distribution, runtime.findings.transform
        )

    def _append(
        self, rows: list[DecodeRow], live: list[int], tokens: list[int], logp: list[float]
    ) -> list[int]:
        """Add its new token to each row at the `live` indices. Returns the indices of those that have not stopped."""
        still_live = []
        for index in live:
            has_stopped = self._criteria.append(rows[index], [tokens[index]], [logp[index]])
            if not has_stopped:
                still_live.append(index)
        return still_live


def _share_equal_prompts(rows: Iterable[DecodeRow]) -> None:
    """Give rows with equal prompts the same prompt object. Each episode's turn comes as a request of its own."""
    shared: dict[tuple[int, ...], SharedPrompt] = {}
    for row in rows:
        row.prompt = shared.setdefault(tuple(row.prompt.ids), row.prompt)


def _distinct_prompts(rows: Iterable[DecodeRow]) -> list[SharedPrompt]:
    """The rows' prompts, each once, in the order in which they first appear."""
    return list(dict.fromkeys(row.prompt for row in rows))
