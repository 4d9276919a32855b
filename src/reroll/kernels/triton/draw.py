"""Drawing tokens from hidden states: pick a block of the vocabulary by its mass, and compute its logits alone.

Greedy, top-k and top-p need all the logits. They take the PyTorch body, with cutoffs found on the device.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from reroll.kernels.interface import IDENTITY, Distribution, LogitTransform
from reroll.kernels.pytorch.draw import Cutoffs, from_logits, full_logits
from reroll.kernels.triton.head import BLOCK_VOCAB, block_logsumexp
from reroll.kernels.triton.softcap import capped

_ROWS_WITH_LOGITS = 256  # The full logits exist for this many rows at once, which bounds their memory.


@triton.jit
def _inverse_cdf(masses: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """Return the first index whose running sum passes the share `uniform` of the total. It always has mass."""
    running = tl.where(masses > 0, tl.cumsum(masses, 0), 0.0)
    total = tl.max(running, 0)
    has_passed = (running > uniform * total) | (running == total)
    indices = tl.arange(0, masses.shape[0])
    return tl.min(tl.where(has_passed, indices, masses.shape[0] - 1), 0)


@triton.jit
def _draw(
    hidden: tl.tensor,  # [rows, WIDTH]
    weight: tl.tensor,  # [n_vocab, WIDTH]
    bias: tl.tensor,  # [n_vocab], or None
    block_lse: tl.tensor,  # [rows, n_blocks]: the log-sum-exp of each block's logits
    uniforms: tl.tensor,  # [rows, 2]
    tokens: tl.tensor,  # output, [rows]
    logp: tl.tensor,  # output, [rows]
    n_vocab: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,  # n_blocks, rounded up to a power of two
    BLOCK_VOCAB: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Draw one row's token in each program, and store the token and its log-prob."""
    row = tl.program_id(0)

    # The first random number picks a block of the vocabulary by its mass.
    blocks = tl.arange(0, BLOCKS)
    n_blocks = tl.cdiv(n_vocab, BLOCK_VOCAB)
    lse = tl.load(block_lse + row * n_blocks + blocks, mask=blocks < n_blocks, other=-float("inf"))
    max_lse = tl.max(lse, 0)
    block_masses = tl.exp(lse - max_lse)
    block = _inverse_cdf(block_masses, tl.load(uniforms + 2 * row))
    first_token = tl.minimum(block, n_blocks - 1) * BLOCK_VOCAB
    vocab = first_token + tl.arange(0, BLOCK_VOCAB)

    # Compute that block's logits. Tokens past the vocabulary wrap around to valid memory, and are then masked.
    products = tl.zeros((BLOCK_VOCAB, BLOCK_K), tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        state = tl.load(hidden + row * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        offsets = (vocab % n_vocab).to(tl.int64)[:, None] * WIDTH + columns[None, :]
        weights = tl.load(weight + offsets, mask=columns[None, :] < WIDTH, other=0.0).to(tl.float32)
        products += weights * state[None, :]
    logits = tl.sum(products, 1)
    if bias is not None:
        logits += tl.load(bias + vocab % n_vocab).to(tl.float32)
    logits = tl.where(vocab < n_vocab, capped(logits * scale, softcap), -float("inf"))

    # The second random number picks a token in the block.
    token_masses = tl.exp(logits - tl.max(logits, 0))
    index_in_block = _inverse_cdf(token_masses, tl.load(uniforms + 2 * row + 1))
    token = tl.minimum(first_token + index_in_block, n_vocab - 1)
    tl.store(tokens + row, token)
    logp_pointer = logp + row
    token_logit = tl.sum(tl.where(vocab == token, logits, 0.0), 0)
    tl.store(logp_pointer, token_logit - max_lse - tl.log(tl.sum(block_masses, 0)))


@triton.jit
def _bisect_cutoff(
    probs: tl.tensor,  # [rows, n_vocab]
    out: tl.tensor,  # output, [rows]
    n_vocab: tl.tensor,
    limit: tl.tensor,
    BY_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find one row's top-k or top-p cutoff in each program, by bisection.

    The cutoff is the largest probability from which upward the row has `limit` tokens, if `BY_COUNT`, or else
    `limit` of mass. It always lies in [low, high].
    """
    row_probs = probs + tl.program_id(0).to(tl.int64) * n_vocab
    low = tl.zeros((), tl.float32)
    high = tl.full((), 1.0, tl.float32)
    while low < high:
        # Probabilities span many powers of ten, so the geometric mean halves them best.
        pivot = tl.sqrt(tl.maximum(low, high * 1e-4)) * tl.sqrt(high)
        pivot = tl.where((low < pivot) & (pivot <= high), pivot, high)

        # Add up what the pivot would keep, and find the probabilities nearest to it on each side.
        kept = tl.zeros((BLOCK,), tl.float32)
        nearest_below = tl.zeros((BLOCK,), tl.float32)
        nearest_above = tl.full((BLOCK,), 1.0, tl.float32)
        for start in range(0, n_vocab, BLOCK):
            vocab = start + tl.arange(0, BLOCK)
            p = tl.load(row_probs + vocab, mask=vocab < n_vocab, other=0.0)
            kept += tl.where(p >= pivot, 1.0 if BY_COUNT else p, 0.0)
            nearest_above = tl.minimum(nearest_above, tl.where(p >= pivot, p, 1.0))
            nearest_below = tl.maximum(nearest_below, tl.where(p < pivot, p, 0.0))

        # A bound moves to a probability that the row really has, so the two end up equal.
        is_enough = tl.sum(kept, 0) >= limit
        low = tl.where(is_enough, tl.min(nearest_above, 0), low)
        high = tl.where(is_enough, high, tl.max(nearest_below, 0))
    tl.store(out + tl.program_id(0), low)


def cutoff(probs: Tensor, limit: float, by_count: bool) -> Tensor:
    """Return the least probability that each row keeps, [rows, 1], under top-k if `by_count` and else top-p."""
    rows, n_vocab = probs.shape
    out = probs.new_empty(rows, 1)
    _bisect_cutoff[(rows,)](probs, out, n_vocab, float(limit), BY_COUNT=by_count, BLOCK=4096, num_warps=16)
    return out


def draw(
    hidden: Tensor,
    head: nn.Linear,
    uniforms: Tensor,
    distribution: Distribution,
    transform: LogitTransform = IDENTITY,
) -> tuple[Tensor, Tensor]:
    """Draw each row's next token from its hidden state, and return the tokens and their log-probs."""
    temperature, top_k, top_p = distribution
    if temperature == 0 or top_k or top_p < 1:
        return draw_from_full_logits(hidden, head, uniforms, distribution, transform)

    rows, width = hidden.shape
    hidden = hidden.to(head.weight.dtype).contiguous()
    transform = transform.with_temperature(temperature)
    block_lse = block_logsumexp(hidden, head.weight, head.bias, transform)
    tokens = hidden.new_empty(rows, dtype=torch.int64)
    logp = block_lse.new_empty(rows)
    _draw[(rows,)](
        hidden=hidden,
        weight=head.weight,
        bias=head.bias,
        block_lse=block_lse,
        uniforms=uniforms.contiguous(),
        tokens=tokens,
        logp=logp,
        n_vocab=len(head.weight),
        scale=transform.scale,
        softcap=transform.softcap,
        WIDTH=width,
        BLOCKS=triton.next_power_of_2(block_lse.shape[1]),
        BLOCK_VOCAB=BLOCK_VOCAB,
        BLOCK_K=128,
        num_warps=8,
    )
    return tokens, logp


def draw_from_full_logits(
    hidden: Tensor,
    head: nn.Linear,
    uniforms: Tensor,
    distribution: Distribution,
    transform: LogitTransform = IDENTITY,
) -> tuple[Tensor, Tensor]:
    """Draw tokens from PyTorch's logits, a chunk of rows at a time, and return them with their log-probs."""
    cutoffs = Cutoffs(top_k=partial(cutoff, by_count=True), top_p=partial(cutoff, by_count=False))
    hidden_chunks = hidden.split(_ROWS_WITH_LOGITS)
    uniform_chunks = uniforms.split(_ROWS_WITH_LOGITS)

    token_chunks = []
    logp_chunks = []
    for states, numbers in zip(hidden_chunks, uniform_chunks, strict=True):
        # The logits get no name, so that one chunk's are freed before the next are computed.
        tokens, logp = from_logits(transform(full_logits(states, head)), numbers, distribution, cutoffs)
        token_chunks.append(tokens)
        logp_chunks.append(logp)
    return torch.cat(token_chunks), torch.cat(logp_chunks)
