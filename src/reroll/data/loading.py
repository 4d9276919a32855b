"""The one way in for data: any source, in any layout, to checked examples.

A row that cannot be used raises `SkipRow`, and is counted and dropped. One that is malformed raises `BadRow`, which
stops the reading with an error that names its place.
"""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from reroll.data.examples import Data
from reroll.data.layouts.config import DataConfig, Need, TaskLayout
from reroll.data.layouts.detector import Detector
from reroll.data.layouts.images import column_images, with_images_placed
from reroll.data.layouts.known import FIRST_VERSION_WITH_IMAGES, READING_VERSION
from reroll.data.layouts.layout import Layout, Parts
from reroll.data.layouts.messages import as_role, is_trained
from reroll.data.layouts.part_columns import PartColumns
from reroll.data.layouts.tools import as_tools, lists_its_tools, parsed
from reroll.data.readers.files import read_table
from reroll.data.rows import columns, keypaths
from reroll.data.rows.cells import is_filled
from reroll.data.rows.images import sees_no_images
from reroll.data.rows.table import Row, Table
from reroll.errors import BadRow, InputError, SkipRow
from reroll.records import Example, Text
from reroll.terminal import log
from reroll.transcripts import plain

_ROWS_TO_COMPARE = 100  # between an older reading and today's


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Pause the garbage collector. Rows hold no cycles, and looking for them makes reading slower than linear."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def read_examples(
    source: Any, config: DataConfig, need: Need, option: str = "data", *, task: TaskLayout
) -> Data:
    """Read a source as examples that have what the command needs. `option` is the one that named the source."""
    is_main_data = option == "data"  # Other data, such as `eval_data`, is not cut to `max_rows`.
    expected = columns.Expected(
        texts=config.named_columns, others=task.column_names, integers=task.integer_columns
    )
    max_rows = config.max_rows if is_main_data else None
    sees_images = (
        config.sees_images if config.reading_version >= FIRST_VERSION_WITH_IMAGES else sees_no_images
    )
    table = read_table(source, expected, max_rows, option, config.answer_column, sees_images)

    detector = Detector(table, config, need, task)
    layout = detector.layout()
    _require_parts(layout, detector.located, need)
    reader = _ExampleReader(layout, detector.located, need, config.has_episodes, table.has_images)
    examples, dropped = reader.read_all(table)

    data = Data(
        name=table.name,
        format=table.format,
        layout=layout.name,
        uses=reader.columns_used(),
        rows=len(table.rows),
        examples=examples,
        task=task,
        prompt_columns=layout.prompt_columns,
        joins_columns=config.joins_columns,
        reading_version=config.reading_version,
    )
    data.note_dropped(dropped, remaining=len(examples))
    if is_main_data and detector.located.later_turns:
        _note_later_turns(table, detector.located.later_turns)
    # A resumed run reads its rows by the rules of the release that began it, which may be out of date.
    if is_main_data and config.reading_version < READING_VERSION:
        newest = replace(config, reading_version=READING_VERSION)
        _note_newer_reading(table, layout, Detector(table, newest, need, task))
    return data


def _require_parts(layout: Layout, located: PartColumns, need: Need) -> None:
    """Raise if the data has no column for the completions or the preference pairs that the command needs.

    The need "output" is for completions to score, and "demonstration" for ones to imitate, which a chosen reply can be.
    """
    has_pairs = "chosen" in layout.uses
    has_completions = "completion" in layout.uses
    if need == "pair" and not has_pairs:
        remedy = "--chosen-column and --rejected-column, or data that has pairs"
        raise located.missing("chosen or rejected", remedy)
    if need == "output" and not has_completions:
        raise located.missing("completion", "--completion-column NAME")
    if need == "demonstration" and not has_completions and not has_pairs:
        raise located.missing("completion", "--completion-column NAME")


