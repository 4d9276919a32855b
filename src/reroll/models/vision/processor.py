"""The model's own processor, which says how an image is written in tokens and prepares its pixels."""

import copy
import inspect
import json
import math
import tempfile
from collections.abc import Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import PIL.Image
import transformers
from torch import Tensor

from reroll.conversation.images import Expansion
from reroll.errors import BadRow, InputError, first_line
from reroll.images.image import Image
from reroll.models import compat
from reroll.models.loading.messages import quietly
from reroll.models.loading.source import ModelSource

_OF_THE_TEXT = ("input_ids", "attention_mask")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # These are 1 at each placeholder, and else 0.


class Processor:
    """A model's processor for images. It is built when the first image comes, so a text run never pays for it."""

    def __init__(self, source: ModelSource) -> None:
        assert source.placeholder_id is not None
        self.placeholder_id = source.placeholder_id
        self._source = source
        self._expansions: dict[Hashable, Expansion] = {}

    @property
    def token(self) -> str:
        """The token that stands for an image in a rendered chat."""
        return str(self._processor.image_token)

    def expansion(self, size: tuple[int, int]) -> Expansion:
        """Return the text that the processor writes for an image of this width and height."""
        try:
            key = self._tiling(size)
            if key not in self._expansions:
                ids = self._process([PIL.Image.new("RGB", size)])["input_ids"][0].tolist()
                text = self._source.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
                self._expansions[key] = Expansion(text, ids.count(self.placeholder_id))
        except InputError:
            raise
        except (ValueError, ZeroDivisionError) as error:
            raise BadRow(
                f"{self._source.name} cannot take an image of {size[0]} by {size[1]} pixels ({first_line(error)})"
            ) from None
        return self._expansions[key]

    def inputs(self, images: Sequence[Image], copies: int = 1) -> dict[str, Tensor]:
        """Return the pixels, their shapes and any token types, for `copies` rows that each have these images."""
        processed = self._process([image.open() for image in images], copies)
        return {name: value for name, value in processed.items() if name not in _OF_THE_TEXT}

    def _process(self, pictures: list[PIL.Image.Image], copies: int = 1) -> Any:
        """Run the processor on rows that hold nothing but these pictures."""
        with quietly():
            return self._processor(
                text=[self.token * len(pictures)] * copies,
                images=[pictures] * copies,
                add_special_tokens=False,
                return_tensors="pt",
            )

    def _tiling(self, size: tuple[int, int]) -> Hashable:
        """Return a key that is equal for the sizes which take the same tokens, so that few need to be tried."""
        width, height = size
        image_processor = self._processor.image_processor
        if self._source.config.model_type in ("idefics3", "smolvlm") or hasattr(
            image_processor, "merge_size"
        ):
            return image_processor.get_number_of_image_patches(height, width, {})
        return size

    @cached_property
    def _processor(self) -> Any:
        source = self._source
        try:
            with tempfile.TemporaryDirectory() as folder, quietly():
                for name, content in source.processor_files.items():
                    Path(folder, name).write_bytes(content)
                source.config.save_pretrained(folder)
                image_processor = transformers.AutoImageProcessor.from_pretrained(folder)
                return _build(source, image_processor)
        except Exception as error:
            raise InputError(
                f"model: the processor of {source.name} does not load ({first_line(error)}). Without it the model "
                "cannot see images."
            ) from None


def _build(source: ModelSource, image_processor: Any) -> Any:
    """Put a model's processor together from its image processor, its tokenizer and its own settings."""
    settings = json.loads(source.processor_files.get("processor_config.json", "{}"))
    usual_class = transformers.PROCESSOR_MAPPING[type(source.config)]
    processor_class = getattr(transformers, settings.get("processor_class", ""), usual_class)

    parts: dict[str, Any] = dict.fromkeys(processor_class.get_attributes())
    # A processor may add tokens to its tokenizer.
    parts |= {"image_processor": image_processor, "tokenizer": copy.deepcopy(source.tokenizer)}
    accepted = inspect.signature(processor_class).parameters
    settings = {name: value for name, value in settings.items() if name in accepted}
    return compat.with_optional_parts(processor_class)(**settings | parts)


def with_tiles_within(files: dict[str, bytes], max_pixels: int) -> dict[str, bytes]:
    """Return a processor's files, changed so that it does not scale an image up past about `max_pixels`.

    SmolVLM's scales every image to 2,048 pixels a side and cuts it into tiles, so a smaller image would save nothing.
    """
    changed = dict(files)
    for name in files.keys() & {"preprocessor_config.json", "processor_config.json"}:
        document = json.loads(files[name])
        settings = document.get("image_processor", document)
        tile = settings.get("max_image_size", {}).get("longest_edge")
        if tile and "longest_edge" in settings.get("size", {}):
            whole_tiles = max(1, math.isqrt(max_pixels) // tile)
            settings["size"]["longest_edge"] = min(settings["size"]["longest_edge"], whole_tiles * tile)
            changed[name] = json.dumps(document, indent=2).encode()
    return changed
