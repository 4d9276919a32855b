"""Write options.md from the options themselves: python docs/write_options.py"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic.fields import FieldInfo

from reroll.api import COMMANDS
from reroll.options.base import Options
from reroll.options.listing import help_text, in_order, topic_of, topic_rank

HEAD = """# Options

An option has one name: `group_size` in Python and in a recipe, `--group-size` as a flag. Flags override the recipe.
A recipe is flat TOML for one command, or has a table for each command, with shared options at the top.
Every command also takes `--json`, which makes standard output one JSON object.

Exit codes: 0 for success, 2 for bad input, 1 for a run that could not go on, and 128 plus the signal for a stop.

<!-- docs/write_options.py writes this page from the code. -->
"""
COLUMNS = ("Option", "Default", "Meaning")

Cells = tuple[str, str, str]


def _shown_default(field: FieldInfo) -> str:
    """Return an option's default as the page shows it. An empty one is left blank."""
    if field.is_required():
        return "required"
    if field.default in (None, []):
        return ""
    if isinstance(field.default, bool):
        return f"`{str(field.default).lower()}`"
    return f"`{field.default}`"


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a Markdown table of options, and a blank one after them."""
    body = [f"| {' | '.join(row)} |" for row in rows]
    return [f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", *body, ""]


def _rows_of(options: type[Options]) -> dict[str, Cells]:
    """Return the cells of each option of a command, by its name, with the essential ones first."""
    fields = {name: options.model_fields[name] for name in in_order(options)}
    return {name: (f"`{name}`", _shown_default(field), help_text(field)) for name, field in fields.items()}


def _section_of_train(train: type[Options]) -> list[str]:
    """Return the lines on `train`, with a table for each topic."""
    rows_of_topic = defaultdict(list)
    for name, cells in _rows_of(train).items():
        rows_of_topic[topic_of(train, name)].append(cells)

    lines = ["## reroll train\n", f"{train.__doc__} Most runs need only the essentials.\n"]
    for topic in sorted(rows_of_topic, key=topic_rank):
        lines += [f"### {topic}\n", *_table(rows_of_topic[topic])]
    return lines


def _section_of_other(options: type[Options], train: type[Options]) -> list[str]:
    """Return the lines on another command. Its options that mean what they do in `train` are only named."""
    lines = [f"## reroll {options.command}\n", f"{options.__doc__}\n"]
    if options.table:  # It takes another command's options.
        return lines

    rows = _rows_of(options)
    rows_of_train = _rows_of(train)
    shared = [name for name, cells in rows.items() if cells == rows_of_train.get(name)]
    own_rows = [cells for name, cells in rows.items() if name not in shared]
    if own_rows:
        lines += _table(own_rows)
    if shared:
        names = ", ".join(f"`{name}`" for name in shared)
        lines.append(f"As in [`train`](#reroll-train): {names}.\n")
    return lines


def page() -> str:
    train = Options.commands["train"]
    lines = [HEAD, *_section_of_train(train)]
    for command in COMMANDS:
        if command != "train":
            lines += _section_of_other(Options.commands[command], train)
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page(), encoding="utf-8")
