"""Writing files so that a crash leaves the old version or the new one, and never a part of either."""

import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from reroll.errors import InputError, RerollError, StorageError, first_line
from reroll.terminal import log

# While `model` is being written or deleted, it is named `.model.partial`.
PARTIAL = ".partial"
# While a new `model` takes its place, the old one is named `.model.replaced`.
REPLACED = ".replaced"
_READ_AND_WRITE_BITS = 0o666
# reroll writes these inside the folders of a run. Anything else there is the user's, such as a `.git` in `model/`.
_OUR_FILES = (
    "*.safetensors",
    "*.json",
    "*.jinja",
    "*.model",
    "merges.txt",
    "vocab.txt",
    "*.svg",
    "*.csv",
    "events.out.*",
    "image-" + "[0-9a-f]" * 32 + ".*",
    "additional_chat_templates",
    "update-*",
    "best-*",
    "best",
    "model",
    "adapter",
    f".*{PARTIAL}",
    f".*{REPLACED}",
)


def to_json(value: Any, indent: int | None = None) -> str:
    """Return any value as strict JSON, converting what JSON cannot hold as `json_ready` does."""
    return json.dumps(json_ready(value), indent=indent)


def json_ready(value: Any) -> Any:
    """Return a copy that strict JSON can hold.

    Arrays and tensors become lists, NaN and infinity become None, and any other object becomes its text.
    """
    if isinstance(value, dict):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    is_array = hasattr(value, "tolist") and hasattr(value, "dtype")
    if is_array:
        return json_ready(value.tolist())
    return str(value)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSON Lines log, or none if there is no such file.

    A damaged line is left out with a warning. A last line with no line break may still be being written, so it gets
    no warning.
    """
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if isinstance(record, dict):
                yield record
            elif line.endswith(b"\n") and line.strip():
                log.warning("Line %d of %s is damaged, and is left out.", number, path)


def truncate_lines(path: Path, size: int) -> int:
    """Cut a file to the whole lines within its first `size` bytes, and return its new size."""
    size_kept = 0
    with path.open("rb") as file:
        for line in file:
            is_whole = line.endswith(b"\n")
            if not is_whole or size_kept + len(line) > size:
                break
            size_kept += len(line)
    os.truncate(path, size_kept)
    return size_kept


@contextmanager
def writing(place: Path | None = None) -> Iterator[None]:
    """Turn a failure of the disk within the block into a `StorageError` that names `place`, or else the file."""
    try:
        yield
    except RerollError:
        raise
    except (OSError, SafetensorError) as error:
        where = place or getattr(error, "filename", None) or "the output"
        failure = StorageError(
            f"Cannot write in {where}: {first_line(error)}. What was written before is whole; "
            "free some disk space, or name another place."
        )
        failure.errno = getattr(error, "errno", None)
        raise failure from error


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Replace a file by one that has a line of JSON for each record."""
    lines = [to_json(record) + "\n" for record in records]
    write_atomically(path, "".join(lines).encode())


def make_folder(path: Path) -> None:
    """Create an output folder and its parents, or raise an `InputError` about the option `out`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"out: cannot create the folder {path}: {error.strerror}. Choose another place."
        ) from None


def unused_folder(command: str) -> Path:
    """Return a path such as `runs/train-20250131-142500` that does not exist yet. A number is added if it must be."""
    stem = f"runs/{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path(stem)
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}")
    return path


def hidden_beside(path: Path, suffix: str) -> Path:
    """Return the hidden name that a file or folder has for a while, such as `run/.model.partial` for `run/model`."""
    return path.with_name(f".{path.name}{suffix}")


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file under a hidden name and then rename it, so that a crash never leaves a part of it."""
    partial = hidden_beside(path, PARTIAL)
    try:
        partial.write_bytes(data)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder beside `path`, and delete it afterwards."""
    partial = hidden_beside(path, PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, which then takes the place of `path`. The user's files in `path` are kept."""
    replaced = hidden_beside(path, REPLACED)
    with scratch_folder(path) as partial:
        yield partial
        _make_weights_readable(partial)
        for written in [*partial.rglob("*"), partial]:
            sync(written)
        if path.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            path.rename(replaced)
        partial.rename(path)
        sync(path.parent)
        _retire(replaced, path)


def _make_weights_readable(folder: Path) -> None:
    """Give the weight files the permissions of their folder, since safetensors lets only the owner read them."""
    for weights in folder.rglob("*.safetensors"):
        weights.chmod(folder.stat().st_mode & _READ_AND_WRITE_BITS)


def is_ours(entry: Path) -> bool:
    """Whether a file or folder inside a run is one that reroll writes, judged by its name. A nested run is not."""
    if not any(fnmatchcase(entry.name, pattern) for pattern in _OUR_FILES):
        return False
    is_another_run = (entry / "run.json").exists()
    return not is_another_run


def remove_ours(path: Path) -> None:
    """Delete a file or a folder that reroll wrote, but nothing that the user has put inside it."""
    if path.is_symlink() or all(is_ours(entry) for entry in path.rglob("*")):
        remove(path)
        return
    for entry in path.iterdir():
        if is_ours(entry):
            remove_ours(entry)


def _retire(replaced: Path, successor: Path) -> None:
    """Delete a folder that has been replaced, after moving any files of the user's own to the new one, `successor`."""
    if replaced.is_dir() and not replaced.is_symlink():
        for entry in replaced.iterdir():
            if not is_ours(entry) and not (successor / entry.name).exists():
                entry.rename(successor / entry.name)
    remove(replaced)


def tidy(folder: Path) -> None:
    """Clean up after a killed process: delete half-written entries, and finish or undo any replacement."""
    for replaced in folder.glob(f".*{REPLACED}"):
        original_name = replaced.name.removeprefix(".").removesuffix(REPLACED)
        original = folder / original_name
        if original.exists():
            _retire(replaced, original)
        else:
            replaced.rename(original)
    for partial in folder.glob(f".*{PARTIAL}"):
        remove(partial)


def remove(path: Path) -> None:
    """Delete a file or a folder. A folder is first renamed, so a crash never leaves half of it under its own name."""
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif path.name.endswith(PARTIAL):
        shutil.rmtree(path)
    else:
        partial = hidden_beside(path, PARTIAL)
        shutil.rmtree(partial, ignore_errors=True)
        path.rename(partial)
        shutil.rmtree(partial)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of entries, is on the disk."""
    with suppress(PermissionError):  # Windows cannot open a folder.
        mode = os.O_RDONLY if path.is_dir() else os.O_RDWR
        descriptor = os.open(path, mode)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
