"""Decoding a prompt at a time, through the model's own `generate`. It is right for any model, and slow."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from reroll.kernels.interface import GREEDY, Distribution
from reroll.kernels.pytorch.draw import from_logits
from reroll.kernels.tensors import to_device
from reroll.models.forward.own_generate import own_generate
from reroll.models.forward.runtime import Runtime
from reroll.sampling.interface import Request, Turns
from reroll.sampling.rows import DecodeRow, new_rows
from reroll.sampling.stopping import StopCriteria
from reroll.sampling.turns import uncached_turns

_ROWS_AT_ONCE = 16


class GenerateDecoder:
    """The `Decoder` of last resort. The model's `generate` gives the logits, and the tokens are drawn here."""

    def __init__(self, runtime: Runtime, distribution: Distribution, criteria: StopCriteria) -> None:
        self._runtime = runtime
        self._sampling_distribution = distribution
        self._distribution = distribution
        self._criteria = criteria

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[list[DecodeRow]]:
        """Draw each request's rows until they stop. Only rows of one prompt run together, so none is padded."""
        groups = [new_rows(request, self._criteria.max_new_tokens) for request in requests]
        for rows in groups:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                self._decode(rows[start : start + _ROWS_AT_ONCE])
        return groups

    def open_turns(self, requests: Sequence[Request]) -> AbstractContextManager[Turns]:
        """Open a session for episodes of several turns. It keeps no cache, so it needs no room for `requests`."""
        return uncached_turns(self.generate, self._criteria)

    def set_greedy(self, is_greedy: bool) -> None:
        self._distribution = GREEDY if is_greedy else self._sampling_distribution

    def _decode(self, rows: list[DecodeRow]) -> None:
        """Draw tokens for rows that share a prompt, until all have stopped."""
        live = list(range(len(rows)))

        def choose(logits: Tensor) -> list[int] | None:
            """Draw from one step's logits. Returns each row's next token, or None once all have stopped."""
            nonlocal live
            if live:
                live = self._draw(rows, live, logits)
            if not live:
                return None
            # A row that has stopped stays in the batch, and repeats its last token.
            return [row.ids[-1] for row in rows]

        own_generate(
            self._runtime,
            prompt=rows[0].prompt.ids,
            rows=len(rows),
            max_new_tokens=self._criteria.max_new_tokens,
            choose=choose,
        )

    def _draw(self, rows: list[DecodeRow], live: list[int], logits: Tensor) -> list[int]:
        """Draw one token for the rows at the `live` indices. Returns the indices of those that have not stopped."""
        live_rows = [rows[index] for index in live]
        numbers = [row.uniforms.of_tokens(len(row.ids), 1)[0] for row in live_rows]
        uniforms = to_device(numbers, logits.device, np.float32)
        tokens, logps = from_logits(logits[live], uniforms, self._distribution)

        still_live = []
        for index, token, logp in zip(live, tokens.tolist(), logps.tolist(), strict=True):
            has_stopped = self._criteria.append(rows[index], [token], [logp])
            if not has_stopped:
                still_live.append(index)
        return still_live
