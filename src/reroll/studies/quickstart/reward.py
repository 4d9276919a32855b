"""The quickstart's reward. Change it, and train again by passing recipe.toml to `reroll train`."""


def correct(completions: list[str], cities: list[list[str]], answer: list[str]) -> list[float]:
    """Give 1 to each reply that names the right city and neither of the others, and 0 to the rest.

    `cities` and `answer` are columns of the data, with one value for each completion.
    """
    rewards = []
    for completion, choices, right in zip(completions, cities, answer, strict=True):
        named = [city for city in choices if city in completion]
        rewards.append(float(named == [right]))
    return rewards
