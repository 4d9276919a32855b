"""The many values by which users give a picture, and the plain ones in which they get it back."""

import base64
import binascii
import os
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from reroll.errors import BadRow, excerpt
from reroll.images.image import Image

# OpenAI's two APIs, TRL and MCP give a part of a message one of these types.
PART_TYPES = ("image", "image_url", "input_image")
# A part, a cell of `datasets` or one of verl has the picture itself under the first of these keys that is filled.
_KEYS = ("bytes", "image", "image_url", "url", "path")
_FILE_NAME = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|heic|avif|svg)\s*$", re.IGNORECASE)
_FILE_START = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a", re.DOTALL)
_BARE_BASE64 = ("iVBORw0KGgo", "/9j/")  # how a PNG and a JPEG begin
_WEB_URL = re.compile(r"(https?|ftp|s3|gs)://", re.IGNORECASE)


def is_image_part(value: Any) -> bool:
    """Whether a value is a part of a message that stands for an image, such as `{"type": "image"}`."""
    return isinstance(value, Mapping) and isinstance(value.get("type"), str) and value["type"] in PART_TYPES


def unwrapped(value: Any) -> Any:
    """Return the picture, path, bytes or URL inside a dict such as `{"image_url": {"url": ...}}`, or None."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in _KEYS if value.get(key) is not None), None)
    return value


def is_picture(value: Any) -> bool:
    """Whether a value is surely a picture. A string never is, since a tool may just be speaking of a file."""
    if isinstance(value, Mapping):
        is_from_datasets = value.keys() == {"bytes", "path"}
        return is_from_datasets and names_picture(value)
    if isinstance(value, bytes | bytearray):
        return _FILE_START.match(value) is not None
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[-1] in (3, 4)
    if isinstance(value, os.PathLike):
        return names_picture(str(value)) and os.path.isfile(value)
    return isinstance(value, Image | PIL.Image.Image)


def names_picture(value: Any) -> bool:
    """Whether a value where an image may stand is meant as one. The name of a container's image is not."""
    value = unwrapped(value)
    if isinstance(value, str):
        is_inline = value.startswith(("data:", *_BARE_BASE64))
        return is_inline or bool(_WEB_URL.match(value) or _FILE_NAME.search(value[-100:]))
    return isinstance(value, Image | PIL.Image.Image | bytes | bytearray | np.ndarray | os.PathLike)


def as_image(value: Any, folder: Path = Path()) -> Image:
    """Check the picture that a value gives, or raise a `BadRow`. A relative path starts at `folder`."""
    source = unwrapped(value)
    if isinstance(source, Image):
        return source
    if isinstance(source, PIL.Image.Image):
        return Image.from_picture(source)
    if (
        isinstance(source, np.ndarray)
        and source.dtype == np.uint8
        and (source.ndim == 2 or is_picture(source))
    ):
        return Image.from_picture(PIL.Image.fromarray(source))
    if isinstance(source, bytes | bytearray):
        return Image.from_bytes(bytes(source))
    if isinstance(source, os.PathLike):
        return Image.from_file(folder / os.path.expanduser(source))
    if not isinstance(source, str):
        raise BadRow(f"{excerpt(value)} is not an image. Give a PIL image, a path, or the bytes of a file")

    if source.startswith(("data:", *_BARE_BASE64)) or _WEB_URL.match(source):
        return from_url(source)
    return Image.from_file(folder / os.path.expanduser(source.strip().removeprefix("file://")))


def from_url(url: Any) -> Image:
    """Check the picture that a `data:` URL holds, or raise a `BadRow`. Nothing is ever fetched."""
    if not isinstance(url, str) or not url.startswith(("data:", *_BARE_BASE64)):
        raise BadRow(
            "an image is given by a URL, and URLs are never fetched. Give its content as a data: URL"
        )
    _, _, encoded = url.rpartition(",")
    try:
        return Image.from_bytes(base64.b64decode(encoded))
    except (binascii.Error, ValueError):
        raise BadRow("an image's data: URL is not in base64. Write it as data:image/png;base64,...") from None


def with_each_image(value: Any, convert: Callable[[Image], Any]) -> Any:
    """Return nested lists and dicts with each `Image` in them converted."""
    if isinstance(value, Image):
        return convert(value)
    if type(value) is list:
        return [with_each_image(item, convert) for item in value]
    if type(value) is dict:
        return {key: with_each_image(item, convert) for key, item in value.items()}
    return value


def copy_for_user(value: Any) -> Any:
    """Return a deep copy for a user's code to read or change, with PIL images in place of our handles."""
    return with_each_image(deepcopy(value), Image.lazily)
