"""The quickstart's reward. Change it, and train again by passing recipe.toml to `reroll train`."""

FEWEST_WORDS = 5
MOST_WORDS = 10


def short(completions: list[str], thing: list[str]) -> list[float]:
    """Score each completion. `thing` is a column of the data, with one value for each."""
    return [_score(text, name) for text, name in zip(completions, thing, strict=True)]


def _score(text: str, thing: str) -> float:
    """Give 1 to a whole sentence about the thing that keeps the limit, and partial credit to a longer one."""
    word_count = len(text.split())
    # Without these checks, "A kite." or "A kite is a kite." would be a perfect answer.
    if word_count < FEWEST_WORDS or text.lower().count(thing) != 1 or not text.endswith("."):
        return 0.0
    return min(1.0, MOST_WORDS / word_count)
