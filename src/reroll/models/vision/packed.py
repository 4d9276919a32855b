"""The images of one packed sequence, as the fast path takes them: as features, positions and spans of attention."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reroll.images.tokens import ImageToken, has_images, image_places
from reroll.kernels.interface import Attention, Spans
from reroll.kernels.tensors import product_dtype, to_device
from reroll.models.vision.tower import Family, Features, Tower


class _Block(NamedTuple):
    """A run of an image's tokens that attend to each other."""

    queries: Tensor  # their places in the sequence
    keys: Tensor  # the places of their whole row, up to the last of them


@dataclass(frozen=True)
class PackedImages:
    """All that a pass needs for the images among its tokens."""

    features: list[tuple[Features, int]]  # each with the index of its first placeholder that the pass reads
    places: Tensor  # [placeholders]: where they stand among the pass's tokens
    axes: Tensor | None  # [3, tokens]: each token's time, row and column, if the model has such positions
    blocks: list[_Block]

    @classmethod
    def of(
        cls,
        tower: Tower | None,
        ids: list[int],
        groups: Sequence[Spans],
        device: torch.device,
        read: np.ndarray | None = None,
    ) -> "PackedImages | None":
        """Find the images in a packed sequence, or return None if it has none.

        `read` has the places of the tokens that the pass reads, if those before them are in the cache.
        """
        if tower is None or not has_images(ids):
            return None
        if read is None:
            read = np.arange(len(ids))
        index_in_pass = np.full(len(ids), -1)
        index_in_pass[read] = np.arange(len(read))

        features = []
        places: list[int] = []
        for token, image_tokens in image_places(ids):
            unread = [index for index in index_in_pass[image_tokens].tolist() if index >= 0]
            if unread:
                features.append((tower.features(token, device), token.count - len(unread)))
                places += unread

        axes = None
        if tower.family is Family.THREE_AXES:
            axes = to_device(_packed_axes(tower, ids, groups)[:, read], device)
        blocks = []
        if tower.family is Family.BOTH_WAYS:
            for queries, keys in _runs_of_placeholders(ids, groups):
                if index_in_pass[queries[-1]] >= 0:
                    blocks.append(_Block(to_device(queries, device), to_device(keys, device)))
        return cls(features, to_device(places, device), axes, blocks)

    @contextmanager
    def entering(
        self, module: Any, layers: Sequence[nn.Module], ids: Tensor, positions: Tensor
    ) -> Iterator[dict[str, Tensor]]:
        """Yield the embeddings and the positions for a model's backbone, whose early `layers` add any features."""
        embeddings = module.get_input_embeddings()(ids[None])
        position_ids = positions[None]
        if self.axes is not None:
            position_ids = torch.cat([position_ids, self.axes])[:, None]  # The plain positions come first.

        with ExitStack() as hooks:
            if self.features:
                in_place, *added = self._values(ids.device).to(embeddings.dtype)
                embeddings = embeddings.index_copy(1, self.places, in_place[None])
                for layer, values in zip(layers, added, strict=False):
                    hooks.enter_context(layer.register_forward_hook(partial(self._add, values)))
            yield {"inputs_embeds": embeddings, "position_ids": position_ids}

    def attending(self, attentions: Iterable[Any]) -> Iterable[Any]:
        """Wrap each layer's causal attention over the whole sequence, if an image's tokens are to see each other."""
        if not self.blocks:
            return attentions
        return (partial(self._attend_both_ways, attention) for attention in attentions)

    def _values(self, device: torch.device) -> Tensor:
        """Bring the features to the device, as [1 + layers, placeholders, width]."""
        parts = [
            features.values.to(device, non_blocking=True)[:, start:] for features, start in self.features
        ]
        return torch.cat(parts, 1)

    def _add(self, values: Tensor, layer: nn.Module, inputs: Any, hidden: Tensor) -> Tensor:
        return hidden.index_add(1, self.places, values[None].to(hidden.dtype))

    def _attend_both_ways(
        self,
        causal: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        *rest: Any,
    ) -> Tensor:
        """Run a layer's causal attention, and then compute the outputs of each image's tokens again without it."""
        if any(setting is not None for setting in rest):
            raise NotImplementedError("its attention has a soft cap or sinks")
        output = causal(query, key, value, scale, window, *rest)
        places = torch.cat([block.queries for block in self.blocks])
        outputs = [_attend_block(block, query, key, value, scale, window) for block in self.blocks]
        return output.index_copy(0, places, torch.cat(outputs).to(output.dtype))


def _attend_block(
    block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
) -> Tensor:
    """Attend from a run of placeholders to their row up to the run's end. A window limits only how far back."""
    keys = block.keys
    mask = None
    if window:
        keys = keys[-(window + len(block.queries)) :]
        key_positions = torch.arange(len(keys), device=keys.device)
        query_positions = key_positions[-len(block.queries) :]
        mask = key_positions > query_positions[:, None] - window

    def by_head(states: Tensor, places: Tensor) -> Tensor:
        return states.index_select(0, places).transpose(0, 1)[None].to(product_dtype(query))

    queries = by_head(query, block.queries)
    output = F.scaled_dot_product_attention(
        queries, by_head(key, keys), by_head(value, keys), mask, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def _runs_of_placeholders(ids: list[int], groups: Sequence[Spans]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the places of each run of placeholders in a packed sequence, and those of its row up to its end."""
    for prompt, completions in groups:
        for span in (prompt, *completions):
            earlier = range(0) if span is prompt else prompt
            for is_image, run in groupby(span, key=lambda place: isinstance(ids[place], ImageToken)):
                if is_image:
                    places = list(run)
                    yield places, [*earlier, *range(span.start, places[-1] + 1)]


def _packed_axes(tower: Tower, ids: list[int], groups: Sequence[Spans]) -> np.ndarray:
    """Return the three positions of each token in a packed sequence. Every completion counts on from its prompt."""
    parts = []
    for prompt, completions in groups:
        prompt_ids = ids[prompt.start : prompt.stop]
        parts.append(_axes(tower, prompt_ids))
        after_prompt = len(prompt_ids) + position_shift(tower, prompt_ids)
        parts += [after_prompt + _axes(tower, ids[span.start : span.stop]) for span in completions]
    return np.concatenate(parts, axis=1)


def _axes(tower: Tower, ids: list[int]) -> np.ndarray:
    """Return the time, the row and the column of each token, [3, tokens]. For text, all three count up together.

    An image of 2 by 3 after one token has the time 1, the rows 1 and 2, and the columns 1 to 3. The next token is at 4.
    """
    axes = np.tile(np.arange(len(ids)), (3, 1))
    for token, places in image_places(ids):
        rows, columns = tower.grid(token.image)
        start = axes[0, places[0]]
        axes[:, places] = start + np.indices((1, rows, columns)).reshape(3, -1)
        axes[:, places[-1] + 1 :] += max(rows, columns) - token.count
    return axes


def position_shift(tower: Tower | None, ids: list[int]) -> int:
    """Return what must be added to the index of a token after `ids` to give its position. It is 0 without images."""
    if tower is None or tower.family is not Family.THREE_AXES or not has_images(ids):
        return 0
    return sum(max(tower.grid(token.image)) - token.count for token, _ in image_places(ids))
