"""The quickstart's questions: read where three people live, and say where one of them does."""

import random
from typing import Any

PEOPLE = ["Ann", "Ben", "Eva", "Joe", "Kim", "Lucy", "Max", "Omar", "Sam", "Tom"]
CITIES = ["Berlin", "Cairo", "Dublin", "Lima", "Madrid", "Oslo", "Paris", "Rome", "Tokyo", "Vienna"]
FACTS = 3


def questions(count: int, seed: int) -> list[dict[str, Any]]:
    """Return `count` rows, each with a prompt, the cities that it names, and the right one."""
    rng = random.Random(seed)
    return [_question(rng) for _ in range(count)]


def _question(rng: random.Random) -> dict[str, Any]:
    people = rng.sample(PEOPLE, FACTS)
    cities = rng.sample(CITIES, FACTS)
    facts = [f"{person} lives in {city}." for person, city in zip(people, cities, strict=True)]
    asked = rng.randrange(FACTS)
    prompt = " ".join([*facts, f"Where does {people[asked]} live?"])
    return {"prompt": prompt, "cities": cities, "answer": cities[asked]}
