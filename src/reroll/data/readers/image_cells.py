"""Checking the pictures in rows as those are read, and leaving a handle in the place of each.

A picture stands in a column `image` or `images`, or in a part of a message. Its bytes do not stay in memory.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from reroll.data.rows import columns
from reroll.data.rows.cells import with_chat_opened
from reroll.data.rows.images import SeesImages, listed, sees_no_images
from reroll.data.rows.table import Row
from reroll.errors import BadRow, InputError
from reroll.images.marks import MARK
from reroll.images.values import as_image, is_image_part, names_picture, unwrapped
from reroll.terminal import log

_THREADS = min(8, os.cpu_count() or 1)  # Pillow decodes without Python's lock.
_ROWS_AT_ONCE = 16


class ImageCells:
    """Replaces the pictures in rows with handles, on several threads. The rows are ready when the block ends."""

    def __init__(self, sees_images: SeesImages) -> None:
        self._sees_images = sees_images
        self._threads = ThreadPoolExecutor(_THREADS, "reroll-images")
        self._pending: deque[tuple[str, Future[None]]] = deque()
        self._has_warned = False
        self.has_found_some = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        try:
            while self._pending and error_type is None:
                self._finish_oldest()
        finally:
            self._threads.shutdown(cancel_futures=True)

    def check(self, row: Row, where: str, folder: Path) -> None:
        """Begin on a row, which is changed in place. A relative path in it starts at `folder`."""
        if self._sees_images is sees_no_images:
            return
        found = [column for column, cell in row.items() if _holds_pictures(column, cell, folder)]
        if not found or self._sees_images() is False:
            return
        self._pending.append((where, self._threads.submit(_replace_pictures, row, found, folder)))
        if len(self._pending) > _ROWS_AT_ONCE:
            self._finish_oldest()

    def undecoded(self, rows: Any) -> Any:
        """Return the rows of a `datasets` table with its pictures as their files' bytes, and any others as they are.

        That library would decode each picture before its size could be checked.
        """
        has_pictures = "Image(" in repr(getattr(rows, "features", None))
        is_plain_table = has_pictures and getattr(rows, "format", {"type": "other"})["type"] is None
        if not is_plain_table or self._sees_images() is False:
            return rows
        batches = rows.with_format("arrow", columns=rows.format["columns"]).iter(_ROWS_AT_ONCE)
        return (row for batch in batches for row in batch.to_pylist())

    def _finish_oldest(self) -> None:
        """Wait for the row that was begun first. A bad picture is an error if a model was to see it."""
        where, future = self._pending.popleft()
        try:
            future.result()
            self.has_found_some = True
        except BadRow as problem:
            if self._sees_images():
                raise InputError(f"{where}: {problem}.") from None
            if not self._has_warned:
                log.warning("%s: %s.", where, problem)
                self._has_warned = True


def _is_image_column(column: str) -> bool:
    return columns.normal(column) in columns.IMAGES


def _holds_pictures(column: str, cell: Any, folder: Path) -> bool:
    """Whether a cell is a picture or several, or has a message with a part for one."""
    if _is_image_column(column):
        return any(names_picture(item) or _is_file(item, folder) for item in listed(cell))
    if isinstance(cell, str):
        return "image" in cell and any(_image_parts(with_chat_opened(cell)))
    return isinstance(cell, list | dict) and any(_image_parts(cell))


def _is_file(value: Any, folder: Path) -> bool:
    return isinstance(value, str) and os.path.isfile(folder / value)


def _image_parts(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the parts that stand for an image, in the content of any message within nested lists and dicts."""
    if isinstance(value, dict):
        if _has_parts(value):
            yield from filter(is_image_part, value["content"])
            return
        value = value.values()
    elif not isinstance(value, list):
        return
    for item in value:
        if isinstance(item, list | dict):
            yield from _image_parts(item)


def _has_parts(value: dict[Any, Any]) -> bool:
    """Whether a dict is a message whose content is a list of parts."""
    return isinstance(value.get("content"), list) and ("role" in value or "from" in value)


def _replace_pictures(row: Row, found: Iterable[str], folder: Path) -> None:
    """Put a handle in the place of each picture in these columns of a row."""
    has_image_column = any(map(_is_image_column, found))
    for column in found:
        cell = row[column]
        if _is_image_column(column):
            images = [as_image(item, folder) for item in listed(cell)]
            is_one = listed(cell)[0] is cell
            row[column] = images[0] if is_one else images
            continue
        cell = with_chat_opened(cell)
        if not has_image_column and any(unwrapped(part) is None for part in _image_parts(cell)):
            raise BadRow("a message has a place for an image, and the row has none. Add a column `images`")
        row[column] = _with_handles(cell, folder)


def _with_handles(value: Any, folder: Path) -> Any:
    """Return a copy of nested lists and dicts, in which each message's image parts hold handles."""
    if isinstance(value, list):
        return [_with_handles(item, folder) for item in value]
    if not isinstance(value, dict):
        return value
    if _has_parts(value):
        return value | {"content": [_with_handle(part, folder) for part in value["content"]]}
    return {key: _with_handles(item, folder) for key, item in value.items()}


def _with_handle(part: Any, folder: Path) -> Any:
    """Return an image part with its handle. One without a picture, as in TRL, becomes a mark for the row's next."""
    if not is_image_part(part):
        return part
    if unwrapped(part) is None:
        return {"type": "text", "text": MARK}
    return {"type": "image", "image": as_image(part, folder)}
