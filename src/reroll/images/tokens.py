"""The tokens that stand for an image in a list of token ids.

A model has one placeholder id for all images. Prompt sharing and the prefix cache compare ids, and would take any two
pictures for the same. So in our lists a placeholder is an `int` that also knows its image.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from reroll.images.image import Image


class ImageToken(int):
    """A placeholder's id. It equals that plain number, and another `ImageToken` only if that has the same image.

    One object fills all `count` places of its image.
    """

    image: Image
    count: int

    def __new__(cls, token_id: int, image: Image, count: int) -> Self:
        token = super().__new__(cls, token_id)
        token.image = image
        token.count = count
        return token

    def _against(self, other: Any) -> tuple[Any, Any]:
        """Return what to compare in place of this token and of another value."""
        if isinstance(other, ImageToken):
            return (self.image.digest, self.image.size), (other.image.digest, other.image.size)
        return int(self), other

    def __eq__(self, other: object) -> bool:
        own, others = self._against(other)
        return own == others

    def __ne__(self, other: object) -> bool:
        own, others = self._against(other)
        return own != others

    def __lt__(self, other: int) -> bool:
        own, others = self._against(other)
        return own < others

    def __gt__(self, other: int) -> bool:
        own, others = self._against(other)
        return own > others

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return f"ImageToken({int(self)}, {self.image!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image, self.count)


def has_images(ids: Iterable[int]) -> bool:
    return ImageToken in map(type, ids)


def image_places(ids: Iterable[int]) -> Iterator[tuple[ImageToken, list[int]]]:
    """Yield the token of each image in `ids`, with the places that it fills. Some models put text among those."""
    places = []
    for place, token in enumerate(ids):
        if isinstance(token, ImageToken):
            places.append(place)
            if len(places) == token.count:
                yield token, places
                places = []
    if places:
        raise ValueError("These tokens end inside an image.")


def image_tokens(ids: Iterable[int]) -> list[ImageToken]:
    """Return one token for each image in `ids`, in order."""
    return [token for token, _ in image_places(ids)]


def with_images(ids: list[int], tokens: list[ImageToken]) -> list[int]:
    """Put each of `tokens`, in order, in the place of as many of the plain placeholders in `ids` as it fills."""
    if not tokens:
        return ids
    placeholder = int(tokens[0])
    fillers = (token for token in tokens for _ in range(token.count))
    return [next(fillers) if token_id == placeholder else token_id for token_id in ids]
