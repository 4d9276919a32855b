"""Rows from a Parquet file, which is measured before it is expanded."""

from collections.abc import Iterator
from typing import IO, Any

from reroll import limits
from reroll.data.rows.table import Row
from reroll.errors import InputError, first_line

_STREAMED = {"buffer_size": 2**16, "pre_buffer": False}  # Else a column's whole chunk is read for one row.
_ROWS_A_BATCH = 1024
_BYTES_A_BATCH = 8 * 2**20  # Rows that hold images are read fewer at a time.
_LEAST_BYTES_A_VALUE = 8
_LEAST_BYTES_AN_IMAGE = 1024


def parquet_rows(file: IO[bytes], size: int, name: str, max_rows: int | None) -> Iterator[Row]:
    """Yield a Parquet file's rows. First refuse it if `max_rows` of them would take far more memory than its `size`."""
    import pyarrow
    import pyarrow.parquet

    try:
        parquet = pyarrow.parquet.ParquetFile(file, **_STREAMED)
        wanted_rows = parquet.metadata.num_rows
        if max_rows:
            wanted_rows = min(wanted_rows, max_rows)
        _check_growth(file, parquet.metadata, wanted_rows, name, size)

        groups = map(parquet.metadata.row_group, range(parquet.metadata.num_row_groups))
        batch_size = max(1, min([wanted_rows, _ROWS_A_BATCH, *map(_rows_in_a_batch, groups)]))
        for batch in parquet.iter_batches(batch_size, use_threads=False):
            yield from batch.to_pylist()
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is not a whole Parquet file: {first_line(error)}. Copy or download it again."
        ) from None


def _rows_in_a_batch(group: Any) -> int:
    """Return how many rows of a row group take about `_BYTES_A_BATCH`, by the file's own account."""
    if not group.num_rows:
        return _ROWS_A_BATCH
    return max(1, _BYTES_A_BATCH * group.num_rows // max(1, group.total_byte_size))


def _check_growth(file: IO[bytes], metadata: Any, wanted_rows: int, name: str, size: int) -> None:
    """Refuse a Parquet file whose first rows would take more memory than a file of its size may.

    Two sums are checked against the limit. One is of the sizes in the file's metadata, which count a repeated text only
    once. The other counts every use of each text, and is measured without making the copies.
    """
    stated = limits.Allowance(name, size)
    measured = limits.Allowance(name, size)
    rows_left = wanted_rows
    for group_index in range(metadata.num_row_groups):
        if rows_left <= 0:
            return
        stated.spend(_stated_bytes(metadata, group_index))
        for batch in _unexpanded_batches(file, metadata, group_index, rows_left):
            measured.spend(sum(_expanded_bytes(array) for array in batch.columns))
            rows_left -= len(batch)
            if rows_left <= 0:
                return


def _stated_bytes(metadata: Any, group_index: int) -> int:
    """Return the memory that a row group needs by the file's own account: its stated size, or a slot for each value."""
    group = metadata.row_group(group_index)
    slot_bytes = 0
    for column in range(group.num_columns):
        bytes_a_value = max(_LEAST_BYTES_A_VALUE, metadata.schema.column(column).length)
        slot_bytes += group.column(column).num_values * bytes_a_value
    return max(group.total_byte_size, slot_bytes)


def _unexpanded_batches(file: IO[bytes], metadata: Any, group_index: int, max_rows: int) -> Iterator[Any]:
    """Read a row group with its texts kept as dictionaries, in which a repeated text takes memory only once."""
    import pyarrow.parquet

    group = metadata.row_group(group_index)
    dictionary_columns = []
    batch_size = min(2**16, _rows_in_a_batch(group))
    for column in range(group.num_columns):
        chunk = group.column(column)
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        if any("DELTA" in encoding for encoding in chunk.encodings) or _holds_many_images(chunk):
            # Arrow cannot keep the former as a dictionary, and one of the latter would grow to the whole column. So
            # only a few rows are expanded at once.
            batch_size = min(batch_size, 8)
        else:
            dictionary_columns.append(chunk.path_in_schema)

    reader = pyarrow.parquet.ParquetFile(
        file, metadata=metadata, read_dictionary=dictionary_columns, **_STREAMED
    )
    yield from reader.iter_batches(min(max_rows, batch_size), row_groups=[group_index], use_threads=False)


def _holds_many_images(chunk: Any) -> bool:
    """Whether a column's chunk is large in the file itself, and each of its values too."""
    stored_bytes = int(chunk.total_compressed_size)
    return stored_bytes >= max(_BYTES_A_BATCH, chunk.num_values * _LEAST_BYTES_AN_IMAGE)


def _expanded_bytes(array: Any) -> int:
    """Return the bytes that an Arrow array would take if each use of a repeated text had its own copy."""
    import pyarrow

    array = getattr(array, "storage", array)  # An extension type wraps a plain array.
    if isinstance(array, pyarrow.DictionaryArray):
        import pyarrow.compute

        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return pyarrow.compute.sum(lengths).as_py() or 0
    if isinstance(array, pyarrow.StructArray):
        return sum(_expanded_bytes(field) for field in array.flatten())
    if hasattr(array, "values"):  # It holds lists or maps.
        return _expanded_bytes(array.values)
    return array.nbytes
