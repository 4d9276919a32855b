"""Other libraries' layouts, each as the key paths at which it keeps the parts of an example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reroll.data.rows import columns
from reroll.data.rows.keypaths import has_values, steps

# This is raised whenever rows that a release accepted come to give other prompts. A run's holdout goes by
# its prompts, so a resumed run keeps the version with which it began.
READING_VERSION = 4
FIRST_VERSION_WITH_SEEDS = 3  # From this one on, a row's seed may be part of its problem.
FIRST_VERSION_WITH_IMAGES = 4


@dataclass(frozen=True)
class KnownLayout:
    """Another library's data format, as the key path at which it keeps each part of an example.

    A part that has no path here, or nothing at its path, is looked for under its usual column names.
    """

    name: str
    marks: tuple[str, ...]  # The layout applies where all these paths lead to a value.
    prompt: str | None = None
    system: str | None = None
    tools: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    answer: str | None = None
    later_turns: str | None = None  # what the user says after the first reply, which no prompt can hold
    since: int = 2  # the reading version that brought it


KNOWN_LAYOUTS = (
    KnownLayout("verl", ("reward_model.ground_truth",), answer="reward_model.ground_truth", since=1),
    KnownLayout("skyrl", ("reward_spec.ground_truth",), answer="reward_spec.ground_truth"),
    KnownLayout(
        "nemo-gym",
        ("responses_create_params.input",),
        prompt="responses_create_params.input",
        system="responses_create_params.instructions",
        tools="responses_create_params.tools",
        answer="expected_answer",
    ),
    KnownLayout(
        "bfcl", ("question.0.0.role",), prompt="question.0", tools="function", later_turns="question.1"
    ),
    KnownLayout(
        "openai-preference",
        ("preferred_output", "non_preferred_output"),
        prompt="input.messages",
        tools="input.tools",
        chosen="preferred_output",
        rejected="non_preferred_output",
    ),
    KnownLayout(
        "ms-swift", ("messages", "rejected_messages"), chosen="messages", rejected="rejected_messages"
    ),
    KnownLayout(
        "ms-swift", ("messages", "rejected_response"), chosen="messages", rejected="rejected_response"
    ),
    KnownLayout(
        "ms-swift", ("response", "rejected_response"), chosen="response", rejected="rejected_response"
    ),
)
# The columns that mark a layout. In a sheet they tell the header from a title above it, as `columns.KNOWN` does.
MARKING_COLUMNS = {steps(mark)[0] for layout in KNOWN_LAYOUTS if layout.since > 1 for mark in layout.marks}


def matching_layouts(
    rows: Sequence[Mapping[str, Any]], available: Sequence[str], version: int = READING_VERSION
) -> list[KnownLayout]:
    """Return the other libraries' formats that these rows are in. `available` has the names of their columns.

    A format matches if each key path in its `marks` has a value in some row. Formats that were added after `version`
    are passed over, so that a resumed run reads its data as it did at first.
    """
    has_usual_pairs = any(has_values(rows, available, name) for name in columns.CHOSEN)
    matching = []
    for layout in KNOWN_LAYOUTS:
        if layout.since > version:
            continue
        if layout.chosen and has_usual_pairs:
            continue  # A column named `chosen` wins over a library's own place for pairs.
        if all(has_values(rows, available, mark) for mark in layout.marks):
            matching.append(layout)
    return matching


def is_one_row(document: Mapping[str, Any]) -> bool:
    """Whether a file's only JSON object is one row in a library's format that nests its prompt, such as NeMo Gym's.

    Such a row could otherwise be mistaken for a whole table. An object that holds only lists is a table of columns.
    """
    if all(isinstance(value, list) for value in document.values()):
        return False
    layouts = matching_layouts([document], list(document))
    return any(layout.prompt for layout in layouts)
