"""Attention for one decode step: one new token for each row, against keys and values that lie in pages.

A program takes one row and one key head, with all the query heads that share it. With few rows, a row's keys are
split among several programs, and a second kernel joins their results. `KVCache` describes the layout of a page.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reroll.kernels import tensors
from reroll.kernels.interface import Attention
from reroll.kernels.kv_cache import PAGE_SIZE, KVCache
from reroll.kernels.triton.softcap import capped

PROGRAMS = 1024  # With fewer rows and heads than this, each row's keys are split to fill the GPU.
MAX_SPLITS = 8
_MIN_DOT_SIZE = 16  # the shortest side that `tl.dot` takes


def _tiling(group: int, head_size: int, device: torch.device) -> dict[str, int]:
    """Return the kernel's launch settings, where `group` query heads of this size share a key head."""
    if tensors.is_before_ampere(device):
        # Without tensor cores, padding the heads would be real work, and fewer warps would run out of registers.
        warps = 4 if head_size <= 128 else 8
        return {"BLOCK_H": triton.next_power_of_2(group), "num_warps": warps, "num_stages": 1}
    if head_size <= 128:
        return {"BLOCK_H": dot_size(group), "num_warps": 1, "num_stages": 3}
    if head_size <= 256:
        return {"BLOCK_H": dot_size(group), "num_warps": 2, "num_stages": 3}
    return {"BLOCK_H": dot_size(group), "num_warps": 4, "num_stages": 1}


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    query: tl.tensor,  # [rows, KV_HEADS * GROUP, HEAD_SIZE]
    key: tl.tensor,  # [rows, KV_HEADS, HEAD_SIZE]: the new token's
    value: tl.tensor,  # [rows, KV_HEADS, HEAD_SIZE]
    address: tl.tensor,  # holds the address of the cache, [pages, KV_HEADS, 2, PAGE * HEAD_SIZE]
    table: tl.tensor,  # [rows, pages]: each row's pages
    positions: tl.tensor,  # [rows]: the new token's
    out: tl.tensor,  # output, [rows, heads, SPLITS, HEAD_SIZE]
    out_lse: tl.tensor,  # output, [rows, heads, SPLITS]: the log-sum-exp of each split's logits
    table_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,  # [heads], or None
    WINDOW: tl.constexpr,  # 0 for none
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the query heads that share a key head
    HEAD_SIZE: tl.constexpr,
    PAGE: tl.constexpr,  # the tokens in a page
    SPLITS: tl.constexpr,
    BLOCK_H: tl.constexpr,  # GROUP, padded
    BLOCK_D: tl.constexpr,  # HEAD_SIZE, padded
    BLOCK_N: tl.constexpr,  # the keys in a tile
) -> None:
    """Attend over one split of one row's cached keys, for one key head, in each program.

    The softmax is online, as in flash attention: `total` and `weighted_values` are sums under the weights
    exp(logit - max_logit), and are rescaled whenever `max_logit` rises.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    row = tl.program_id(0) // KV_HEADS
    split = tl.program_id(1)

    # `cache` points at this key head's part of page 0.
    cache = tl.multiple_of(tl.load(address).to(tl.pointer_type(query.dtype.element_ty)), 16)
    cache += kv_head * (2 * PAGE * HEAD_SIZE)
    page_stride: tl.constexpr = KV_HEADS * 2 * PAGE * HEAD_SIZE
    row_pages = table + row.to(tl.int64) * table_stride
    position = tl.load(positions + row).to(tl.int32)

    heads = tl.arange(0, BLOCK_H)
    dims = tl.arange(0, BLOCK_D)
    is_dim = dims < HEAD_SIZE
    flat_heads = (row * KV_HEADS + kv_head) * GROUP + heads  # indices into [rows * heads]
    is_inside = (heads[:, None] < GROUP) & is_dim[None, :]
    q = tl.load(query + flat_heads[:, None] * HEAD_SIZE + dims[None, :], mask=is_inside, other=0.0)

    # The first split stores the new token, and starts its softmax from it. The others start empty.
    # A page has its keys as [HEAD_SIZE, PAGE], and then its values as [PAGE, HEAD_SIZE].
    new_offsets = (row * KV_HEADS + kv_head) * HEAD_SIZE + dims
    new_key = tl.load(key + new_offsets, mask=is_dim, other=0.0)
    new_value = tl.load(value + new_offsets, mask=is_dim, other=0.0)
    if split == 0:
        new_page = cache + tl.load(row_pages + position // PAGE).to(tl.int64) * page_stride
        tl.store(new_page + dims * PAGE + position % PAGE, new_key, mask=is_dim)
        tl.store(new_page + (PAGE + position % PAGE) * HEAD_SIZE + dims, new_value, mask=is_dim)
    new_logit = tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    max_logit = tl.where(split == 0, capped(new_logit, softcap), -1e30)
    total = tl.zeros((BLOCK_H,), tl.float32) + (split == 0).to(tl.float32)
    weighted_values = total[:, None] * new_value.to(tl.float32)[None, :]

    # The tiles of earlier keys are shared evenly among the splits.
    first_key = tl.maximum(0, position - WINDOW + 1) if WINDOW else 0
    end_tile = tl.cdiv(position, BLOCK_N)
    tiles_per_split = tl.cdiv(end_tile - first_key // BLOCK_N, SPLITS)
    first_tile = first_key // BLOCK_N + split * tiles_per_split
    in_tile = tl.arange(0, BLOCK_N)
    key_offsets = dims[:, None] * PAGE + (in_tile % PAGE)[None, :]  # [BLOCK_D, BLOCK_N]
    value_offsets = (PAGE + in_tile % PAGE)[:, None] * HEAD_SIZE + dims[None, :]  # [BLOCK_N, BLOCK_D]
    for tile in range(first_tile, tl.minimum(first_tile + tiles_per_split, end_tile)):
        table_columns = tile * (BLOCK_N // PAGE) + in_tile // PAGE
        pages = tl.load(row_pages + table_columns, mask=table_columns * PAGE < position, other=0)
        page_starts = cache + pages.to(tl.int64) * page_stride
        keys = tl.load(page_starts[None, :] + key_offsets, mask=is_dim[:, None], other=0.0)
        values = tl.load(page_starts[:, None] + value_offsets, mask=is_dim[None, :], other=0.0)

        key_positions = tile * BLOCK_N + in_tile
        is_seen = ((first_key <= key_positions) & (key_positions < position))[None, :]
        logits = tl.where(is_seen, capped(tl.dot(q, keys) * scale, softcap), -float("inf"))

        new_max = tl.maximum(max_logit, tl.max(logits, 1))
        rescale = tl.exp(max_logit - new_max)
        masses = tl.exp(logits - new_max[:, None])
        total = total * rescale + tl.sum(masses, 1)
        weighted_values = tl.dot(masses.to(values.dtype), values, weighted_values * rescale[:, None])
        max_logit = new_max

    if sinks is not None:  # A sink is one more logit with a value of zero. Only the first split counts it.
        sink = tl.load(sinks + kv_head * GROUP + heads, mask=heads < GROUP, other=0.0).to(tl.float32)
        max_with_sink = tl.where(split == 0, tl.maximum(max_logit, sink), max_logit)
        sink_rescale = tl.exp(max_logit - max_with_sink)
        total = total * sink_rescale + tl.exp(tl.where(split == 0, sink - max_with_sink, -float("inf")))
        weighted_values = weighted_values * sink_rescale[:, None]
        max_logit = max_with_sink

    total = tl.maximum(total, 1e-30)  # A split may have had no keys.
    flat_splits = flat_heads * SPLITS + split
    out_pointers = out + flat_splits[:, None] * HEAD_SIZE + dims[None, :]
    tl.store(out_pointers, weighted_values / total[:, None], mask=is_inside)
    if SPLITS > 1:
        tl.store(out_lse + flat_splits, max_logit + tl.log(total), mask=heads < GROUP)


@triton.jit
def _join_splits(
    split_outs: tl.tensor,  # [rows * heads, SPLITS, HEAD_SIZE]
    split_lse: tl.tensor,  # [rows * heads, SPLITS]: the log-sum-exp of each split's logits
    out: tl.tensor,  # output, [rows * heads, HEAD_SIZE]
    HEAD_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,  # HEAD_SIZE, padded
) -> None:
    """Average the attention outputs of one head's splits in each program, weighted by their softmax masses."""
    splits = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)
    dims = tl.arange(0, BLOCK_D)
    lse = tl.load(split_lse + splits)
    masses = tl.exp(lse - tl.max(lse, 0))

    pointers = split_outs + splits[:, None] * HEAD_SIZE + dims[None, :]
    outputs = tl.load(pointers, mask=dims[None, :] < HEAD_SIZE, other=0.0)
    joined = tl.sum(outputs * masses[:, None], 0) / tl.sum(masses, 0)
    tl.store(out + tl.program_id(0) * HEAD_SIZE + dims, joined, mask=dims < HEAD_SIZE)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    address: Tensor,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Store each row's new key and value in the cache at `address`, and attend over the row's pages in `table`.

    The query and the result are [rows, heads, head_size].
    """
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    rows, heads, head_size = query.shape
    kv_heads = key.shape[1]
    group = heads // kv_heads

    # With few rows, each row's keys are split among several programs to fill the GPU.
    splits = min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, rows * kv_heads)))
    out = torch.empty_like(query)
    split_outs = out if splits == 1 else query.new_empty(rows, heads, splits, head_size, dtype=torch.float32)
    split_lse = query.new_empty(rows, heads, splits, dtype=torch.float32)

    sizes = {"HEAD_SIZE": head_size, "SPLITS": splits, "BLOCK_D": dot_size(head_size)}
    _attend[(rows * kv_heads, splits)](
        query=query,
        key=key,
        value=value,
        address=address,
        table=table,
        positions=positions,
        out=split_outs,
        out_lse=split_lse,
        table_stride=table.stride(0),
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        WINDOW=window,
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE=PAGE_SIZE,
        BLOCK_N=PAGE_SIZE,
        **sizes,
        **_tiling(group, head_size, query.device),
    )
    if splits > 1:
        _join_splits[(rows * heads,)](split_outs, split_lse, out, **sizes, num_warps=1)
    return out


def dot_size(size: int) -> int:
    """Round a tile's side up to one that `tl.dot` takes: a power of two that is large enough."""
    return max(_MIN_DOT_SIZE, triton.next_power_of_2(size))


# As an operator, it goes into a compiled layer whole. Nothing else in a layer reads the cache that it writes.
_attend_op = torch.library.custom_op("reroll::paged_attention", attend, mutates_args=())
_attend_op.register_fake(lambda query, *unused: query.new_empty(query.shape))


class _LayerAttention(NamedTuple):
    """One layer's attention in one decode step."""

    address: Tensor
    table: Tensor
    positions: Tensor
    cache_dtype: torch.dtype

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Store each row's new key and value in this layer's cache, and attend over the row so far."""
        # The kernel has only the cache's address, and reads and writes there in the type of these three.
        query, key, value = query.to(self.cache_dtype), key.to(self.cache_dtype), value.to(self.cache_dtype)
        return _attend_op(
            query, key, value, self.address, self.table, self.positions, scale, window, softcap, sinks
        )


def plan(cache: KVCache, table: Tensor, positions: Tensor) -> Iterator[Attention]:
    """Return each layer's attention for a step that adds a token at `positions` to the rows of a page table."""
    for tensor in (table, positions):
        # Another number of rows must not compile the layer again.
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return (_LayerAttention(address, table, positions, cache.dtype) for address in cache.addresses)
