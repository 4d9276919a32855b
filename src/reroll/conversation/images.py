"""From the one token that a chat template writes for an image, to all the tokens that the model reads for it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from reroll.errors import BadRow
from reroll.images.image import Image
from reroll.images.tokens import ImageToken, with_images


class Expansion(NamedTuple):
    """The text that a processor puts in the place of an image's token."""

    text: str
    placeholders: int  # how many of its tokens get the image's features


class ImageFormat(Protocol):
    """What a model's processor says about images. `models/vision/processor.py` has the one implementation."""

    placeholder_id: int

    @property
    def token(self) -> str:
        """The token that stands for an image in a rendered chat, such as `<|image_pad|>`."""

    def expansion(self, size: tuple[int, int]) -> Expansion:
        """Return the text for an image of this width and height, or raise a `BadRow`."""


class ImageEncoder:
    """Turns images into tokens for one model. `format` is None for a model that cannot see them."""

    def __init__(self, name: str, format: ImageFormat | None = None, max_pixels: int | None = None) -> None:
        self._name = name
        self._format = format
        self._max_pixels = max_pixels

    @property
    def sees_images(self) -> bool:
        return self._format is not None

    @property
    def token(self) -> str:
        """The token that stands for an image in a rendered chat. It raises a `BadRow` if the model has none."""
        return self._required_format.token

    def expanded(self, text: str, images: Sequence[Image]) -> str:
        """Return a rendered text with all of each image's tokens in the place of its one."""
        if not images:
            return text
        first_text, *later_texts = text.split(self.token)
        if len(later_texts) != len(images):
            raise BadRow(
                f"{self._name} would read {len(later_texts)} images here, and there are {len(images)}. Its chat "
                f"template leaves one out, or a text spells {self.token}"
            )
        pieces = [first_text]
        for image, later_text in zip(images, later_texts, strict=True):
            pieces += [self._expansion(image).text, later_text]
        return "".join(pieces)

    def with_images(self, ids: list[int], images: Sequence[Image]) -> list[int]:
        """Return the ids of an expanded text, in which each placeholder knows its image."""
        if self._format is None:
            return ids
        placeholder = self._format.placeholder_id
        tokens = []
        for image in images:
            scaled = image.within(self._max_pixels)
            tokens.append(ImageToken(placeholder, scaled, self._expansion(image).placeholders))
        if ids.count(placeholder) != sum(token.count for token in tokens):
            raise BadRow(
                f"the text has {self._name}'s placeholder for an image, and no image for it. "
                "Add a column `images`, or remove the placeholder"
            )
        return with_images(ids, tokens)

    def _expansion(self, image: Image) -> Expansion:
        return self._required_format.expansion(image.within(self._max_pixels).size)

    @property
    def _required_format(self) -> ImageFormat:
        if self._format is None:
            raise BadRow(
                f"there is an image, and {self._name} has no vision tower with a processor. "
                "Use a vision-language model, or remove the image"
            )
        return self._format
