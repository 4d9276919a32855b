"""Putting the images of a row's column `image` or `images` in their places in its texts."""

import re
from collections.abc import Sequence
from itertools import islice

from reroll.data.layouts.layout import Parts
from reroll.data.rows import columns
from reroll.data.rows.images import listed
from reroll.data.rows.table import Row
from reroll.errors import BadRow
from reroll.images.image import Image
from reroll.images.marks import MARK, images_in
from reroll.images.values import names_picture
from reroll.records import Example, Message, Text

_NAMED_FOR_IMAGES = re.compile(r"image|img|picture|photo|screenshot")
_SAMPLED_ROWS = 1000


def column_images(row: Row) -> list[Image]:
    """Return the images in a row's column `images`, or else in `image`. A column that was not checked has none."""
    for name in reversed(columns.IMAGES):
        cell = columns.lookup(row, name)
        images = [item for item in (cell if isinstance(cell, list) else [cell]) if isinstance(item, Image)]
        if images:
            return images
    return []


def with_images_placed(parts: Parts, images: list[Image]) -> tuple[Parts, list[Image]]:
    """Give `images` the places that the texts mark, or else put them before the first user message's text.

    Returns the new texts, and all the images that the prompt and the completion then have.
    """
    prompt, completion, rejected = parts
    if isinstance(prompt, str):
        if MARK not in prompt:
            prompt = MARK * len(images) + prompt
        _check_counts(prompt.count(MARK), len(images))
        return parts._replace(prompt=prompt), images

    in_parts = images_in(prompt) + images_in(completion)
    mark_count = _open_marks(prompt) + _open_marks(completion)
    if mark_count == 0:
        # Some data sets have each image twice: in its message, and in the column.
        images = [image for image in images if image not in in_parts]
        prompt = _with_images_first(prompt, images)
    else:
        _check_counts(mark_count, len(images))
        later_images = images[_open_marks(prompt) :]
        prompt = _with_marks_filled(prompt, images)
        completion, rejected = (
            _reply_with_marks_filled(reply, later_images) for reply in (completion, rejected)
        )
    return Parts(prompt, completion, rejected), images_in(prompt) + images_in(completion)


def unseen_image_columns(examples: Sequence[Example]) -> list[str]:
    """Return the columns that hold pictures in examples which have no image, judging by a sample of those."""
    unseen: dict[str, None] = {}
    for example in examples[:: 1 + len(examples) // _SAMPLED_ROWS]:
        if example.images:
            continue
        for column, cell in example.columns.items():
            if _NAMED_FOR_IMAGES.search(columns.normal(column)) and any(map(names_picture, listed(cell))):
                unseen[column] = None
    return list(unseen)


def _takes_column_images(message: Message) -> bool:
    """Whether a message's marks stand for the column's images. The model's own turns hold only text."""
    return message["role"] != "assistant" and "images" not in message


def _open_marks(text: Text | None) -> int:
    """Count the marks in a chat that have no image yet."""
    if not isinstance(text, list):
        return 0
    return sum(message["content"].count(MARK) for message in text if _takes_column_images(message))


def _check_counts(mark_count: int, image_count: int) -> None:
    if mark_count != image_count:
        raise BadRow(
            f"the text has {mark_count} places for images, and the row has {image_count} images. "
            f"Write one {MARK} for each, or none"
        )


def _with_marks_filled(chat: list[Message], images: list[Image]) -> list[Message]:
    """Give each message as many of the next images as it has marks."""
    remaining = iter(images)
    filled = []
    for message in chat:
        mark_count = _open_marks([message])
        if mark_count:
            message = message | {"images": list(islice(remaining, mark_count))}
        filled.append(message)
    return filled


def _reply_with_marks_filled(reply: Text | None, images: list[Image]) -> Text | None:
    """Fill the marks of any user's or tool's turns inside a reply."""
    if not isinstance(reply, list) or not _open_marks(reply):
        return reply
    _check_counts(_open_marks(reply), len(images))
    return _with_marks_filled(reply, images)


def _with_images_first(chat: list[Message], images: list[Image]) -> list[Message]:
    """Put images before the text of a chat's first user message."""
    if not images:
        return chat
    for index, message in enumerate(chat):
        if message["role"] == "user":
            content = MARK * len(images) + message["content"]
            with_images = message | {"content": content, "images": [*images, *message.get("images", ())]}
            return [*chat[:index], with_images, *chat[index + 1 :]]
    raise BadRow("the row has an image, and no user message to put it in. Add one")
