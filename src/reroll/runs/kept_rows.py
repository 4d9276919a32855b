"""The held-out rows that a run keeps in held_out.jsonl, so that it can be evaluated again without its data."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from reroll.errors import InputError
from reroll.images.image import Image
from reroll.runs import storage
from reroll.runs.folder import HELD_OUT, HELD_OUT_IMAGES, Run


@dataclass(frozen=True)
class KeptRows:
    """One task's held-out rows, under the names of their sets or sources. One set alone has the name ""."""

    rows_by_name: dict[str, list[dict[str, Any]]]
    are_of_sources: bool  # If so, `holdout` took them from a mixture, and together they are one set.


def write_kept_rows(run: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write held-out rows as they were read, with copies of their images. Any other object becomes text."""

    def as_text(value: Any) -> str:
        if isinstance(value, Image):
            return value.copy_to(run / HELD_OUT_IMAGES).relative_to(run).as_posix()
        return str(value)

    lines = [json.dumps(row, default=as_text, skipkeys=True) + "\n" for row in rows]
    storage.write_atomically(run / HELD_OUT, "".join(lines).encode())


def read_kept_rows(run: Run) -> dict[str, KeptRows]:
    """Return the held-out rows that a run has stored, by task.

    The file has all sets' rows one after another, and `held_out_parts` in run.json gives each set's task and size.
    """
    path = run.path / HELD_OUT
    rows = (_with_whole_paths(row, run.path) for row in storage.read_lines(path))
    by_task: dict[str, KeptRows] = {}
    for part in run.info.get("held_out_parts", []):
        part_rows = list(islice(rows, part["rows"]))
        if len(part_rows) < part["rows"]:
            raise InputError(f"{path} has lost some of the run's held-out rows. Restore it, or pass --data.")
        kept = by_task.setdefault(part["task"], KeptRows({}, part["is_source"]))
        kept.rows_by_name[part["name"]] = part_rows
    return by_task


def _with_whole_paths(value: Any, run: Path) -> Any:
    """Return a stored value in which the paths of the run's images no longer start at the run's folder."""
    if isinstance(value, dict):
        return {key: _with_whole_paths(item, run) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_paths(item, run) for item in value]
    is_image = isinstance(value, str) and value.startswith(f"{HELD_OUT_IMAGES}/image-")
    return str(run / value) if is_image else value
