"""What is known of the data before it is read: the command's need, the user's options and the built-in task's rows."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from reroll.data.layouts.known import READING_VERSION
from reroll.data.layouts.prompt_templates import PLACEHOLDER
from reroll.data.rows.images import SeesImages, sees_no_images
from reroll.data.rows.table import Row

# What a command needs from a row. "output" is a completion to score, which is never the gold answer.
Need = Literal["anything", "prompt", "demonstration", "pair", "output"]


@dataclass(frozen=True)
class DataConfig:
    """What the user's options say about the columns."""

    prompt_column: str | None = None
    completion_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    answer_column: str | None = None
    prompt_template: str | None = None
    max_rows: int | None = None
    # Whether passages and a system column are joined to the prompt. Only a resumed older run leaves them out.
    joins_columns: bool = True
    reading_version: int = READING_VERSION  # A resumed run keeps the one with which it began.
    has_episodes: bool = False  # An environment may then write all of a prompt.
    has_agent: bool = False  # It writes its own prompts, so the rows need none.
    sees_images: SeesImages = field(default=sees_no_images, compare=False)

    @property
    def named_columns(self) -> list[str]:
        """The columns of text that the user has named, in an option of their own or in the prompt template."""
        options = [self.prompt_column, self.completion_column, self.chosen_column, self.rejected_column]
        in_template = PLACEHOLDER.findall(self.prompt_template or "")
        return [name for name in options if name] + in_template


@dataclass(frozen=True)
class TaskLayout:
    """The rows of a built-in task, such as Countdown. They state a problem in their columns, and need no prompt."""

    columns: tuple[tuple[str, ...], ...]  # each column under all its names
    integer_columns: tuple[str, ...]
    prompt: Callable[[Row], str]
    identity: Callable[[Row], Hashable | None]  # It gives None for a row that is not the task's.

    @property
    def column_names(self) -> list[str]:
        """Every name that any of the task's columns may have."""
        return [name for names in self.columns for name in names]
