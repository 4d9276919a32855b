"""Groups of completions, cut into micro-batches and laid end to end with each prompt held once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reroll.algorithms.ragged import Ragged
from reroll.kernels import pytorch
from reroll.kernels.interface import LayerKernel, Spans, positions_of
from reroll.kernels.tensors import to_device
from reroll.models.vision.packed import PackedImages
from reroll.models.vision.tower import Tower
from reroll.records import TokenGroup

NO_TOKEN_LIMIT = 2**31
# A row starts another micro-batch if it would fill less than this share of its width, with more padding than this.
_LEAST_FILL = 0.7
_FREE_PADDING = 32

PlanLayers = Callable[[Sequence[Spans], torch.device], Iterable[LayerKernel]]


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass. Its sequence holds each prompt, then each distinct completion but for its last token."""

    groups: list[TokenGroup]
    ids: Tensor  # [sequence]
    positions: Tensor  # [sequence]
    layer_kernels: Iterable[LayerKernel]
    sources: Tensor  # [tokens]: the place in the sequence that predicts each trained token
    targets: Tensor  # [tokens]: the trained token itself
    token_indices: Tensor  # [tokens]: its index among the trained tokens of the whole round
    rows: Ragged
    row_indices: list[int]  # each completion's index in the whole round
    images: PackedImages | None = None
    is_padding: bool = False  # it only keeps a sharded rank in step with the others, and counts for nothing


class _Piece(NamedTuple):
    """A group, or some of its completions with their prompt, that goes into one micro-batch."""

    group: TokenGroup
    rows: range  # its completions' indices in the whole round


def pack_groups(
    groups: Sequence[TokenGroup],
    max_tokens: int,
    device: torch.device,
    *,
    only: Iterable[int] | None = None,
    keep_groups: bool = False,
    plan_layers: PlanLayers = pytorch.KERNELS.packed_attention,
    tower: Tower | None = None,
) -> list[MicroBatch]:
    """Pack micro-batches of at most `max_tokens`, over all groups or `only` those at some indices.

    A group that is too long for one is split and its prompt repeated, unless `keep_groups` forbids it.
    A single completion is never split, whatever its length. With a `tower`, the micro-batches hold their images.
    """
    pieces = _whole_groups(groups, only)
    if not keep_groups:
        pieces = [part for piece in pieces for part in _split_to_fit(piece, max_tokens)]

    bins: list[list[_Piece]] = []
    free_tokens = 0
    for piece in pieces:
        tokens = sequence_length(piece.group)
        if tokens > free_tokens:
            bins.append([])
            free_tokens = max_tokens
        bins[-1].append(piece)
        free_tokens -= tokens

    token_starts = _token_starts(groups)
    return [_micro_batch(contents, token_starts, device, plan_layers, tower) for contents in bins]


def pad_groups(
    groups: Sequence[TokenGroup],
    max_tokens: int,
    device: torch.device,
    *,
    only: Iterable[int] | None = None,
    keep_groups: bool = False,
) -> list[MicroBatch]:
    """Make micro-batches for a model that runs rows side by side, over all groups or `only` those at some indices.

    Rows of like length go together, and count towards `max_tokens` with their padding. With `keep_groups`, a group's
    rows stay in one micro-batch.
    """
    pieces = _whole_groups(groups, only)
    if not keep_groups:
        pieces = [row for piece in pieces for row in _single_rows(piece)]
    pieces.sort(key=_longest_row, reverse=True)

    bins: list[list[_Piece]] = []
    free_rows = 0
    width = 0  # the length to which the last micro-batch's rows are padded
    for piece in pieces:
        length = _longest_row(piece)
        is_wasteful = length < _LEAST_FILL * width and width - length > _FREE_PADDING
        if len(piece.rows) > free_rows or is_wasteful:
            bins.append([])
            width = length
            free_rows = max_tokens // width
        bins[-1].append(piece)
        free_rows -= len(piece.rows)

    token_starts = _token_starts(groups)
    # Such a model runs its own layers, so it needs none of our kernels for them.
    return [_micro_batch(contents, token_starts, device, plan_layers=lambda *_: ()) for contents in bins]


def sequence_length(group: TokenGroup) -> int:
    """The tokens that a group takes when packed: its prompt, and each distinct completion but for its last token."""
    distinct_inputs = {tuple(completion[:-1]) for completion in group.completions}
    return len(group.prompt) + sum(len(inputs) for inputs in distinct_inputs)


def _whole_groups(groups: Sequence[TokenGroup], only: Iterable[int] | None) -> list[_Piece]:
    """Wrap each group, or `only` those at some indices, with the indices that its completions have in the batch."""
    row_starts = [0, *accumulate(len(group.completions) for group in groups)]
    indices = range(len(groups)) if only is None else only
    return [_Piece(groups[index], range(row_starts[index], row_starts[index + 1])) for index in indices]


