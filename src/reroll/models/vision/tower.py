"""A model's frozen vision tower. Each image goes through it once, and its features are kept by its content."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from reroll.errors import InputError
from reroll.images.image import Image
from reroll.images.tokens import ImageToken, image_tokens
from reroll.kernels.tensors import to_device, without_cudnn_attention
from reroll.models import compat
from reroll.models.devices import autocast
from reroll.models.loading.pretrained import cast
from reroll.models.loading.source import ModelSource
from reroll.models.vision.processor import TOKEN_TYPES, Processor
from reroll.models.weights import towers

# The features that wait on the host may take this share of the bytes of the model's weights, or else this many.
_CACHE_SHARE = 0.5
_LEAST_CACHE_BYTES = 256 * 2**20


class Family(Enum):
    """What a model does with an image, beyond putting its features in the place of its placeholders' embeddings."""

    PLAIN = auto()
    THREE_AXES = auto()  # Its positions have a time, a row and a column. It may add features to early layers.
    BOTH_WAYS = auto()  # An image's tokens attend to each other, and not only to earlier ones.


_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), Family.PLAIN),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Family.THREE_AXES),
    "gemma3": Family.BOTH_WAYS,
}


@dataclass(frozen=True, eq=False)
class Features:
    """What the tower and its projector make of one image."""

    # [1 + layers, placeholders, width], on the host: the embeddings, and what is added after each early layer
    values: Tensor


class Tower:
    """The parts of a model that read images. They stay on the host until the first image comes."""

    def __init__(
        self, module: Any, parts: dict[str, nn.Module], source: ModelSource, dtype: torch.dtype
    ) -> None:
        """`parts` are what `towers.detach` took out of `module`, and `dtype` is the precision to compute in."""
        self.family = _FAMILIES.get(source.config.model_type)  # Only a known one can take the fast path.
        self.processor = Processor(source)
        self.encoded = 0  # the number of times that an image has gone through the tower
        self._name = source.name
        self._module = module
        self._parts = parts
        self._dtype = dtype
        self._device: torch.device | None = None
        self._grids: dict[tuple[int, int], tuple[int, int]] = {}

        weight_bytes = sum(weight.nbytes for weight in module.parameters())
        self.cache_bytes = max(_LEAST_CACHE_BYTES, int(_CACHE_SHARE * weight_bytes))
        self._recent: OrderedDict[Image, Features] = OrderedDict()
        self._recent_bytes = 0
        # This also finds the features that have left `_recent`, while a round's micro-batches still hold them.
        self._alive: WeakValueDictionary[Image, Features] = WeakValueDictionary()

    def features(self, token: ImageToken, device: torch.device) -> Features:
        """Return an image's features, and encode it on `device` if they are not kept."""
        features = self._alive.get(token.image) or self._encode(token.image, device)
        placeholders = features.values.shape[1]
        if placeholders != token.count:
            raise InputError(
                f"{self._name} makes {placeholders} tokens of the image {token.image}, and the prompt has room for "
                f"{token.count}. The models of one run need the same processor."
            )
        self._keep(token.image, features)
        return features

    def grid(self, image: Image) -> tuple[int, int]:
        """Return the rows and the columns of an image's placeholders, in a model whose positions have three axes."""
        if image.size not in self._grids:
            self._inputs_of(image)
        return self._grids[image.size]

    @contextmanager
    def own_inputs(
        self, module: Any, ids: list[int], device: torch.device, copies: int = 1
    ) -> Iterator[dict[str, Tensor]]:
        """Put the tower in `module`, and yield what its own forward pass needs for `copies` rows of these ids."""
        images = [token.image for token in image_tokens(ids)]
        inputs = {name: value.to(device) for name, value in self.processor.inputs(images, copies).items()}
        for name in inputs.keys() & TOKEN_TYPES:
            inputs[name] = to_device([[isinstance(token, ImageToken) for token in ids]] * copies, device)
        self._move_to(device)
        try:
            with towers.attached(module, self._parts):
                yield inputs
        finally:
            compat.forget_position_shifts(module)

    def _encode(self, image: Image, device: torch.device) -> Features:
        """Run one image through the tower. It runs alone, so that its features never depend on its neighbours."""
        backbone = self._module.base_model
        accepted = inspect.signature(backbone.get_image_features).parameters
        # The sampler may be in inference mode, whose tensors the trainer could not use.
        with torch.inference_mode(False), torch.no_grad():
            self._move_to(device)
            inputs = {
                name: value.to(device) for name, value in self._inputs_of(image).items() if name in accepted
            }
            with (
                towers.attached(self._module, self._parts),
                autocast(device, self._dtype, cache=False),
                without_cudnn_attention(),
            ):
                output = backbone.get_image_features(**inputs, return_dict=True)
            layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
            values = torch.stack([_by_placeholder(layer) for layer in layers]).cpu()
            features = Features(values.pin_memory() if device.type == "cuda" else values)
        self.encoded += 1
        self._alive[image] = features
        return features

    def _inputs_of(self, image: Image) -> dict[str, Tensor]:
        """Run the processor on one image, and note its grid if it has one."""
        inputs = self.processor.inputs([image])
        if self.family is Family.THREE_AXES:
            _, patch_rows, patch_columns = inputs["image_grid_thw"][0].tolist()
            merged = self._module.config.vision_config.spatial_merge_size
            self._grids[image.size] = (patch_rows // merged, patch_columns // merged)
        return inputs

    def _keep(self, image: Image, features: Features) -> None:
        """Note that these features were just used, and drop the least recently used ones past the budget."""
        if image not in self._recent:
            self._recent[image] = features
            self._recent_bytes += features.values.nbytes
        self._recent.move_to_end(image)
        while self._recent_bytes > self.cache_bytes:
            _, dropped = self._recent.popitem(last=False)
            self._recent_bytes -= dropped.values.nbytes

    def _move_to(self, device: torch.device) -> None:
        """Put the tower on the device, in a precision that it can compute in and that loses none of its values."""
        if device == self._device:
            return
        for part in self._parts.values():
            part.to(device)
            # Beside a 4-bit text model, the tower has kept the precision of its files.
            if any(
                weight.dtype.itemsize == 2 and weight.dtype != self._dtype for weight in part.parameters()
            ):
                cast(part, torch.float32)
        self._device = device


def _by_placeholder(features: Any) -> Tensor:
    """Return one image's features as [placeholders, width]. Models give them by image or by tile."""
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])
