"""What `reroll inspect` says of a data set: how it was read, what was dropped, and its first example."""

from typing import Any

from reroll.data.examples import Data
from reroll.data.splits import count_problems
from reroll.images.values import with_each_image
from reroll.records import Example


def summarise(data: Data) -> dict[str, Any]:
    """Describe how a data set was read, and show its first example."""
    first = data.examples[0]
    return {
        "data": data.name,
        "format": data.format,
        "layout": data.layout,
        "chat": data.is_chat,
        "rows": data.rows,
        "kept": len(data.examples),
        "dropped": dict(data.dropped),
        "problems": count_problems(data),
        "columns": list(first.columns),
        "uses": data.uses,
        "example": _parts_of(first),
    }


def _parts_of(example: Example) -> dict[str, Any]:
    """Return the parts that an example has, each under the name by which users know it."""
    parts: dict[str, Any] = {"prompt": example.prompt}
    if example.rejected is None:
        parts["completion"] = example.completion
    else:
        parts["chosen"] = example.completion
        parts["rejected"] = example.rejected
    parts["answer"] = example.answer
    parts["images"] = list(example.images) or None
    return {name: with_each_image(value, str) for name, value in parts.items() if value is not None}
