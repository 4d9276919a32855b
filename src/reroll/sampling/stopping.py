"""Where a completion ends, and what its text is."""

import math
from collections.abc import Callable, Iterable
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np

from reroll.errors import RerollError
from reroll.models.devices import FP16_REMEDY
from reroll.records import Completion
from reroll.sampling.interface import Groups, SamplingParams
from reroll.sampling.rows import DecodeRow

PARTIAL_CHARACTER = "\ufffd"  # what a tokenizer decodes some of a character's bytes to
_SPACES = ("▁", "<0x20>", " ")
_ANCHOR_WITHIN = 64  # tokens at the end of a prompt, among which one is a whole character
_KEPT_FINDERS = 64  # Each remembers a fact about every token that it has seen.


class StopCriteria:
    """A turn ends at a stop token, at a stop text of the run's or of its request's, or at its limit."""

    def __init__(
        self, tokenizer: Any, stop_ids: frozenset[int], params: SamplingParams, is_fp16: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._stop_texts = params.stop
        self._is_fp16 = is_fp16
        self._finder = lru_cache(_KEPT_FINDERS)(self._make_finder)
        self._halting_tokens = lru_cache(_KEPT_FINDERS)(self._find_halting_tokens)
        self.max_new_tokens = params.max_new_tokens
        self.watcher: Callable[[DecodeRow], None] | None = None  # It is called whenever a row has grown.

    def append(self, row: DecodeRow, tokens: list[int], logp: list[float]) -> bool:
        """Add what was drawn to `row`, up to where its turn ends. Returns whether it has ended."""
        start = len(row.ids)
        row.ids += tokens[: row.turn_room]

        # The row is cut behind its first stop token or stop text, if the new tokens complete one.
        finder = self._finder(row.stop)
        end = None
        if any(map(finder.may_stop, tokens)):
            end = finder.first_stop(row.ids, start, row.turn_start)
        if end is not None:
            del row.ids[end:]

        kept_logp = logp[: len(row.ids) - start]
        row.logp += kept_logp
        if not math.isfinite(sum(kept_logp)):
            raise RerollError(self._why_not_finite())
        if self.watcher:
            self.watcher(row)
        return end is not None or not row.turn_room

    def halting_tokens(self, rows: Iterable[DecodeRow]) -> frozenset[int]:
        """Return the tokens that may end one of these rows' turns. A split character's tokens are missed."""
        request_stops = {row.stop for row in rows}
        return self._halting_tokens(frozenset(chain(self._stop_texts, *request_stops)))

    def completion(
        self, prompt: list[int], ids: list[int], logp: list[float], stop: tuple[str, ...] = ()
    ) -> Completion:
        """The completion of these ids, whose text ends with its first stop text. `stop` adds to the run's."""
        finder = self._finder(stop)
        text = finder.cut_text(self._text(prompt, ids))
        is_truncated = finder.first_stop(ids, start=len(ids) - 1) is None
        return Completion(ids, text, is_truncated, logp)

    def turn(self, row: DecodeRow) -> Completion:
        """Return what a paused row drew in its last turn, as a completion."""
        start = row.turn_start
        context = row.prompt.ids + row.ids[:start]
        return self.completion(context, row.ids[start:], row.logp[start:], row.stop)

    def completions(self, groups: list[list[DecodeRow]]) -> Groups:
        """Turn each group of finished rows into a group of completions."""
        completions = []
        for rows in groups:
            completions.append([self.completion(row.prompt.ids, row.ids, row.logp, row.stop) for row in rows])
        return completions

    def cut(
        self, prompt: list[int], ids: list[int], logp: list[float], stop: tuple[str, ...] = ()
    ) -> Completion:
        """The completion of ids that another sampler drew, ended where ours would have ended it."""
        end = self._finder(stop).first_stop(ids, start=0)
        return self.completion(prompt, ids[:end], logp[:end], stop)

    def _make_finder(self, request_stop: tuple[str, ...]) -> "_StopFinder":
        """A finder of the run's stops and of a request's stop texts. An empty text stops nothing."""
        texts = tuple(text for text in self._stop_texts + request_stop if text)
        return _StopFinder(self._stop_ids, texts, self._decode)

    def _find_halting_tokens(self, texts: frozenset[str]) -> frozenset[int]:
        """Return the stop tokens, and the tokens that hold one of these texts or begin with an ending of one."""
        halting = set(self._stop_ids)
        for text in texts - {""}:
            endings = tuple(text[start:] for start in range(len(text)))
            for token, piece in enumerate(self._pieces):
                if text in piece or piece.startswith(endings):
                    halting.add(token)
        return frozenset(halting)

    @cached_property
    def _pieces(self) -> list[str]:
        """The text of every token. Each is decoded behind a copy of itself, since a first token may lose its space."""
        doubled = (self._decode([token, token]) for token in range(len(self._tokenizer)))
        return [text[len(text) // 2 :] for text in doubled]

    def _why_not_finite(self) -> str:
        """Return the error message for log-probs that are not finite, with the likeliest cause and its remedy."""
        if self._is_fp16:
            return (
                f"The model's logits are not finite, most likely because it overflows fp16. {FP16_REMEDY} "
                "If that does not help, its weights have diverged: lower lr, and start again."
            )
        return "The model's logits are not finite, so its weights have diverged. Lower lr, and start again."

    @cached_property
    def _hidden_ids(self) -> frozenset[int]:
        """The tokens that a text leaves out, such as padding. Other special tokens, such as <answer>, are shown."""
        named = (getattr(self._tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk"))
        return self._stop_ids | {token for token in named if token is not None}

    def _text(self, prompt: list[int], ids: list[int]) -> str:
        """The text that `ids` add to `prompt`."""
        shown = [token for token in ids if token not in self._hidden_ids]
        first_piece = self._tokenizer.convert_ids_to_tokens(shown[0]) if shown else None
        if first_piece and first_piece.startswith(_SPACES):
            return self._decode_after(prompt, shown)
        return self._decode(shown)

    def _decode_after(self, prompt: list[int], ids: list[int]) -> str:
        """Decode `ids` behind a token of the prompt, since SentencePiece drops the space that begins a text."""
        for anchor in reversed(prompt[-_ANCHOR_WITHIN:]):
            anchor_text = self._decode([anchor], skip_special=True)
            is_special = not anchor_text and bool(self._decode([anchor]))
            if is_special:
                break  # After a special token, that space is the tokenizer's own.
            if PARTIAL_CHARACTER in anchor_text:
                continue
            text = self._decode([anchor, *ids])
            if text.startswith(anchor_text):
                return text.removeprefix(anchor_text)
        return self._decode(ids)

    def _decode(self, ids: list[int], skip_special: bool = False) -> str:
        """Return the text of these ids, with its spaces exactly as the tokens have them."""
        array = np.array(ids, int)  # The tokenizer would check a list id by id.
        text = self._tokenizer.decode(
            array, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )
        return str(text)


class _StopFinder:
    """Finds stop tokens and stop texts among ids, and decodes as few of them as it can."""

    def __init__(
        self, stop_ids: frozenset[int], texts: tuple[str, ...], decode: Callable[[list[int]], str]
    ) -> None:
        self._stop_ids = stop_ids
        self._texts = texts
        self._decode = decode
        # A stop text spans at most one token for each of its bytes, and decoding needs one more for context.
        self._window = 1 + max((len(text.encode(errors="replace")) for text in texts), default=0)
        self.may_stop = cache(self._may_stop)

    def first_stop(self, ids: list[int], start: int, turn_start: int = 0) -> int | None:
        """Find the first id from `start` on that stops the row. Returns the row's length with it, or None.

        A stop text counts only if it lies wholly in the turn that begins at `turn_start`.
        """
        for end, token in enumerate(ids[start:], start + 1):
            if token in self._stop_ids:
                return end
            if self.may_stop(token):
                window_start = max(turn_start, end - self._window)
                tail = self._decode(ids[window_start:end])
                if any(stop in tail for stop in self._texts):
                    return end
        return None

    def cut_text(self, text: str) -> str:
        """Cut a text behind the stop text that is completed first. One without any is returned whole."""
        ends = [text.index(stop) + len(stop) for stop in self._texts if stop in text]
        return text[: min(ends, default=len(text))]

    def _may_stop(self, token: int) -> bool:
        """Whether this is a stop token, or could hold the last character of a stop text."""
        if token in self._stop_ids:
            return True
        if not self._texts:
            return False
        piece = self._decode([token, token])  # It is there twice, since a first token may lose its space.
        return PARTIAL_CHARACTER in piece or any(stop[-1] in piece for stop in self._texts)
