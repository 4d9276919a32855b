"""What readers and layouts both need to know of the pictures in a row."""

from collections.abc import Callable
from typing import Any

from reroll.data.rows.cells import is_filled, structure_in
from reroll.images.values import unwrapped

# It says whether the model can see images, or None where there is no model. Finding that out is slow, so it is asked
# only once a row has one.
SeesImages = Callable[[], bool | None]


def sees_no_images() -> bool:
    return False


def listed(cell: Any) -> list[Any]:
    """Return the filled items of a cell that holds one picture, a list of them, or such a list written as text."""
    if isinstance(cell, str):
        cell = structure_in(cell) or cell
    items = cell if isinstance(cell, list | tuple) else [cell]
    # NaN is how pandas writes an empty cell.
    return [item for item in items if is_filled(unwrapped(item)) and not isinstance(item, float)]
