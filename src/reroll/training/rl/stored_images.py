"""The images of a round, for a checkpoint. An environment's screenshots exist nowhere else."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from reroll.images.image import Image
from reroll.images.tokens import ImageToken, image_tokens, with_images
from reroll.records import TokenGroup


def store_images(groups: list[TokenGroup], prefix: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the groups' images as JSON, and their files as tensors of bytes. Both are empty if there are none."""
    if not any(group.has_images for group in groups):
        return {}, {}
    tokens_by_ids = [image_tokens(ids) for group in groups for ids in (group.prompt, *group.completions)]
    distinct = {token.image: token for tokens in tokens_by_ids for token in tokens}
    number_of = {image: number for number, image in enumerate(distinct)}

    described = []
    tensors = {}
    for number, (image, token) in enumerate(distinct.items()):
        fields = {"digest": image.digest, "size": image.size, "format": image.format}
        described.append(fields | {"placeholder": int(token), "count": token.count})
        content = bytearray(image.path.read_bytes())
        tensors[f"{prefix}/image/{number}"] = torch.frombuffer(content, dtype=torch.uint8)
    numbers = [[number_of[token.image] for token in tokens] for tokens in tokens_by_ids]
    return {"images": described, "image_numbers": numbers}, tensors


def with_stored_images(
    groups: list[TokenGroup], state: dict[str, Any], tensors: Mapping[str, Tensor], prefix: str
) -> list[TokenGroup]:
    """Give the placeholders in a checkpoint's groups the images that `store_images` saved for them."""
    if "images" not in state:
        return groups
    tokens = []
    for number, stored in enumerate(state["images"]):
        content = tensors[f"{prefix}/image/{number}"].numpy().tobytes()
        image = Image.restored(stored["digest"], tuple(stored["size"]), stored["format"], content)
        tokens.append(ImageToken(stored["placeholder"], image, stored["count"]))

    numbers = iter(state["image_numbers"])

    def restored(ids: list[int]) -> list[int]:
        return with_images(ids, [tokens[number] for number in next(numbers)])

    return [
        TokenGroup(restored(group.prompt), [restored(ids) for ids in group.completions], group.loss_mask)
        for group in groups
    ]
