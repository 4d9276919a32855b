"""Keeping the special tokens that a message spells as text.

A tool's reply may hold `<|im_end|>`. Encoded as it stands, that would end its turn, and could begin another's. So such
words are replaced by stand-ins before the chat template runs, and are encoded letter by letter afterwards.
"""

import re
from typing import Any

from reroll.images.marks import MARK, texts_of
from reroll.records import Message

_MARK = "\ue000"  # This character is of private use, so no template or tokenizer gives it a meaning.
_STAND_IN = re.compile(f"{_MARK}([0-9]+){_MARK}")


def special_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the text of each of a tokenizer's special tokens, by its id."""
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}


def encode_as_text(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of a text, in which no word stands for a special token."""
    return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))


class Quoting:
    """Keeps a special token that a message spells out, such as `<|im_end|>`, from being encoded as that token."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A regex takes the first alternative that matches, so a token must come before any that is its prefix.
        longest_first = sorted(special_tokens(tokenizer).values(), key=len, reverse=True)
        # Hiding the mark too means that no text can fake a placeholder.
        self._words = [_MARK, *longest_first]
        self._any_word = re.compile("|".join(map(re.escape, self._words)))

    def hide(self, value: Any) -> Any:
        """Replace each special token in a text, or in nested lists and dicts of texts, by a numbered placeholder."""
        if isinstance(value, str):
            return self._any_word.sub(self._stand_in, value)
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return value

    def hidden_content(self, message: Message) -> str:
        """Return a message's text with its special tokens hidden. The marks of its images stay, whatever they spell."""
        return MARK.join(self.hide(texts_of(message)))

    def encode(self, text: str) -> list[int]:
        """Tokenise a rendered chat that holds the placeholders which `hide` made.

        The template's own special tokens are encoded as such. Each placeholder becomes its word, encoded as plain text.
        """
        ids: list[int] = []
        # The parts alternate between the template's text and the number of a hidden word.
        for index, part in enumerate(_STAND_IN.split(text)):
            if index % 2:
                ids += encode_as_text(self._tokenizer, self._words[int(part)])
            else:
                ids += self._tokenizer.encode(part, add_special_tokens=False, verbose=False)
        return ids

    def _stand_in(self, word: re.Match[str]) -> str:
        return f"{_MARK}{self._words.index(word[0])}{_MARK}"
