"""The folder that an export goes to. Only files that an export wrote are ever replaced there."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from reroll.commands.model_card import MARK
from reroll.conversation.settings import SETTINGS_FILE
from reroll.errors import InputError
from reroll.models.adapters.adapter_files import QUANTIZATION_FILE
from reroll.models.saving.shards import INDEX
from reroll.models.weights.towers import PROCESSOR_FILES
from reroll.runs import storage

CARD = "README.md"
SHARD_NUMBER = "[0-9]" * 5 + "-of-" + "[0-9]" * 5
# The files of a model or an adapter, as patterns. One that is left over would be loaded with the next model.
MODEL_FILES = (
    "model.safetensors",
    f"model-{SHARD_NUMBER}.safetensors",
    INDEX,
    "config.json",
    "generation_config.json",
    "adapter_model.safetensors",
    "adapter_config.json",
    QUANTIZATION_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    SETTINGS_FILE,
    *PROCESSOR_FILES,
)
_LISTING = re.compile(r"<!-- files: (\[.*\]) -->")


def check_folder(out: Path, overwrite: bool) -> None:
    """Refuse a folder that is neither empty nor an export to replace. Hidden files, such as `.git`, do not count."""
    if not out.exists():
        return
    if out.is_dir() and all(entry.name.startswith(".") for entry in out.iterdir()):
        return
    if MARK not in _read_card(out):
        raise InputError(f"out: {out} is not empty. Name a new folder.")
    if not overwrite:
        raise InputError(f"out: {out} is not empty. Pass --overwrite, or name a new folder.")


@contextmanager
def filling(out: Path, card: str) -> Iterator[Path]:
    """Yield an empty folder to write an export in. Its files and the card then take the place of those in `out`.

    The card ends with a list of the export's files, so that a later export knows which it may replace.
    """
    out = out.resolve()
    is_new = not out.exists()
    storage.make_folder(out.parent)
    # A folder that exists may be a disk of its own, so the files are written inside it, and not beside it.
    staging = storage.atomic_folder(out) if is_new else storage.scratch_folder(out / "export")
    with staging as folder:
        yield folder
        names = sorted({*files_in(folder), CARD})
        (folder / CARD).write_text(f"{card}\n<!-- files: {json.dumps(names)} -->\n", encoding="utf-8")
        if not is_new:
            _replace_export(out, folder, names)


def listed_files(out: Path) -> list[str] | None:
    """Return the files that an export's model card lists as its own, or None if it has no such list."""
    listings = _LISTING.findall(_read_card(out))
    if not listings:
        return None
    try:
        # The list ends the card. A system prompt further up may look like one.
        return [str(name) for name in json.loads(listings[-1])]
    except ValueError:
        return None


def _replace_export(out: Path, staged: Path, names: list[str]) -> None:
    """Delete the earlier export's files from `out`, and move the files `names` there from `staged`.

    The old model goes before the new one comes, so that a crash never leaves a mixture that would load.
    """
    old_names = _replaceable_files(out, names)
    file_mode = staged.stat().st_mode & 0o666  # as the folder's, since safetensors lets only the owner read
    for name in names:
        (staged / name).chmod(file_mode)
        storage.sync(staged / name)

    for name in old_names - {CARD}:
        (out / name).unlink()
    (staged / CARD).replace(out / CARD)

    # Nothing loads without its config, so those come last.
    for name in sorted(set(names) - {CARD}, key=lambda name: name in ("config.json", "adapter_config.json")):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(out / name)
    storage.sync(out)


def _replaceable_files(out: Path, new_names: list[str]) -> set[str]:
    """Return the files in `out` that an earlier export wrote. Raise if a new file would overwrite any other."""
    present = set(files_in(out))
    listed = listed_files(out)
    # An export of an earlier release has no list of its files, so they are recognised by their names.
    if listed is None:
        listed = [name for name in present if name in new_names or _is_of_a_model(name)]

    for name in sorted(present.difference(listed)):
        if name in new_names:
            raise InputError(f"out: {out / name} is not from an export, and would be replaced. Move it away.")
    return present.intersection(listed)


def _is_of_a_model(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in MODEL_FILES)


def files_in(folder: Path) -> list[str]:
    """Return the relative paths of the files at the top of a model's folder, and of its further chat templates."""
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _read_card(out: Path) -> str:
    card = out / CARD
    return card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
