"""A handle to one picture. It knows the picture's content by a digest, and reads the pixels only when asked to."""

import base64
import hashlib
import io
import math
import os
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import PIL.Image
import PIL.ImageOps

from reroll import limits
from reroll.errors import BadRow, RerollError, first_line

# Pillow knows more formats, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_THUMBNAIL_SIZE = (224, 224)
THUMBNAIL_PREFIX = "data:image/jpeg;base64,"


class _TemporaryFile:
    """A file for a picture that came without one, so that it takes no memory. It is deleted with its last handle."""

    def __init__(self, content: bytes) -> None:
        descriptor, name = tempfile.mkstemp(prefix="reroll-image-")
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)


@dataclass(frozen=True, repr=False)
class Image:
    """A picture that has been checked. Two are equal if they have the same pixels, whatever their files."""

    digest: str
    size: tuple[int, int]  # the width and the height that `open` gives
    format: str = field(compare=False)  # of its file, such as `png`
    file: Path | _TemporaryFile = field(compare=False)

    @classmethod
    def from_file(cls, path: Path) -> "Image":
        """Check the picture in a file. Raise a `BadRow` if it is missing, broken or too large."""
        if not os.path.isfile(path):
            raise BadRow(f"the image {path} is missing. Check its path")
        return cls(*_identify(path, f"the image {path}"), file=path.absolute())

    @classmethod
    def from_bytes(cls, content: bytes) -> "Image":
        """Check the picture that these bytes encode. Raise a `BadRow` if it is broken or too large."""
        return cls(*_identify(io.BytesIO(content), "an image"), file=_TemporaryFile(content))

    @classmethod
    def from_picture(cls, picture: PIL.Image.Image) -> "Image":
        """Take a copy of a PIL image as it is now. Raise a `BadRow` if it is broken or too large."""
        pixels = _checked_pixels(picture, "an image")
        encoded = io.BytesIO()
        pixels.save(encoded, "PNG", compress_level=1)
        return cls(_digest(pixels), pixels.size, "png", _TemporaryFile(encoded.getvalue()))

    @classmethod
    def restored(cls, digest: str, size: tuple[int, int], format: str, content: bytes) -> "Image":
        """Make a handle again from the fields of an earlier one, and its file's content."""
        return cls(digest, size, format, _TemporaryFile(content))

    @property
    def is_temporary(self) -> bool:
        """Whether the picture came without a file of its own."""
        return isinstance(self.file, _TemporaryFile)

    @property
    def path(self) -> Path:
        return self.file.path if isinstance(self.file, _TemporaryFile) else self.file

    def within(self, max_pixels: int | None) -> "Image":
        """Return this image scaled down to at most `max_pixels`, with its shape kept."""
        width, height = self.size
        if max_pixels is None or width * height <= max_pixels:
            return self
        scale = math.sqrt(max_pixels / (width * height))
        return replace(self, size=(max(1, int(width * scale)), max(1, int(height * scale))))

    def open(self) -> PIL.Image.Image:
        """Read the pixels: in RGB, upright, and with white behind any transparency."""
        try:
            with _opened(self.path, f"the image {self}") as picture:
                pixels = _checked_pixels(picture, f"the image {self}")
        except BadRow as problem:
            raise RerollError(f"An image has changed since it was checked: {problem}.") from None
        return pixels if pixels.size == self.size else pixels.resize(self.size, PIL.Image.Resampling.LANCZOS)

    def lazily(self) -> PIL.Image.Image:
        """Return a PIL image for a user's code, whose pixels are read only if that code looks at them."""
        return _LazyPicture(self)

    def copy_to(self, folder: Path) -> Path:
        """Copy the image's file into a folder, under a name that follows from its content. Return the copy's path."""
        folder.mkdir(parents=True, exist_ok=True)
        copy = folder / f"image-{self.digest}.{self.format}"
        if copy.resolve() != self.path.resolve():
            shutil.copyfile(self.path, copy)
        return copy

    def as_url(self) -> str:
        """Return the image's file as a `data:` URL."""
        return f"data:image/{self.format};base64,{base64.b64encode(self.path.read_bytes()).decode()}"

    def thumbnail(self) -> str:
        """Return a small copy of the picture as a `data:` URL."""
        pixels = self.open()
        pixels.thumbnail(_THUMBNAIL_SIZE)
        encoded = io.BytesIO()
        pixels.save(encoded, "JPEG")
        return THUMBNAIL_PREFIX + base64.b64encode(encoded.getvalue()).decode()

    def __str__(self) -> str:
        """Name the image for a log: by its own file if it has one, and else by its content."""
        return f"image-{self.digest}" if self.is_temporary else str(self.path)

    def __repr__(self) -> str:
        return f"Image({self.digest}, {self.size[0]}x{self.size[1]})"

    def __deepcopy__(self, memo: Any) -> "Image":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the file's content, since another rank may not see the file."""
        return Image.restored, (self.digest, self.size, self.format, self.path.read_bytes())


