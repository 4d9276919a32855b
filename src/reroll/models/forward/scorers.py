"""A `Scorer` cuts groups of completions into micro-batches, and turns each micro-batch into log-probs.

There are three, and `choose_scorer` gives a model the fastest that its probe found to be right:

- `PackedScorer` runs one packed sequence through our attention, our recurrence and our head. This is the fast path.
- `PaddedScorer` runs padded rows through the model's own layers, and then our head.
- `RowScorer` runs the model's own forward pass a row at a time. It is right for any model, and slow.
"""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from reroll.kernels.tensors import full_precision, to_device
from reroll.models.forward.layers import run_backbone
from reroll.models.forward.packing import MicroBatch, pack_groups, pad_groups
from reroll.models.forward.runtime import Runtime
from reroll.records import TokenGroup

_LEAST_LOG_PROB = -1e4  # A banned token's log-prob of -inf would make the entropy NaN.


class TokenScores(NamedTuple):
    logp: Tensor  # [tokens]
    entropy: Tensor  # [tokens]


class Scorer(Protocol):
    def pack(
        self,
        groups: Sequence[TokenGroup],
        max_tokens: int,
        only: Iterable[int] | None = None,
        keep_groups: bool = False,
    ) -> list[MicroBatch]:
        """Cut the groups, or `only` those at some indices, into micro-batches of at most `max_tokens`.

        With `keep_groups`, a group's completions stay in one micro-batch, however long that makes it.
        """

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """The hidden state that predicts each trained token, [tokens, width]."""

    def token_scores(self, batch: MicroBatch, temperature: float, with_entropy: bool) -> TokenScores:
        """Each trained token's log-prob and, if asked for, the entropy of its distribution."""


def choose_scorer(runtime: Runtime) -> Scorer:
    """Return the fastest scorer that the tests at load time found to match the model's own forward pass."""
    if runtime.findings.can_pack:
        return PackedScorer(runtime)
    if runtime.findings.can_pad:
        return PaddedScorer(runtime)
    return RowScorer(runtime)


@dataclass(frozen=True)
class PackedScorer:
    runtime: Runtime

    def pack(
        self,
        groups: Sequence[TokenGroup],
        max_tokens: int,
        only: Iterable[int] | None = None,
        keep_groups: bool = False,
    ) -> list[MicroBatch]:
        """Cut the groups into micro-batches that each are one sequence, with every prompt held once."""
        runtime = self.runtime
        return pack_groups(
            groups,
            max_tokens,
            runtime.device,
            only=only,
            keep_groups=keep_groups,
            plan_layers=runtime.plan_layers,
            tower=runtime.tower,
        )

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """Run the packed sequence, and return the state that predicts each trained token, [tokens, width]."""
        runtime = self.runtime
        kernels = batch.images.attending(batch.layer_kernels) if batch.images else batch.layer_kernels
        with runtime.autocast():
            hidden = run_backbone(
                runtime.module, batch.ids, batch.positions, kernels, runtime.is_compiled, batch.images
            )
        return hidden.index_select(0, batch.sources)

    def token_scores(self, batch: MicroBatch, temperature: float, with_entropy: bool) -> TokenScores:
        hidden = self.hidden_states(batch)
        return head_scores(self.runtime, hidden, batch.targets, temperature, with_entropy)


@dataclass(frozen=True)
class PaddedScorer:
    runtime: Runtime

    def pack(
        self,
        groups: Sequence[TokenGroup],
        max_tokens: int,
        only: Iterable[int] | None = None,
        keep_groups: bool = False,
    ) -> list[MicroBatch]:
        """Cut the groups into micro-batches whose rows are of similar length, so that little is padding."""
        return pad_groups(groups, max_tokens, self.runtime.device, only=only, keep_groups=keep_groups)

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """Run the rows side by side, and return the state that predicts each trained token, [tokens, width].

        The padding is on the right, where no earlier token sees it, so it needs no mask.
        """
        runtime = self.runtime
        rows = _rows_of(batch)
        width = max(len(row.inputs) for row in rows)

        ids = np.zeros((len(rows), width), np.int64)
        sources = []  # places in the flattened batch
        for index, row in enumerate(rows):
            ids[index, : len(row.inputs)] = row.inputs
            sources.append(index * width + row.sources)

        with runtime.autocast():
            output = runtime.module.base_model(input_ids=to_device(ids, runtime.device), use_cache=False)
        hidden = output.last_hidden_state.flatten(0, 1)
        return hidden[to_device(np.concatenate(sources), runtime.device)]

    def token_scores(self, batch: MicroBatch, temperature: float, with_entropy: bool) -> TokenScores:
        hidden = self.hidden_states(batch)
        return head_scores(self.runtime, hidden, batch.targets, temperature, with_entropy)


