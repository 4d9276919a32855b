"""A table holds the rows of a source as they were read, before anything is known of what they mean."""

from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    format: str
    rows: list[Row]
    places: list[str]  # each row's file, with its line or its number
    has_images: bool = False  # whether some row has the handle of one

    @property
    def columns(self) -> list[str]:
        """The names of all columns that any row has, in the order in which they first appear."""
        return column_names(self.rows)

    def where(self, index: int) -> str:
        """Say where a row came from, as in `train.jsonl, line 3`."""
        return self.places[index]


def column_names(rows: list[Row]) -> list[str]:
    """Return the names of all columns that any row has, in the order in which they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row))