class _ExampleReader:
    """Turns one table's rows into examples, and checks each against what the command needs."""

    def __init__(
        self, layout: Layout, located: PartColumns, need: Need, has_episodes: bool, has_images: bool
    ) -> None:
        self._layout = layout
        self._located = located
        self._need = need
        self._has_episodes = has_episodes
        self._has_images = has_images
        is_plain_text = layout.name == "text"
        self._needs_a_prompt = need != "output" and not is_plain_text
        self._has_template_kwargs = bool(located.tools or located.template_kwargs) and not is_plain_text
        self._has_seen_tools = False

    def read_all(self, table: Table) -> tuple[list[Example], Counter[str]]:
        """Return the examples of a table's usable rows, and how many rows were dropped for each reason."""
        examples = []
        dropped = Counter[str]()
        for row, where in zip(table.rows, table.places, strict=True):
            try:
                examples.append(self._read(row, where))
            except SkipRow as reason:
                dropped[str(reason)] += 1
            except BadRow as problem:
                raise InputError(f"{where}: {problem}.") from None
        return examples, dropped

    def columns_used(self) -> dict[str, str]:
        """Return the column that each part came from, in the rows that have been read."""
        uses = dict(self._layout.uses)
        if self._located.named_answer:
            uses["answer"] = self._located.named_answer
        if self._located.tools and self._has_seen_tools:
            uses["tools"] = self._located.tools
        return uses

    def _read(self, row: Row, where: str) -> Example:
        """Turn one row into an example, or raise `SkipRow` or `BadRow`."""
        template_kwargs = self._template_kwargs(row) if self._has_template_kwargs else None
        prompt, completion, rejected = self._layout.read(row)
        plain_prompt = prompt if isinstance(prompt, str) else None
        images = column_images(row) if self._has_images else []
        if self._has_episodes:  # The environment may write all of the prompt.
            prompt = as_role(prompt, "user") or [{"role": "user", "content": ""}]
        elif self._needs_a_prompt and not plain(prompt).strip() and not images:
            raise SkipRow("the prompt is empty")
        self._check_replies(row, prompt, completion, rejected)

        has_a_chat = isinstance(prompt, list) or isinstance(completion, list) or isinstance(rejected, list)
        if has_a_chat or template_kwargs is not None:
            prompt, completion, rejected = _as_chats(prompt, completion, rejected)
        if template_kwargs and isinstance(template_kwargs.get("tools"), list):
            self._has_seen_tools = True
            if lists_its_tools(prompt, template_kwargs["tools"]):
                del template_kwargs["tools"]  # The template would describe them a second time.

        if self._has_images:
            (prompt, completion, rejected), images = with_images_placed(
                Parts(prompt, completion, rejected), images
            )

        answer = self._located.answer_in(row)
        return Example(
            prompt, row, where, completion, rejected, answer, template_kwargs, plain_prompt, tuple(images)
        )

    def _template_kwargs(self, row: Row) -> dict[str, Any] | None:
        """Return what a row hands to the chat template beside its messages, such as its tools, or None if nothing."""
        column = self._located.template_kwargs
        cell = row.get(column) if column else None
        kwargs = parsed(cell or {})
        if not isinstance(kwargs, dict):
            raise BadRow(
                f'{column} is not a JSON object. Write it as one, such as {{"enable_thinking": false}}'
            )
        tools = as_tools(keypaths.value_at(row, self._located.tools) or [])
        if tools:
            kwargs["tools"] = tools
        return kwargs or None

    def _check_replies(self, row: Row, prompt: Text, completion: Text | None, rejected: Text | None) -> None:
        """Raise if a row lacks a completion that is needed, has nothing to imitate, or is a pair of equal replies."""
        if completion is None:
            if self._need in ("demonstration", "output"):
                raise BadRow(
                    "there is no completion. Give one (a chat must end with an assistant turn), or remove the row"
                )
        elif self._need == "demonstration":
            _check_demonstration(row, prompt, completion)
        elif self._need in ("pair", "anything") and completion == rejected:
            raise SkipRow("chosen and rejected are the same")


def _check_demonstration(row: Row, prompt: Text, completion: Text) -> None:
    """Raise `SkipRow` if a row has nothing to learn from: its completion is labelled bad, empty, or all masked."""
    if columns.lookup(row, "label") is False:
        raise SkipRow("the completion is labelled as bad")

    reply = as_role(completion, "assistant")
    if not plain(completion).strip() and not any("tool_calls" in turn for turn in reply):
        raise SkipRow("the completion is empty")

    chat = as_role(prompt, "user") + reply
    has_masks = any("weight" in turn for turn in chat)
    if has_masks and not any(is_trained(turn) for turn in chat):
        raise SkipRow("every assistant turn is masked")


def _as_chats(prompt: Text, completion: Text | None, rejected: Text | None) -> Parts:
    """Make a list of messages of each text that is there: the prompt is the user's, and a reply the assistant's."""
    if completion is not None:
        completion = as_role(completion, "assistant")
    if rejected is not None:
        rejected = as_role(rejected, "assistant")
    return Parts(as_role(prompt, "user"), completion, rejected)


def _note_later_turns(table: Table, path: str) -> None:
    """Warn that some rows script further user messages, at the key path `path`, which the prompts leave out."""
    count = sum(is_filled(keypaths.value_at(row, path)) for row in table.rows)
    log.warning(
        "%s: %d rows have later turns, from %s on. Only the first is the prompt; an environment can give the rest.",
        table.name,
        count,
        path,
    )


def _note_newer_reading(table: Table, layout: Layout, newer: Detector) -> None:
    """Warn if today's rules for reading data would give other examples than the older ones that a resumed run keeps.

    Only the first rows are compared. If today's rules refuse them, that is no concern of this run.
    """
    with suppress(InputError, BadRow, SkipRow):
        newer_layout = newer.layout()
        if any(newer_layout.read(row) != layout.read(row) for row in table.rows[:_ROWS_TO_COMPARE]):
            log.warning(
                "%s is read as it was when this run began, so that its held-out rows stay the same. "
                "A new run would read it differently, as `reroll inspect` shows.",
                table.name,
            )
