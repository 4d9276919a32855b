"""The plain forward pass on random tokens, and how close to its results a fast part must come.

How far two right answers may differ depends on the model. So that is measured too: it is how far a rounding error in
the embeddings moves the plain result.
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from reroll.kernels.tensors import full_precision
from reroll.models.forward.packing import NO_TOKEN_LIMIT
from reroll.models.forward.runtime import Runtime
from reroll.models.forward.scorers import RowScorer
from reroll.models.loading.source import ModelSource
from reroll.models.selfcheck.parts import Disagreement
from reroll.records import TokenGroup

NOISE_MARGIN = 5.0  # Right kernels reach 2.6 on pythia-14m, whose logits are very large.


def random_groups(source: ModelSource, lengths: Sequence[tuple[int, Sequence[int]]]) -> list[TokenGroup]:
    """Groups of random tokens, the same at every call. All lengths are scaled down if the context is too short.

    `lengths=[(5, [3, 2])]` gives one group, with a prompt of 5 tokens and completions of 3 and 2.
    """
    rng = random.Random(0)
    vocab_size = source.vocab_size
    longest = max(prompt + max(completions) for prompt, completions in lengths)
    scale = min(1, (source.context or longest) / longest)

    def random_ids(length: int) -> list[int]:
        count = max(1, int(length * scale))
        ids = [rng.randrange(vocab_size) for _ in range(count)]
        return [0 if token == source.placeholder_id else token for token in ids]

    groups = []
    for prompt_length, completion_lengths in lengths:
        prompt = random_ids(prompt_length)
        completions = [random_ids(length) for length in completion_lengths]
        groups.append(TokenGroup(prompt, completions))
    return groups


def plain_hidden_states(runtime: Runtime, groups: Sequence[TokenGroup]) -> Tensor:
    """The state before each completion token, from the model's own attention on one row at a time."""
    scorer = RowScorer(runtime)
    with runtime.plainly():
        return torch.cat([scorer.hidden_states(batch) for batch in scorer.pack(groups, NO_TOKEN_LIMIT)])


def plain_log_softmax(runtime: Runtime, hidden: Tensor, temperature: float = 1.0) -> Tensor:
    """The log-prob of every token after each hidden state, [states, vocabulary], from the model's own head."""
    with runtime.autocast():
        logits = runtime.module.get_output_embeddings()(hidden)
    logits = runtime.findings.transform(runtime.banned(logits.to(full_precision(logits.dtype))))
    return (logits / temperature).log_softmax(-1)


def require_close(what: str, actual: Tensor, expected: Tensor, perturbed: Tensor, dtype: torch.dtype) -> None:
    """Raise `Disagreement` if `actual` is further from `expected` than rounding explains.

    `perturbed` is the expected result computed again, with a rounding error put into the embeddings.
    """
    actual = actual.detach().double().cpu()
    expected = expected.detach().double().cpu()
    perturbed = perturbed.detach().double().cpu()

    noise = (perturbed - expected).norm()
    # Rounding later in the model may add a small share of the values' spread, and a tiny one of their size.
    spread = (expected - expected.mean()).norm()
    spread_fraction = 0.01 if dtype.itemsize == 2 else 1e-3
    allowed = NOISE_MARGIN * noise + spread_fraction * spread + 1e-5 * expected.norm()

    error = (actual - expected).norm()
    if not error <= allowed:  # Written so, a NaN fails too.
        raise Disagreement(
            f"its {what} differ from the plain forward pass's by {error / allowed:.2g} times what rounding explains"
        )
