"""A data set once it is read: its examples, how they were read, and what was dropped or cut on the way."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from reroll.data.layouts.config import TaskLayout
from reroll.data.layouts.images import unseen_image_columns
from reroll.data.layouts.known import READING_VERSION
from reroll.data.layouts.unused import plain_text_notice, unused_notice
from reroll.data.rows import columns
from reroll.errors import InputError
from reroll.images.image import Image
from reroll.records import Example
from reroll.terminal import log
from reroll.transcripts import plain


@dataclass(frozen=True)
class Data:
    name: str
    format: str
    layout: str
    uses: dict[str, str]  # for each part of an example, the column that it comes from
    rows: int  # as read, before any were dropped
    examples: list[Example]
    task: TaskLayout
    prompt_columns: tuple[str, ...] = ()
    joins_columns: bool = True  # whether passages and a system column were joined to the prompts
    reading_version: int = READING_VERSION  # the version of the rules by which the rows became prompts
    problem_columns: tuple[str, ...] = ()  # Rows that differ in one of these are different problems.
    dropped: Counter[str] = field(default_factory=Counter)  # rows, by reason
    cut: Counter[str] = field(default_factory=Counter)  # texts, by how

    @property
    def is_chat(self) -> bool:
        """Whether any prompt is a list of messages, and not plain text."""
        return any(not isinstance(example.prompt, str) for example in self.examples)

    @property
    def has_images(self) -> bool:
        return any(example.images for example in self.examples)

    def only(self, examples: list[Example]) -> "Data":
        """Return a copy that holds only these examples, and counts nothing as dropped or cut."""
        return replace(self, examples=examples, rows=len(examples), dropped=Counter(), cut=Counter())

    def problems(self) -> list[Hashable]:
        """Return a key for each example, which is equal for examples that ask the same thing.

        The built-in task gives the key of its own rows. For any other row it is the prompt's words.
        The row's images, and its values in `problem_columns`, are added to either.
        """
        return [self._problem(example) for example in self.examples]

    def _problem(self, example: Example) -> Hashable:
        """Return a key for what an example asks, with its values in `problem_columns` if it has any."""
        question = self.task.identity(example.columns) or _prompt_words(example)
        if example.images:
            question = (question, *(image.digest for image in example.images))
        values = [columns.lookup(example.columns, name) for name in self.problem_columns]
        if all(value is None for value in values):
            return question
        return (question, *map(str, values))

    def describe(self) -> dict[str, Any]:
        """Return what a run records of its data, by which a resumed run can read it in the same way and check it."""
        return {
            "name": self.name,
            "layout": self.layout,
            "joins_columns": self.joins_columns,
            "reading_version": self.reading_version,
            "fingerprint": self.fingerprint(),
            "rows": len(self.examples),
            "dropped": self.dropped,
            "cut": self.cut,
        }

    def fingerprint(self) -> str:
        """Return a digest of the rows, which is the same whatever file or format they came in."""
        encoder = json.JSONEncoder(default=_in_fingerprint, skipkeys=True)
        digest = hashlib.blake2b(digest_size=16)
        for example in self.examples:
            digest.update(encoder.encode(example.columns).encode())
        return digest.hexdigest()

    def note_unused(self, named: Collection[str] = ()) -> None:
        """Warn of the columns that the model will not see. Text is let pass if it is `named` by a reward or option."""
        unseen_images = self.note_unseen_images()
        used = {*self.uses.values(), *self.prompt_columns, *named, *self.task.column_names, *unseen_images}
        if self.has_images:
            used |= set(columns.IMAGES)
        notice = None
        if self.layout == "text":  # These rows have no prompt, and one column is trained on whole.
            notice = plain_text_notice(self.examples, self.uses["completion"], used)
        elif self.prompt_columns:
            notice = unused_notice(self.examples, used, self.prompt_columns)
        if notice:
            log.warning("%s: %s", self.name, notice)

    def note_unseen_images(self) -> list[str]:
        """Warn of the columns of pictures that the model will not see, and return their names."""
        unseen = unseen_image_columns(self.examples)
        if unseen:
            log.warning(
                "%s: the model will not see the images in %s. That takes a model with a vision tower and a "
                "processor, and a column named `image` or `images`.",
                self.name,
                ", ".join(unseen),
            )
        return unseen

    def note_dropped(self, dropped: Counter[str], remaining: int) -> None:
        """Count the rows that were left out, by reason, and warn of them. It is an error if none remain."""
        self.dropped.update(dropped)
        if not remaining:
            reasons = "; ".join(f"{reason} ({count})" for reason, count in self.dropped.items())
            raise InputError(
                f"{self.name} has no usable rows: {reasons}. Mend the rows, or raise the limit named."
            )
        for reason, count in dropped.items():
            log.warning("%s: dropped %d of %d rows: %s.", self.name, count, self.rows, reason)


def _in_fingerprint(value: Any) -> str:
    """Return what stands for a cell that JSON cannot hold: an image's content, or else only the name of its type."""
    return value.digest if isinstance(value, Image) else type(value).__name__


def _prompt_words(example: Example) -> str:
    """Return an example's prompt in lower case and with single spaces, less any system turn.

    An example with no prompt, such as plain text to train on, gives its completion instead.
    """
    prompt = example.prompt
    if not isinstance(prompt, str):
        prompt = [turn for turn in prompt if turn["role"] != "system"]
    text = plain(prompt) or plain(example.completion or "")
    return " ".join(text.casefold().split())
