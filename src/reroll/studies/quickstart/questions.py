"""The quickstart's questions: say what a thing is, within a limit of words that the model begins by ignoring."""

import random
from typing import Any

_THINGS = """
    badger bakery balloon banjo barn basket beach beaver bicycle blanket boat bridge broom bucket butcher cabin
    cactus camel camera candle canoe canyon carpenter carrot castle cave cello chair cherry chimney church clock
    cloud comet compass crab crane crown curtain dentist desert dictionary doctor dolphin donkey drum falcon farmer
    ferry flute forest fountain fox frog garden giraffe glacier glove goat guitar hammer harbour harp hedgehog
    helmet horse hospital jacket judge jungle kettle kitchen kite ladder lake lamp lawyer lemon library lighthouse
    lion lizard magnet mango map meadow microscope mirror monkey mountain museum mushroom needle nurse painter
    parrot peach pencil penguin piano pillow pilot planet poem potato pumpkin pyramid rabbit radio rainbow river
    robot rocket rose saddle sailor sandwich school shark shovel snail spider spoon squirrel stadium submarine
    swan teacher telescope tent theatre tiger tomato tornado tractor train trumpet tulip tunnel turtle valley
    village violin volcano wallet waterfall whale wheel windmill wolf zebra
"""


def questions(seed: int) -> list[dict[str, Any]]:
    """Return a row for each thing, in a random order."""
    things = _THINGS.split()
    random.Random(seed).shuffle(things)
    return [{"prompt": f"What is a {thing}? Use at most ten words.", "thing": thing} for thing in things]
