"""The run folder: `Run` reads one, and `RunWriter` is the one process that may write it."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reroll.errors import InputError, first_line
from reroll.runs import storage
from reroll.terminal import log

FORMAT_VERSION = 3
INFO = "run.json"
STUDY = "study.json"
DEMO = "demo.json"
ANSWERS = "answers.jsonl"
HELD_OUT = "held_out.jsonl"
HELD_OUT_IMAGES = "held_out_images"
LOGS = ("metrics.jsonl", "samples.jsonl", "evaluations.jsonl", ANSWERS)
_LOCK = ".lock"
# These are what a run writes, and the evaluations of its model that a report would read.
_CONTENTS = (
    *LOGS,
    "model",
    "adapter",
    "best",
    "checkpoints",
    "figures",
    "tables",
    "report.html",
    "tensorboard",
    "eval/evaluation.json",
    "compare/comparison.json",
    "best-adapter",
    "snapshots",
    HELD_OUT,
    HELD_OUT_IMAGES,
)


@dataclass(frozen=True)
class Run:
    """A run folder. It can stand wherever a path to one can, as in `reroll.evaluate(model=run, ...)`."""

    path: Path
    info: dict[str, Any]  # run.json, as it was when the run was opened

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """Read the run in a folder, or raise an `InputError` if the folder holds none."""
        info_file = Path(path, INFO)
        if not info_file.is_file():
            raise InputError(
                f"{path} is not a run folder: it has no {INFO}. Name the folder that --out made."
            )
        return cls(Path(path), read_versioned(info_file))

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, status={self.status!r})"

    @property
    def status(self) -> str:
        """`running`, `finished`, `interrupted`, `failed` or `dry-run`."""
        return str(self.info["status"])

    @property
    def model(self) -> Path:
        """The trained model, as a folder for `from_pretrained`."""
        return self.path / "model"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One record for each update."""
        return list(storage.read_lines(self.path / "metrics.jsonl"))

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """One record for each evaluation on held-out data."""
        return list(storage.read_lines(self.path / "evaluations.jsonl"))

    @property
    def samples(self) -> list[dict[str, Any]]:
        """Some of each round's groups, with their rewards and advantages."""
        return list(storage.read_lines(self.path / "samples.jsonl"))


def read_versioned(file: Path) -> dict[str, Any]:
    """Read a JSON file that has a `format_version`. Refuse one that is damaged, or that a later reroll wrote."""
    try:
        info = json.loads(file.read_text(encoding="utf-8-sig"))
        version = int(info["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} is damaged, or not reroll's ({first_line(error)}). Restore it, or use another folder."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file.parent} has format version {version}, and this reroll reads up to {FORMAT_VERSION}. "
            "Upgrade reroll."
        )
    return info


def find_model(folder: Path) -> Path:
    """Return the trained model's folder if `folder` is a run, and else `folder` itself."""
    is_model = (folder / "config.json").exists()
    if is_model or not (folder / INFO).exists():
        return folder
    run = Run.open(folder)
    if run.model.is_dir():
        return run.model
    remedy = "`reroll export` writes one"
    best = folder / "best"
    if best.is_dir():
        remedy += f", or use {best}"
    raise InputError(f"The run in {folder} has not finished, so it has no model yet. {remedy}.")


def is_replaced_by_run(path: Path, out: Path) -> bool:
    """Whether `path` is the run folder `out`, or lies in something that a run writes there."""
    path = path.resolve()
    out = out.resolve()
    return path == out or any(path.is_relative_to(out / name) for name in _CONTENTS)


def snapshot_folder(run: Path, update: int) -> Path:
    """Return where a run keeps the snapshot of its model after a given update."""
    return run / "snapshots" / f"update-{update:06d}"


def previous_run(path: Path, resume: bool, overwrite: bool) -> Run | None:
    """Return the run in `path` if it is to be resumed, and else None. Refuse a folder that a new run would damage."""
    if path.exists() and not path.is_dir():
        raise InputError(f"out: {path} is a file. Name a folder.")
    if not (path / INFO).exists():
        if _has_visible_files(path):
            raise InputError(
                f"out: {path} holds other files, and is not a run folder. Name a new or empty folder."
            )
        return None
    if not (resume or overwrite):
        raise InputError(
            f"out: {path} already holds a run. Pass --resume to go on with it, --overwrite to replace it, "
            "or another --out."
        )
    run = Run.open(path)
    return run if resume else None


def _has_visible_files(folder: Path) -> bool:
    """Whether a folder exists and holds anything whose name does not begin with a dot."""
    if not folder.exists():
        return False
    return any(not entry.name.startswith(".") for entry in folder.iterdir())


def lock_folder(path: Path) -> FileLock:
    """Create a folder and lock it against other writers. The lock lasts until it is released or its process dies."""
    storage.make_folder(path)
    lock = FileLock(path / _LOCK, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"out: another process is writing {path}. Wait for it or stop it, or name another folder."
        ) from None
    except OSError as error:
        raise InputError(f"out: cannot write in {path}: {error.strerror}. Name another folder.") from None
    return lock


class RunWriter:
    """Writes a run's `run.json` and its logs. The caller must hold the folder's lock."""

    def __init__(self, path: Path, info: dict[str, Any], replace: bool) -> None:
        """Mark the folder as running. With `replace`, first delete what an earlier run wrote there."""
        self.path = path
        self.info = {"format_version": FORMAT_VERSION, **info}
        if replace:
            self._remove_earlier_run()
        self.update_info(status="running")
        for name in LOGS:
            (path / name).touch()

    def update_info(self, **values: Any) -> None:
        """Set some of the values in `run.json`, and write the file again."""
        self.info.update(values)
        text = storage.to_json(self.info, indent=2)
        storage.write_atomically(self.path / INFO, text.encode())

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        """Add records to the end of the log with this file name, as one line of JSON each."""
        with (self.path / name).open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(storage.to_json(record) + "\n" for record in records)

    def log_sizes(self) -> dict[str, int]:
        """Flush every log to the disk, and return the size of each in bytes."""
        for name in LOGS:
            storage.sync(self.path / name)
        return {name: (self.path / name).stat().st_size for name in LOGS}

    def rewind(self, sizes: dict[str, int]) -> None:
        """Cut each log back to the size in bytes that it had at a checkpoint. The resumed run logs the rest again."""
        for name in LOGS:
            size_at_checkpoint = sizes.get(name, 0)
            size_kept = storage.truncate_lines(self.path / name, size_at_checkpoint)
            if size_kept < size_at_checkpoint:
                log.warning("%s has lost its end, so it will have a gap. The run itself is whole.", name)

    def _remove_earlier_run(self) -> None:
        """Delete what an earlier run wrote in the folder, and leave the user's files."""
        for name in _CONTENTS:
            # Another run may lie inside this one's folder, under any name.
            is_another_run = (self.path / name / INFO).exists()
            if not is_another_run:
                storage.remove_ours(self.path / name)


class NoWriter(RunWriter):
    """A writer that writes nothing. Every rank but the main one has it."""

    def __init__(self) -> None:
        self.info = {}

    def update_info(self, **values: Any) -> None:
        pass

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        pass

    def log_sizes(self) -> dict[str, int]:
        return {}

    def rewind(self, sizes: dict[str, int]) -> None:
        pass
