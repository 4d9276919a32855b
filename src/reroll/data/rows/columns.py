"""Column names: what people call things, and matching that forgives case and spaces."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

PROMPT = ("prompt", "problem", "question", "query", "instruction", "input", "context")
COMPLETION = ("completion", "response", "output")
DEMONSTRATION = (*COMPLETION, "gold_response", "summary", "solution", "answer")  # what SFT may learn from
CHOSEN = ("chosen", "chosen_response", "response_chosen")
REJECTED = ("rejected", "rejected_response", "response_rejected")
ANSWER = ("answer", "final_answer", "ground_truth", "gold", "solution", "label", "target")
CHAT = ("messages", "conversations", "conversation")
# What a question is about. It goes before a prompt that is only the question.
PASSAGE = ("context", "passage", "body", "article", "story", "document", "paragraph", "background")
SYSTEM = ("system", "system_prompt", "system_message")
HISTORY = ("history", "chat_history")
IMAGES = ("image", "images")
TOOLS = ("tools", "functions")
STRUCTURES = (*CHAT, "tools", "history", "reward_model")  # These hold lists or objects.
# For CSV files: TEXTS are never read as numbers, and KNOWN tell the header from a title above it.
TEXTS = frozenset((*PROMPT, *COMPLETION, *CHOSEN, *REJECTED, "gold_response", "summary", "text"))
KNOWN = TEXTS | {*ANSWER, "messages", "conversations"}


@dataclass(frozen=True)
class Expected:
    """Columns that a file may have, beyond the usual ones. They help to find its header and to type its cells."""

    texts: Collection[str] = ()  # These are never read as numbers.
    others: Collection[str] = ()
    integers: Collection[str] = ()  # These must hold whole numbers.


@lru_cache(maxsize=4096)
def normal(name: str) -> str:
    """Spell a column's name in lower case with underscores: `Final Answer` becomes `final_answer`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def find(available: Iterable[str], *names: str) -> str | None:
    """Return the available column that matches the earliest of `names`, spelt as its file spells it.

    Case and spacing do not matter, though an exact match wins.
    """
    columns = list(available)
    for name in names:
        if name in columns:
            return name
        for column in columns:
            if normal(column) == normal(name):
                return column
    return None


def lookup(row: Mapping[str, Any], *names: str) -> Any:
    """Return a row's value under the first of these names that it has, in any case and spacing, or None."""
    column = find(row, *names)
    return None if column is None else row[column]


def has_known(names: Iterable[Any], known: Collection[str]) -> bool:
    """Whether any of the names is a known column's, in any case and spacing."""
    return any(normal(str(name)) in known for name in names)
