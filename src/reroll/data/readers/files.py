"""Any source of data, as a table of rows.

A name is resolved to files or data sets, each file goes to the reader of its format, and each row is checked
against the limits on input. Only as much is read as `max_rows` needs.
"""

import io
import os
import re
from collections.abc import Collection, Generator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from reroll import limits
from reroll.data.layouts.known import MARKING_COLUMNS
from reroll.data.readers import column_types, decoding, locations, shapes
from reroll.data.readers.csv_rows import csv_rows, find_dialect, prompt_lines
from reroll.data.readers.image_cells import ImageCells
from reroll.data.readers.json_rows import json_rows
from reroll.data.readers.parquet_rows import parquet_rows
from reroll.data.readers.python_rows import python_rows
from reroll.data.readers.shapes import PlacedRows
from reroll.data.readers.xlsx_rows import xlsx_rows
from reroll.data.rows import columns, keypaths
from reroll.data.rows.images import SeesImages, sees_no_images
from reroll.data.rows.table import Row, Table
from reroll.errors import InputError, excerpt

_FORMATS = "JSON Lines, JSON, Parquet, CSV, TSV, .xlsx or .txt"
_SHEET_FORMATS = ("csv", "xlsx")  # All their cells are text.
_ONLY_USUAL_COLUMNS = columns.Expected()
# Files that are not read, by their first bytes: what each is, and what to do about it.
_REFUSED = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
    b"\xd0\xcf\x11\xe0": "an old or an encrypted workbook. Save it as .xlsx, with no password",
    b"ARROW1": "an Arrow file. Name the folder that `save_to_disk` wrote, or save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file. Name the folder that `save_to_disk` wrote, or save it as Parquet",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it",
    b"Rar!\x1a": "a RAR archive. Unpack it",
    b"{\\rtf": "rich text. Save it as plain text",
}
_TAR_MAGIC_OFFSET = 257


class _SourceRow(NamedTuple):
    format: str
    where: str
    row: Any
    folder: Path  # where its relative paths start


_SourceRows = Generator[_SourceRow, None, None]


def read_table(
    source: Any,
    expected: columns.Expected = _ONLY_USUAL_COLUMNS,
    max_rows: int | None = None,
    option: str = "data",
    answer_column: str | None = None,
    sees_images: SeesImages = sees_no_images,
) -> Table:
    """Read up to `max_rows` rows from a file or Hub name, a list of such names, or a Python object.

    `expected` and `answer_column` name columns beyond the usual ones, which help to find a header and to type cells.
    `option` is the option that gave the source, and is named in errors. If the model `sees_images`, they are checked.
    """
    answer_columns = set(columns.ANSWER)
    if answer_column:
        answer_columns.add(columns.normal(answer_column))
    known = _known_columns(expected) | answer_columns
    images = ImageCells(sees_images)
    name, source_rows = _open_source(source, known, max_rows, option, images)

    rows = []
    places = []
    sheet_rows = []
    formats: list[str] = []
    with closing(source_rows), images:
        for source_row in islice(source_rows, max_rows):
            row_format, where, row, folder = source_row
            _check_row(row, where)
            rows.append(row)
            places.append(where)
            if row_format not in formats:
                formats.append(row_format)
            if row_format in _SHEET_FORMATS:
                sheet_rows.append(source_row)
            else:
                images.check(row, where, folder)
        if not rows:
            raise InputError(f"{name} has no rows. Give {_FORMATS}, with one example a row.")
        if sheet_rows:
            rows_to_type = [sheet_row.row for sheet_row in sheet_rows] + _look_ahead(source_rows)
            column_types.give_types(rows_to_type, name, expected, answer_columns)
        for _, where, row, folder in sheet_rows:
            images.check(row, where, folder)

    column_types.open_json(rows, places, expected)
    return Table(name, " and ".join(formats), rows, places, images.has_found_some)


def _known_columns(expected: columns.Expected) -> set[str]:
    """Return the names by which a header or a row is recognised: the usual ones, and those that are expected."""
    known = {*columns.KNOWN, *MARKING_COLUMNS}
    for path in (*expected.texts, *expected.others):
        first_key = keypaths.steps(path)[0]
        known |= {columns.normal(path), columns.normal(first_key)}
    return known


def _open_source(
    source: Any, known: Collection[str], max_rows: int | None, option: str, images: ImageCells
) -> tuple[str, _SourceRows]:
    """Return a name for the source, and its rows, which are read only as they are taken."""
    if isinstance(source, str | os.PathLike):
        names = [os.fspath(source)]
    elif locations.are_sources(source):
        names = [os.fspath(item) for item in source]
    else:
        return option, _with_format("python", python_rows(images.undecoded(source), option, known))
    return ", ".join(names), _rows_of_names(names, known, max_rows, option, images)


def _look_ahead(remaining: _SourceRows) -> list[Row]:
    """Read some more rows of a CSV file or workbook past `max_rows`, only to help infer the columns' types.

    A column of 1, 2 and 1/2 is then text even if `max_rows` is 2. An error in these extra rows is ignored.
    """
    rows = []
    characters = 0
    with suppress(InputError):
        for row_format, _, row, _ in remaining:
            if row_format not in _SHEET_FORMATS:
                break
            characters += sum(len(cell) for cell in row.values())
            if characters > decoding.HEAD_CHARACTERS:
                break
            rows.append(row)
    return rows