@dataclass(frozen=True)
class RowScorer:
    runtime: Runtime

    def pack(
        self,
        groups: Sequence[TokenGroup],
        max_tokens: int,
        only: Iterable[int] | None = None,
        keep_groups: bool = False,
    ) -> list[MicroBatch]:
        """Cut the groups into micro-batches, whose rows will run one by one."""
        if self.runtime.placement.shard:
            max_tokens = 0  # Sharded ranks must call the model equally often, so each row is a micro-batch.
        return pack_groups(groups, max_tokens, self.runtime.device, only=only, keep_groups=keep_groups)

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """Run each row alone, and return the state that predicts each trained token, [tokens, width]."""
        runtime = self.runtime
        states = []
        with runtime.autocast():
            for row in _rows_of(batch):
                ids = to_device([row.inputs], runtime.device)
                with runtime.image_inputs(row.inputs) as inputs:
                    output = runtime.module.base_model(input_ids=ids, use_cache=False, **inputs)
                states.append(output.last_hidden_state[0, to_device(row.sources, runtime.device)])
        return torch.cat(states)

    def token_scores(self, batch: MicroBatch, temperature: float, with_entropy: bool) -> TokenScores:
        """Score each row alone. Its logits are not kept, but computed again in the backward pass."""
        recomputes = torch.is_grad_enabled() and not self.runtime.placement.shard
        scores = []
        for row in _rows_of(batch):
            if recomputes:
                scores.append(checkpoint(self._score_row, row, temperature, use_reentrant=False))
            else:
                scores.append(self._score_row(row, temperature))
        logp, entropy = torch.cat(scores, dim=1)
        return TokenScores(logp, entropy)

    def _score_row(self, row: "_ScoredRow", temperature: float) -> Tensor:
        """The log-probs and entropies of a row's trained tokens, [2, tokens], from the model's own logits."""
        module, device = self.runtime.module, self.runtime.device
        count = len(row.completion)
        options: dict[str, int] = {}
        if "logits_to_keep" in inspect.signature(module.forward).parameters:
            options["logits_to_keep"] = count  # The prompt's logits are then never computed.
        with self.runtime.image_inputs(row.inputs) as inputs, self.runtime.autocast():
            output = module(input_ids=to_device([row.inputs], device), use_cache=False, **inputs, **options)

        trained = to_device(row.trained, device)
        logits = output.logits[0, -count:][trained]
        logits = self.runtime.banned(logits.to(full_precision(logits.dtype)))
        log_softmax = (logits / temperature).log_softmax(-1)
        entropy = -(log_softmax.exp() * log_softmax.clamp(min=_LEAST_LOG_PROB)).sum(-1)
        targets = to_device(row.completion, device)[trained]
        logp = log_softmax.gather(1, targets[:, None])[:, 0]
        return torch.stack([logp, entropy])


def head_scores(
    runtime: Runtime, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> TokenScores:
    """Score each target token from the hidden state before it, with a kernel that never holds the full logits."""
    head = runtime.head()
    logp, entropy = runtime.kernels.head(
        hidden, head, targets, temperature, with_entropy, runtime.compute_dtype, runtime.findings.transform
    )
    return TokenScores(logp, entropy)


@dataclass(frozen=True)
class _ScoredRow:
    """One completion with its own copy of the prompt."""

    inputs: list[int]  # the prompt, and the completion but for its last token
    completion: list[int]
    trained: np.ndarray  # the place in `completion` of each trained token
    sources: np.ndarray  # the place in `inputs` that predicts each trained token


def _rows_of(batch: MicroBatch) -> list[_ScoredRow]:
    """Each completion of a micro-batch as a row of its own, in order."""
    rows = []
    for group in batch.groups:
        for index, completion in enumerate(group.completions):
            trained = np.flatnonzero(group.mask_of(index))
            sources = len(group.prompt) - 1 + trained  # A token is predicted at the place before it.
            rows.append(_ScoredRow(group.prompt + completion[:-1], completion, trained, sources))
    return rows
