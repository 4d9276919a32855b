"""Images in a message. Its `content` stays one text, with a mark where each image stands.

    {"role": "user", "content": "<image>How many circles?", "images": [Image(...)]}

A message without images has no such key, and `<image>` is then only text.
"""

from collections.abc import Callable, Iterable
from typing import Any

from reroll.images.image import Image

MARK = "<image>"
_Message = dict[str, Any]


def images_in(text: str | list[_Message] | None) -> list[Image]:
    """Return the images of a chat, in order. A plain text holds none."""
    if text is None or isinstance(text, str):
        return []
    return [image for message in text for image in message.get("images", ())]


def texts_of(message: _Message) -> list[str]:
    """Return the texts before, between and after a message's images. There is one more of them than of images."""
    return str(message["content"]).split(MARK, len(message.get("images", ())))


def content_of(pieces: Iterable[str | Image]) -> _Message:
    """Join texts and images into a message's `content` and, if there are any, its `images`."""
    pieces = list(pieces)
    images = [piece for piece in pieces if isinstance(piece, Image)]
    if not images:
        return {"content": "".join(map(str, pieces))}
    # A text that spells the mark would take the place of the image after it.
    texts = [MARK if isinstance(piece, Image) else piece.replace(MARK, "<image >") for piece in pieces]
    return {"content": "".join(texts), "images": images}


def followed_by(message: _Message, other: _Message, separator: str = "") -> _Message:
    """Return a message with another's text and images added at its end."""
    return message | content_of([*pieces_of(message), separator, *pieces_of(other)])


def pieces_of(message: _Message) -> list[str | Image]:
    """Return a message's texts and images, in order. Empty texts are left out."""
    first_text, *later_texts = texts_of(message)
    pieces: list[str | Image] = [first_text]
    for image, text in zip(message.get("images", ()), later_texts, strict=True):
        pieces += [image, text]
    return [piece for piece in pieces if piece != ""]


def in_parts(message: _Message, image_part: Callable[[Image], dict[str, Any]]) -> _Message:
    """Return a message whose content is a list of parts, as other libraries write one that has images."""
    parts = []
    for piece in pieces_of(message):
        parts.append(image_part(piece) if isinstance(piece, Image) else {"type": "text", "text": piece})
    return without_images(message) | {"content": parts}


def with_parts(chat: list[_Message], image_part: Callable[[Image], dict[str, Any]]) -> list[_Message]:
    """Return a chat in which the messages that have images are lists of parts."""
    return [in_parts(message, image_part) if "images" in message else message for message in chat]


def without_images(message: _Message) -> _Message:
    """Return a message's text alone. The marks stay, and show a reader where the images were."""
    return {key: value for key, value in message.items() if key != "images"}
