"""Noticing the first image that an environment, a tool or an agent shows a model, in the middle of its episodes."""

from collections.abc import Callable, Sequence
from typing import Any

from reroll.images.tokens import has_images
from reroll.sampling.interface import Request, Turns


class LeftFastPath(Exception):
    """The model's first image has put it on the general path, so its open episodes must begin again there."""


class WatchedTurns:
    """`Turns` that call `on_image` before the first step which reads an image."""

    def __init__(self, turns: Turns, on_image: Callable[[], None]) -> None:
        self._turns = turns
        self._on_image: Callable[[], None] | None = on_image
        self._has_image = False

    @property
    def has_work(self) -> bool:
        return self._turns.has_work

    def add(self, request: Request) -> list[Any]:
        self._has_image |= has_images(request.prompt)
        return self._turns.add(request)

    def step(self) -> list[Any]:
        if self._has_image and self._on_image:
            self._on_image()
            self._on_image = None
        return self._turns.step()

    def resume(self, row: Any, tokens: Sequence[int]) -> None:
        self._has_image |= has_images(tokens)
        self._turns.resume(row, tokens)

    def release(self, row: Any) -> None:
        self._turns.release(row)
