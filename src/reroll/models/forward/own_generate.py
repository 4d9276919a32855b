"""Decoding through a model's own `generate`, with every token chosen by the caller."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from reroll.kernels.tensors import to_device
from reroll.models.forward.runtime import Runtime
from reroll.models.loading.messages import quietly

# It gets a step's raw logits, [rows, vocabulary], and returns every row's token, or None when all rows have ended.
ChooseTokens = Callable[[Tensor], list[int] | None]


def own_generate(
    runtime: Runtime, prompt: list[int], rows: int, max_new_tokens: int, choose: ChooseTokens
) -> None:
    """Run transformers' `generate` on `rows` copies of one prompt, and let `choose` pick each step's tokens.

    `generate` is greedy here, and its logits are replaced by ones in which only the chosen token is possible.
    """
    has_ended = False

    def force_chosen_tokens(ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal has_ended
        tokens = choose(runtime.banned(logits))
        if tokens is None:
            has_ended = True
            tokens = [0] * rows  # This last step needs some token, which nobody reads.
        chosen = to_device(tokens, logits.device)[:, None]
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    def stop_once_ended(ids: Tensor, logits: Tensor, **kwargs: object) -> Tensor:
        return torch.full((rows,), has_ended, device=ids.device)

    ids = to_device(prompt, runtime.device).repeat(rows, 1)
    with (
        runtime.image_inputs(prompt, copies=rows) as image_inputs,
        _default_generation_config(runtime.module),
        runtime.autocast(),
        quietly(),
    ):
        runtime.module.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=max_new_tokens,
            logits_processor=[force_chosen_tokens],
            stopping_criteria=[stop_once_ended],
            **image_inputs,
        )


@contextmanager
def _default_generation_config(module: Any) -> Iterator[None]:
    """Hide the checkpoint's own generation settings, which `generate` would merge into ours, penalties and all."""
    saved = module.generation_config
    module.generation_config = GenerationConfig()
    try:
        yield
    finally:
        module.generation_config = saved
