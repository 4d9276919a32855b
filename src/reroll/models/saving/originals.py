"""The starting model's own config and tokenizer files, put back wherever training did not change them.

transformers saves both in the form of its present version. Older versions and other programs, such as llama.cpp's
converter, misread that form or refuse it, while they read the files that the model was published with.
"""

import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from reroll.models import compat
from reroll.models.loading.messages import quietly
from reroll.models.loading.source import ModelSource

Json = dict[str, Any]

_CONFIG = "config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (
    _TOKENIZER_CONFIG,
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)


@dataclass(frozen=True)
class Originals:
    """The contents of a starting model's files. They are held in memory, since its folder may change or go."""

    config: Json | None
    config_class: Any
    tokenizer_files: dict[str, bytes]

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        """Read a model's files. A tokenizer that was passed as an object may have been changed, and has none."""
        config_files = _read(source.base, source.revision, [_CONFIG])
        config = json.loads(config_files[_CONFIG]) if config_files else None
        tokenizer_files = {}
        if source.own_tokenizer_location:
            tokenizer_files = _read(*source.own_tokenizer_location, list(TOKENIZER_FILES))
        return cls(config, type(source.config), tokenizer_files)

    def restore(self, folder: Path) -> None:
        """Replace the config and the tokenizer that transformers has saved in `folder` by the original files."""
        if self.config and (folder / _CONFIG).exists():  # An adapter has no config.
            self._restore_config(self.config, folder / _CONFIG)
        if _TOKENIZER_CONFIG in self.tokenizer_files:
            self._restore_tokenizer(folder)

    def _restore_config(self, original: Json, file: Path) -> None:
        """Write the original config with training's changes, if transformers reads that just as the saved one."""
        saved = json.loads(file.read_bytes())
        if saved.get("model_type") != original.get("model_type"):
            return
        wanted = self._as_read(saved)
        updated = _with_changes(original, before=self._as_read(original), after=wanted)
        if self._as_read(updated) == wanted:
            _write_json(file, updated)

    def _as_read(self, config: Json) -> Json:
        """Return every setting that transformers takes from a config, under its present name and with defaults."""
        # It goes through a file, since transformers spells some numbers there in a way of its own.
        with tempfile.TemporaryDirectory() as folder, quietly():
            _write_json(Path(folder, _CONFIG), config)
            opened = self.config_class.from_json_file(Path(folder, _CONFIG))
        return dict(json.loads(opened.to_json_string(use_diff=False)))

    def _restore_tokenizer(self, folder: Path) -> None:
        """Write the original tokenizer. All that training may change is its chat template and its padding token."""
        saved = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
        for name, content in self.tokenizer_files.items():
            (folder / name).write_bytes(content)

        original = json.loads(self.tokenizer_files[_TOKENIZER_CONFIG])
        updated = dict(original)
        if saved.get("pad_token") and not original.get("pad_token"):
            updated["pad_token"] = saved["pad_token"]
        # Some programs prefer the template in this file to the one in chat_template.jinja.
        template_file = folder / "chat_template.jinja"
        if isinstance(original.get("chat_template"), str) and template_file.exists():
            updated["chat_template"] = template_file.read_text(encoding="utf-8")
        if updated != original:
            _write_json(folder / _TOKENIZER_CONFIG, updated)


def _read(name: str, revision: str | None, files: list[str]) -> dict[str, bytes]:
    """Return the contents of those of `files` that a model has, or nothing if the model is out of reach."""
    with suppress(OSError, ValueError):
        paths = {file: compat.optional_file(name, file, revision) for file in files}
        return {file: Path(path).read_bytes() for file, path in paths.items() if path}
    return {}


def _with_changes(original: Json, before: Json, after: Json) -> Json:
    """Apply to `original` the differences between `before` and `after`, also within nested configs."""
    updated = {key: value for key, value in original.items() if key in after or key not in before}
    for key, value in after.items():
        if value == before.get(key):
            continue
        versions = (original.get(key), before.get(key), value)
        if all(isinstance(version, dict) for version in versions):
            updated[key] = _with_changes(original[key], before[key], value)
        elif key == "dtype" and "torch_dtype" in original:  # That is its name in older configs.
            updated["torch_dtype"] = value
            updated.pop("dtype", None)
        else:
            updated[key] = value
    return updated


def _write_json(file: Path, content: Json) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
