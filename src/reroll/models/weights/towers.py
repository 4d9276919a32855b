"""A checkpoint's vision and audio towers. They are frozen, stay outside the text model, and go back in to save.

The model keeps its class and its weights' names, so an adapter fits the whole model too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from reroll.models import compat
from reroll.runs.weight_rules import WeightRules

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def has_tower(config: Any) -> bool:
    """Whether a checkpoint is multimodal, with a vision or audio encoder (a tower) beside its text model."""
    return (
        "text_config" in config.sub_configs
        and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        and not config.is_encoder_decoder
        and not any(name.endswith("ForCausalLM") for name in config.architectures or [])
    )


def names(module: Any, rules: WeightRules) -> list[str]:
    """Return the paths of a model's vision and audio encoders (towers): all parts beside its text model and head."""
    backbone = module.base_model
    text_model = getattr(backbone, "language_model", None)
    if text_model is None and rules.knows_text_model:
        text_model = getattr(backbone, "text_model", None)
    if text_model is None:
        return []
    prefix = "" if backbone is module else f"{module.base_model_prefix}."
    text_parts = (text_model, module.get_output_embeddings())
    paths = []
    for name, part in backbone.named_children():
        # Gemma 3n embeds some of its tokens in the parts with a `vocab_offset`, so text needs those too.
        if part not in text_parts and not hasattr(part, "vocab_offset"):
            paths.append(prefix + name)
    return paths


def detach(module: Any, rules: WeightRules) -> dict[str, nn.Module]:
    """Take the vision and audio encoders out of a model, and return them by their paths, frozen and on the CPU."""
    towers = {name: module.get_submodule(name).requires_grad_(False) for name in names(module, rules)}
    if module.device.type != "meta":
        for tower in towers.values():
            tower.to("cpu")  # A caller's model may be on a GPU.
    _take_out(module, towers)
    return towers


@contextmanager
def attached(module: Any, towers: dict[str, nn.Module]) -> Iterator[None]:
    """Within this, the vision and audio encoders that `detach` took out are in the model again."""
    try:
        _put_in(module, towers)
        yield
    finally:
        _take_out(module, towers)


@contextmanager
def detached(module: Any, rules: WeightRules) -> Iterator[None]:
    """Within this, a multimodal model's vision and audio encoders are taken out of it."""
    towers = {name: module.get_submodule(name) for name in names(module, rules)}
    try:
        _take_out(module, towers)
        yield
    finally:
        _put_in(module, towers)


def processor_files(name: str, revision: str | None) -> dict[str, bytes]:
    """The contents of a model's processor files, by their names, so that they can be saved with it."""
    contents = {}
    for file in PROCESSOR_FILES:
        path = compat.optional_file(name, file, revision)
        if path:
            contents[file] = Path(path).read_bytes()
    return contents


def placeholder_id(config: Any, tokenizer: Any, files: dict[str, bytes]) -> int | None:
    """Return the id of the token in whose place an image's features go, or None if the model cannot see images.

    `files` are its processor's. A checkpoint that comes without them can read only text.
    """
    has_image_processor = "preprocessor_config.json" in files or "processor_config.json" in files
    token_id = getattr(config, "image_token_id", None)
    if has_image_processor and token_id in tokenizer.added_tokens_decoder:
        return token_id
    return None


def _take_out(module: Any, towers: dict[str, nn.Module]) -> None:
    """Leave None in the model at each tower's path."""
    _put_in(module, dict.fromkeys(towers, None))


def _put_in(module: Any, parts: dict[str, Any]) -> None:
    """Set each part at its dotted path in the model."""
    for path, part in parts.items():
        parent_path, _, name = path.rpartition(".")
        setattr(module.get_submodule(parent_path), name, part)
