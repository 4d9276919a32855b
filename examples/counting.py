"""Teach SmolVLM-256M-Instruct to count red circles, on pictures that this script draws: python examples/counting.py

It runs on a CPU. Each picture goes through the vision tower once, however many answers and updates use it.
"""

import argparse
import random
import re

from PIL import Image, ImageDraw

import reroll

QUESTION = "How many red circles are there? Answer with a number."
SIDE = 512  # pixels
CELLS = 4  # Each shape has a cell of a grid to itself, so that none covers another.
MOST_MISS = 4  # A count that is this far off gets no credit.


def problem(seed: int) -> dict:
    """Draw one to four red circles among two to four blue ones. The model begins by counting the blue ones too."""
    rng = random.Random(seed)
    red_count = rng.randint(1, 4)
    colours = ["red"] * red_count + ["blue"] * rng.randint(2, 4)
    cells = rng.sample(range(CELLS * CELLS), len(colours))

    picture = Image.new("RGB", (SIDE, SIDE), "white")
    for colour, cell in zip(colours, cells, strict=True):
        centre = [(index + rng.uniform(0.4, 0.6)) * SIDE / CELLS for index in divmod(cell, CELLS)]
        ImageDraw.Draw(picture).circle(centre, radius=rng.randint(28, 44), fill=colour)
    return {"prompt": QUESTION, "image": picture, "answer": str(red_count)}


def close(completions: list[str], answer: list[str]) -> list[float]:
    """Give partial credit, so that a group of wrong counts still shows which way to go."""
    rewards = []
    for completion, right in zip(completions, answer, strict=True):
        number = re.search(r"\d+", completion)
        miss = abs(int(number[0]) - int(right)) if number else MOST_MISS
        rewards.append(1 - min(miss, MOST_MISS) / MOST_MISS)
    return rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument(
        "--pictures", type=int, default=64, help="to train on, and as many again are held out"
    )
    parser.add_argument("--out", default="runs/counting")
    arguments = parser.parse_args()

    first_seed = arguments.seed * 2 * arguments.pictures
    run = reroll.train(
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        data=[problem(first_seed + number) for number in range(2 * arguments.pictures)],
        holdout=arguments.pictures,
        reward=["exact", close],
        temperature=1.5,  # The model is very sure of its counts, and at 1 would seldom try another.
        chat=True,
        max_pixels=SIDE * SIDE,  # The picture is then one tile of 64 tokens, and not 17.
        max_new_tokens=4,
        prompts_per_round=8,
        group_size=8,
        lora_rank=16,
        rounds=arguments.rounds,
        eval_samples=1,
        seed=arguments.seed,
        out=arguments.out,
    )
    before, *_, after = run.evaluations
    print(
        f"Greedy accuracy on held-out pictures: {before['greedy']:.2f} before, {after['greedy']:.2f} after."
    )


if __name__ == "__main__":
    main()
