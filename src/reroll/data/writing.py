"""Writing rows to a file, without replacing one that the user wants to keep."""

import os
from pathlib import Path
from typing import Any

from reroll.data.rows.table import column_names
from reroll.errors import InputError
from reroll.images.image import Image
from reroll.images.values import with_each_image
from reroll.runs.storage import make_folder, write_atomically, write_lines


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write rows as Parquet if the file's name ends in .parquet, and else as JSON Lines."""
    make_folder(path.parent)
    is_parquet = path.suffix == ".parquet"
    rows = with_each_image(rows, lambda image: _image_cell(image, path.parent, is_parquet))
    if is_parquet:
        import pyarrow
        import pyarrow.parquet

        # Arrow would take only the first row's columns, and rows from several files may have others.
        cells_by_column = {}
        for column in column_names(rows):
            cells_by_column[column] = [row.get(column) for row in rows]
        stream = pyarrow.BufferOutputStream()
        pyarrow.parquet.write_table(pyarrow.table(cells_by_column), stream)
        write_atomically(path, stream.getvalue().to_pybytes())
    else:
        write_lines(path, rows)


def _image_cell(image: Image, folder: Path, is_parquet: bool) -> Any:
    """Return what stands for an image in a data file in `folder`: its bytes if it had no file, or a path from there."""
    if not image.is_temporary:
        return os.path.relpath(image.path.resolve(), folder.resolve())
    return (
        {"bytes": image.path.read_bytes(), "path": f"{image}.{image.format}"}
        if is_parquet
        else image.as_url()
    )


def refuse_to_replace(path: Path, overwrite: bool, source: str | None = None) -> None:
    """Raise if writing to `path` would replace the source, a folder, or a file that may not be overwritten."""
    if source and path.resolve() == Path(source).resolve():
        raise InputError(f"out: {path} is the file being split. Choose another folder.")
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"out: {path} exists. Choose another place, or pass --overwrite to replace a file.")