def _check_row(row: Any, where: str) -> None:
    """Refuse a row that has no named fields, or is too long, or is nested too deeply."""
    if not isinstance(row, dict) or not all(type(key) is str for key in row):
        raise InputError(
            f'{where}: {excerpt(row)} is not a row. Each must have named fields, such as {{"prompt": "..."}}.'
        )

    # The row is walked one level of nesting at a time.
    level: list[Any] = list(row.values())
    characters = 0
    for _ in range(limits.MAX_NESTING):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict):
                next_level += value.values()
            elif isinstance(value, list):
                next_level += value
        if characters > limits.MAX_RECORD_CHARACTERS:
            raise limits.too_long(where)
        if not next_level:
            return
        level = next_level
    raise limits.too_deep(where)


def _with_format(row_format: str, rows: PlacedRows, folder: Path = Path()) -> _SourceRows:
    """Yield each row with its format and its place. A bare prompt or chat becomes a row of one column."""
    for where, row in shapes.with_bare_values_named(rows):
        yield _SourceRow(row_format, where, row, folder)


def _rows_of_names(
    names: list[str], known: Collection[str], max_rows: int | None, option: str, images: ImageCells
) -> _SourceRows:
    """Yield the rows of each file or data set that the names stand for. All are located before any is read."""
    located: list[locations.File | locations.Dataset] = []
    for name in names:
        located += locations.locate(name, option)

    for location in located:
        if isinstance(location, locations.Dataset):
            rows = shapes.numbered(images.undecoded(location.rows), location.name)
            yield from _with_format(location.format, rows)
            continue
        is_read_whole = max_rows is None
        # A pipe is not checked, since it can be read only once.
        if is_read_whole and location.path.is_file():
            decoding.check_growth(location.path)
        with decoding.open_bytes(location.path) as stream:
            row_format, rows = _file_rows(stream, location, known, max_rows)
            yield from _with_format(row_format, rows, location.path.parent)


def _file_rows(
    stream: io.BufferedReader, file: locations.File, known: Collection[str], max_rows: int | None
) -> tuple[str, PlacedRows]:
    """Tell an open file's format from its first bytes and its suffix. Return the format and the file's rows."""
    name = str(file.path)
    suffix = locations.suffix(file.path.name)
    first_bytes = stream.peek()
    _refuse_other_formats(first_bytes, name)

    is_zip = first_bytes.startswith(b"PK\x03\x04")
    is_parquet = first_bytes.startswith(b"PAR1") or suffix == ".parquet"
    if not is_zip and not is_parquet:
        return _text_rows(stream, name, suffix, known)

    # Both binary formats keep their index at the end, so their readers must be able to seek.
    size = file.path.stat().st_size
    seekable = stream if stream.seekable() else io.BytesIO(stream.read())
    if is_zip:
        return "xlsx", xlsx_rows(seekable, size, name, known, sheet=file.sheet)
    return "parquet", shapes.numbered(parquet_rows(seekable, size, name, max_rows), name)


def _refuse_other_formats(first_bytes: bytes, name: str) -> None:
    """Raise an error with a remedy if a file's first bytes show a format that is not read."""
    for magic, description in _REFUSED.items():
        if first_bytes.startswith(magic):
            raise InputError(f"{name} is {description}.")
    if first_bytes.startswith(b"ustar", _TAR_MAGIC_OFFSET):
        raise InputError(f"{name} is a tar archive. Unpack it, and name the folder.")


def _text_rows(
    stream: io.BufferedReader, name: str, suffix: str, known: Collection[str]
) -> tuple[str, PlacedRows]:
    """Tell whether a text file is JSON, CSV or one prompt a line. Return the format and the file's rows."""
    head, pieces = decoding.peek(decoding.pieces(stream, name))
    beginning = "".join(head).lstrip()[:200]
    if beginning.startswith("```"):
        raise InputError(
            f"{name} begins with a Markdown code fence. Remove the lines of ``` around the data."
        )
    if _is_json(beginning, suffix):
        return "json", json_rows(pieces, name, known)

    head, lines = decoding.peek(decoding.whole_lines(pieces, name))
    dialect = find_dialect(head, known, prefer_tabs=suffix in (".tsv", ".txt"))
    if suffix == ".txt" and not dialect.is_table:
        return "text", prompt_lines(lines, name)
    return "csv", csv_rows(head, lines, name, dialect)


def _is_json(beginning: str, suffix: str) -> bool:
    """Whether a text file is JSON, by its suffix or else by how its text begins."""
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    if suffix in (".csv", ".tsv"):
        return False
    if suffix == ".txt":
        # A prompt may begin with a bracket too, as in [INST], so here a quote must follow the brackets.
        return re.match(r'[\[{][\s\[{]*"', beginning) is not None
    return beginning.startswith(("[", "{"))