def _token_starts(groups: Sequence[TokenGroup]) -> list[int]:
    """Return the offset of each completion among the batch's trained tokens, followed by their total number."""
    lengths = [length for group in groups for length in group.lengths]
    return [0, *accumulate(lengths)]


def _slice(piece: _Piece, start: int, stop: int) -> _Piece:
    """The piece with its prompt, and with only its completions from `start` up to `stop`."""
    group = piece.group
    loss_mask = None if group.loss_mask is None else group.loss_mask[start:stop]
    return _Piece(TokenGroup(group.prompt, group.completions[start:stop], loss_mask), piece.rows[start:stop])


def _single_rows(piece: _Piece) -> list[_Piece]:
    """Split a piece into one for each of its completions."""
    return [_slice(piece, index, index + 1) for index in range(len(piece.rows))]


def _split_to_fit(piece: _Piece, max_tokens: int) -> list[_Piece]:
    """Split a group's completions into consecutive parts that each fit in `max_tokens` with a copy of the prompt.

    Every part has at least one completion, even if that alone is too long.
    """
    group = piece.group
    starts = [0]
    tokens = len(group.prompt)
    for index, completion in enumerate(group.completions):
        input_tokens = len(completion) - 1  # A completion's last token is predicted, but never read.
        is_first_of_run = index == starts[-1]
        if tokens + input_tokens > max_tokens and not is_first_of_run:
            starts.append(index)
            tokens = len(group.prompt)
        tokens += input_tokens
    bounds = [*starts, len(group.completions)]
    return [_slice(piece, start, stop) for start, stop in pairwise(bounds)]


def _longest_row(piece: _Piece) -> int:
    """The tokens that the model reads for a piece's longest completion: the prompt, and all of it but the last."""
    return len(piece.group.prompt) + max(len(completion) for completion in piece.group.completions) - 1


@dataclass
class _Layout:
    """Groups laid end to end as one sequence. The last three lists have an item for each completion token.

    The prompt [1, 2] with the completions [3, 4] and [5, 6] gives the ids [1, 2, 3, 5], the sources [1, 2, 1, 3] and
    the targets [3, 4, 5, 6].
    """

    ids: list[int] = field(default_factory=list)
    spans: list[Spans] = field(default_factory=list)  # where each group's prompt and completions lie in `ids`
    sources: list[int] = field(default_factory=list)  # the place in `ids` that predicts the token
    targets: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)

    def add_group(self, group: TokenGroup) -> None:
        """Append a group's prompt and its completions. Those that differ only in their last token share a place."""
        prompt_span = self._append(group.prompt)
        completion_spans: dict[tuple[int, ...], range] = {}
        for index, completion in enumerate(group.completions):
            inputs = tuple(completion[:-1])
            if inputs not in completion_spans:
                completion_spans[inputs] = self._append(inputs)
            # The prompt's last token predicts the completion's first.
            self.sources += [prompt_span[-1], *completion_spans[inputs]]
            self.targets += completion
            self.loss_mask += group.mask_of(index)
        self.spans.append(Spans(prompt_span, list(completion_spans.values())))

    def _append(self, ids: Sequence[int]) -> range:
        """Add tokens to the sequence, and return the places that they take."""
        start = len(self.ids)
        self.ids += ids
        return range(start, len(self.ids))


def _micro_batch(
    pieces: list[_Piece],
    token_starts: list[int],
    device: torch.device,
    plan_layers: PlanLayers,
    tower: Tower | None = None,
) -> MicroBatch:
    """Build the tensors of one micro-batch from `pieces`, each a prompt with some of its completions.

    `token_starts` has the offset of each completion among the whole batch's trained tokens, so that results can be put
    back in order. `plan_layers` gives the layers' kernels for the packed sequence.
    """
    layout = _Layout()
    row_indices: list[int] = []
    token_ranges = []
    for group, rows in pieces:
        layout.add_group(group)
        row_indices += rows
        token_ranges.append(np.arange(token_starts[rows.start], token_starts[rows.stop]))

    is_trained = np.array(layout.loss_mask)
    host_rows = Ragged.of([token_starts[row + 1] - token_starts[row] for row in row_indices])
    lengths = to_device(host_rows.lengths.numpy(), device)
    row_of_token = to_device(host_rows.row_of_token.numpy(), device)
    return MicroBatch(
        groups=[piece.group for piece in pieces],
        ids=to_device(layout.ids, device),
        positions=to_device(positions_of(layout.spans), device),
        layer_kernels=plan_layers(layout.spans, device),
        sources=to_device(np.array(layout.sources)[is_trained], device),
        targets=to_device(np.array(layout.targets)[is_trained], device),
        token_indices=to_device(np.concatenate(token_ranges), device),
        rows=Ragged(lengths, row_of_token),
        row_indices=row_indices,
        images=PackedImages.of(tower, layout.ids, layout.spans, device),
    )
