"""The problems of each task, in a fixed random order, and the rewards that score them."""

import itertools
import json
import os
import random
import re
from pathlib import Path
from typing import Any

Row = dict[str, Any]
MOST_ROWS = 1000

ANIMALS = [
    "dog", "cat", "horse", "cow", "fish", "bird", "bear", "wolf", "sheep", "pig",
    "mouse", "rat", "lion", "fox", "duck", "snake",
]  # fmt: skip
THINGS = [
    "table", "chair", "car", "book", "door", "phone", "house", "road", "cup", "box",
    "bed", "lamp", "wall", "shoe", "key", "ball", "tree", "stone", "hat", "ship",
]  # fmt: skip
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "brown", "pink", "purple", "grey"]


def _digits(count: int) -> list[str]:
    """Return different runs of so many digits."""
    numbers = random.Random(0).sample(range(10**count), MOST_ROWS)
    return [str(number).zfill(count) for number in numbers]


def _word_lists(words: list[str], count: int) -> list[list[str]]:
    """Return lists of so many words. No two have the same words, in any order."""
    generator = random.Random(0)
    chosen = generator.sample(list(itertools.combinations(words, count)), MOST_ROWS)
    return [generator.sample(combination, count) for combination in chosen]


def largest() -> list[Row]:
    """Name the largest of four numbers of two digits, after one example."""
    numbers = [str(number) for number in range(10, 60)]
    return [
        {"prompt": f"max 25 71 48 13 = 71\nmax {' '.join(chosen)} =", "answer": f" {max(chosen)}"}
        for chosen in _word_lists(numbers, 4)
    ]


def sorting() -> list[Row]:
    """Sort three digits, after one example."""
    return [
        {"prompt": f"sort 5 2 7 = 2 5 7\nsort {' '.join(digits)} =", "answer": f" {' '.join(sorted(digits))}"}
        for digits in _digits(3)
    ]


def kinds() -> list[Row]:
    """Pick the animal, the thing or the colour from three words, after one example."""
    generator = random.Random(0)
    triples = generator.sample(list(itertools.product(ANIMALS, THINGS, COLOURS)), MOST_ROWS)
    rows = []
    for triple in triples:
        kind, answer = generator.choice(list(zip(("animal", "thing", "colour"), triple, strict=True)))
        words = " ".join(generator.sample(triple, 3))
        rows.append({"prompt": f"pen goat orange, animal: goat\n{words}, {kind}:", "answer": f" {answer}"})
    return rows


def share_in_place(completions: list[str], answer: list[str]) -> list[float]:
    """Return the share of each answer's words that the completion has in the same place."""
    shares = []
    for completion, gold in zip(completions, answer, strict=True):
        gold_words = gold.split()
        matches = [word == gold_word for word, gold_word in zip(completion.split(), gold_words, strict=False)]
        shares.append(sum(matches) / len(gold_words))
    return shares


def sentences() -> list[Row]:
    """Write a sentence about each of four things."""
    rows = []
    for words in _word_lists(ANIMALS + THINGS, 4):
        request = f"Write one short sentence about each: {', '.join(words)}."
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": request}]
        rows.append({"prompt": messages, "words": words})
    return rows


def share_with_own_sentence(completions: list[list[dict[str, str]]], words: list[list[str]]) -> list[float]:
    """Return the share of the wanted words that are the only one in a finished sentence of four words or more."""
    shares = []
    for (reply,), wanted in zip(completions, words, strict=True):
        covered = set()
        for sentence in re.findall(r"[^.!?]+[.!?]", reply["content"].lower()):
            sentence_words = re.findall("[a-z]+", sentence)
            named = set(sentence_words) & set(wanted)
            if len(sentence_words) >= 4 and len(named) == 1:
                covered |= named
        shares.append(len(covered) / len(wanted))
    return shares


def hunts() -> list[Row]:
    """Find which of three words is the secret one, after one game as an example."""
    example = "sky goat pen: goat? No: sky? No: pen? Yes"
    generator = random.Random(1)
    return [
        {"prompt": f"{example}\n{' '.join(words)}:", "secret": generator.choice(words)}
        for words in _word_lists(ANIMALS + THINGS, 3)
    ]


class Hunt:
    """A game that ends when the secret word is said. Three guesses always win it, if none is wasted."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def init(self, prompt: list[dict[str, str]]) -> tuple[list[dict[str, str]], dict[str, Any]]:
        return prompt, {}

    def step(self, text: str) -> dict[str, Any]:
        is_right = text.strip() == self._secret
        return {"observations": [{"role": "user", "content": "? No:"}], "reward": is_right, "done": is_right}


def openings() -> list[Row]:
    """Go on from the first six words of a sentence, out of the Reddit posts that CONTRIBUTING.md describes."""
    posts = Path(os.environ["REROLL_DATA"], "summaries/posts.jsonl")
    beginnings = set()
    for line in posts.read_text().splitlines():
        for sentence in re.split(r"(?<=[.!?])\s+", json.loads(line)["instruction"]):
            words = sentence.split()
            if len(words) > 10 and words[0][0].isupper():
                beginnings.add(" ".join(words[:6]))
    return [{"prompt": text} for text in random.Random(0).sample(sorted(beginnings), len(beginnings))]