class _LazyPicture(PIL.Image.Image):
    """A PIL image that has its size and its mode at once. Pillow calls `load` before it uses any pixels."""

    _unread: Image | None = None

    def __init__(self, image: Image) -> None:
        super().__init__()
        self._mode = "RGB"
        self._size = image.size
        self._unread = image

    def load(self) -> Any:
        if self._unread is not None:
            self.im = self._unread.open().im
            self._unread = None
        return super().load()


def _identify(file: Path | IO[bytes], name: str) -> tuple[str, tuple[int, int], str]:
    """Decode a file once, and return its picture's digest, its size and its format."""
    with _opened(file, name) as picture:
        pixels = _checked_pixels(picture, name)
        # A camera's JPEG with several frames counts as a format of its own in Pillow.
        return _digest(pixels), pixels.size, str(picture.format).lower().replace("mpo", "jpeg")


def _opened(file: Path | IO[bytes], name: str) -> PIL.Image.Image:
    """Read a file's header, and none of its pixels."""
    try:
        return PIL.Image.open(file, formats=_FORMATS)
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise _too_large(name) from None
    except PIL.UnidentifiedImageError:
        raise BadRow(f"{name} is not a PNG, JPEG, WebP, GIF, BMP or TIFF file. Save it as one") from None
    except (OSError, ValueError) as error:
        raise _broken(name, error) from None


def _checked_pixels(picture: PIL.Image.Image, name: str) -> PIL.Image.Image:
    """Decode a picture as a person sees it, unless it has too many pixels."""
    pixel_count = picture.width * picture.height
    if pixel_count > limits.MAX_IMAGE_PIXELS:
        raise _too_large(name)
    if pixel_count == 0:
        raise BadRow(f"{name} has no pixels. Replace or remove it")
    try:
        pixels = _in_rgb(PIL.ImageOps.exif_transpose(picture))
    except Exception as error:  # A decoder may raise anything on damaged data.
        raise _broken(name, error) from None
    pixels.info = {}
    return pixels


def _in_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Convert a picture to 8 bits of red, green and blue."""
    if picture.mode.startswith(
        "I;16"
    ):  # Pillow would clip these values, and leave most of the picture white.
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if (
        picture.has_transparency_data
    ):  # Transparent pixels are often black, as the lines that are drawn on them are.
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _digest(pixels: PIL.Image.Image) -> str:
    digest = hashlib.sha256(repr(pixels.size).encode())
    digest.update(pixels.tobytes())
    return digest.hexdigest()[:32]


def _too_large(name: str) -> BadRow:
    return BadRow(f"{name} has more than {limits.MAX_IMAGE_PIXELS:,} pixels. Scale it down")


def _broken(name: str, error: Exception) -> BadRow:
    return BadRow(f"{name} cannot be read ({first_line(error)}). Replace or remove it")
