"""Fitting token ids within the length limits. Whatever is cut or dropped is counted, for a report at the end."""

from collections import Counter
from dataclasses import dataclass

from reroll.conversation.encoder import Exchange
from reroll.errors import InputError
from reroll.images.tokens import has_images
from reroll.records import Example


@dataclass(frozen=True)
class Limits:
    """The most tokens in a prompt, and in a prompt with its completion. None sets no limit."""

    prompt_tokens: int | None
    total_tokens: int | None
    overlong: str  # what happens to a prompt that is too long: "error", "drop" or "truncate"


class LengthFitter:
    """Holds prompts and completions to the limits. `dropped` and `cut` count each reason, as a report words it."""

    def __init__(self, limits: Limits, bos_id: int | None) -> None:
        self._limits = limits
        self._bos_id = bos_id
        self.dropped: Counter[str] = Counter()
        self.cut: Counter[str] = Counter()

    def fit_prompt(self, example: Example, ids: list[int]) -> list[int] | None:
        """Return a prompt's ids within the length limit.

        If it is too long, the option `overlong` decides: "error" raises, "drop" returns None, and "truncate" keeps its
        end. A prompt that would lose some of an image to that is dropped.
        """
        if not ids:
            raise InputError(
                f"{example.where}: the prompt has no tokens under this tokenizer. Mend or remove the row."
            )
        limit = self._limits.prompt_tokens
        if limit is None or len(ids) <= limit:
            return ids
        if self._limits.overlong == "error":
            raise InputError(
                f"{example.where}: the prompt has {len(ids):,} tokens, and at most {limit:,} fit. Pass --overlong drop "
                "or --overlong truncate, or make room with max_prompt_tokens, max_new_tokens or max_length."
                + (" max_pixels makes its images shorter." if has_images(ids) else "")
            )
        if self._limits.overlong == "drop":
            self.dropped[f"the prompt has more than {limit:,} tokens (max_prompt_tokens)"] += 1
            return None
        # The count allows for a BOS token that is kept, and for the token that opens an image.
        if has_images(ids[: len(ids) - limit + 2]):
            self.dropped[f"cutting the prompt to {limit:,} tokens would cut an image (max_pixels)"] += 1
            return None
        self.cut[f"prompts to their last {limit:,} tokens"] += 1
        return self._last_tokens(ids, limit)

    def fit_completion(self, exchange: Exchange) -> Exchange:
        """Cut the end off a completion that is too long with its prompt.

        It loses its stop token too, so the model does not learn to stop there.
        """
        prompt, completion = exchange
        limit = self._limits.total_tokens
        if limit is None or len(prompt) + len(completion) <= limit:
            return exchange
        self.cut[f"completions at max_length, {limit:,} tokens with the prompt"] += 1
        room = max(0, limit - len(prompt))
        return Exchange(prompt, completion[:room])

    def _last_tokens(self, ids: list[int], count: int) -> list[int]:
        """Return the last `count` ids. A leading BOS token is kept as one of them, if there is room for more."""
        if ids[0] == self._bos_id and count > 1:
            return [ids[0], *ids[-(count - 1) :]]
        return ids[-count:]
