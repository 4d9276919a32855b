"""The recurrent layers of one decode step, which read each row's state once and write it once, where it lies.

A row whose slot is 0 reads zeros and writes nothing. `StateCache` describes the layout of a slot.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reroll.kernels.interface import DeltaInputs, Recurrence
from reroll.kernels.state_cache import StateCache
from reroll.kernels.tensors import NORM_EPSILON

_BLOCK_CHANNELS = 512
_TILE_VALUES = 4096  # of a head's matrix, which one program holds in its registers


@triton.jit
def _convolve(
    inputs: tl.tensor,  # [rows, CHANNELS], in the cache's type
    weight: tl.tensor,  # [CHANNELS, WINDOW + 1]
    bias: tl.tensor,  # [CHANNELS], or None
    addresses: tl.tensor,  # The first is that of the windows, [slots, WINDOW, CHANNELS].
    slots: tl.tensor,  # [rows]
    out: tl.tensor,  # output, [rows, CHANNELS]
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolve one block of one row's channels in each program, and move their window on by one input."""
    row = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_channel = channels < CHANNELS
    slot = tl.load(slots + row)
    has_state = channels < tl.where(slot > 0, CHANNELS, 0)
    windows = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(inputs.dtype.element_ty)), 16)
    window = windows + slot * (WINDOW * CHANNELS) + channels
    taps = weight + channels * (WINDOW + 1)

    # From the newest place back, each input in the window is read, and then replaced by the one after it.
    later = tl.load(inputs + row * CHANNELS + channels, mask=is_channel, other=0.0)
    total = later.to(tl.float32) * tl.load(taps + WINDOW, mask=is_channel, other=0.0).to(tl.float32)
    for age in tl.static_range(1, WINDOW + 1):
        place = window + (WINDOW - age) * CHANNELS
        earlier = tl.load(place, mask=has_state, other=0.0)
        total += earlier.to(tl.float32) * tl.load(taps + WINDOW - age, mask=is_channel, other=0.0).to(
            tl.float32
        )
        tl.debug_barrier()  # Every thread must have read this place before any writes to it.
        tl.store(place, later, mask=has_state)
        later = earlier

    if bias is not None:
        total += tl.load(bias + channels, mask=is_channel, other=0.0).to(tl.float32)
    tl.store(out + row * CHANNELS + channels, total, mask=is_channel)


@triton.jit
def _delta_step(
    query: tl.tensor,  # [rows, HEADS // GROUP, KEY_SIZE]
    key: tl.tensor,  # [rows, HEADS // GROUP, KEY_SIZE]
    value: tl.tensor,  # [rows, HEADS, VALUE_SIZE]
    log_decay: tl.tensor,  # [rows, HEADS]
    beta: tl.tensor,  # [rows, HEADS]
    addresses: tl.tensor,  # The second is that of the matrices, [slots, HEADS, KEY_SIZE, VALUE_SIZE] in fp32.
    slots: tl.tensor,  # [rows]
    out: tl.tensor,  # output, [rows, HEADS, VALUE_SIZE]
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the heads that share a query and a key
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,  # KEY_SIZE, padded
    BLOCK_V: tl.constexpr,
) -> None:
    """Apply the gated delta rule to some columns of one head's matrix in each program. Columns do not interact."""
    flat_head = tl.program_id(0)  # an index into [rows * HEADS]
    keys = tl.arange(0, BLOCK_K)
    values = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key = keys < KEY_SIZE
    is_value = values < VALUE_SIZE

    key_offsets = flat_head // GROUP * KEY_SIZE + keys
    q = tl.load(query + key_offsets, mask=is_key, other=0.0).to(tl.float32)
    k = tl.load(key + key_offsets, mask=is_key, other=0.0).to(tl.float32)
    q = q / tl.sqrt((tl.sum(q * q, 0) + epsilon) * KEY_SIZE)
    k = k / tl.sqrt(tl.sum(k * k, 0) + epsilon)
    v = tl.load(value + flat_head * VALUE_SIZE + values, mask=is_value, other=0.0).to(tl.float32)

    slot = tl.load(slots + flat_head // HEADS)
    matrices = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(tl.float32)), 16)
    matrix = matrices + (slot * HEADS + flat_head % HEADS) * (KEY_SIZE * VALUE_SIZE)
    tile = matrix + keys[:, None] * VALUE_SIZE + values[None, :]
    has_state = (keys < tl.where(slot > 0, KEY_SIZE, 0))[:, None] & is_value[None, :]

    state = tl.load(tile, mask=has_state, other=0.0) * tl.exp(tl.load(log_decay + flat_head).to(tl.float32))
    write = tl.load(beta + flat_head).to(tl.float32) * (v - tl.sum(state * k[:, None], 0))
    state += k[:, None] * write[None, :]
    tl.store(tile, state, mask=has_state)
    tl.store(out + flat_head * VALUE_SIZE + values, tl.sum(state * q[:, None], 0), mask=is_value)


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, addresses: Tensor, slots: Tensor) -> Tensor:
    """Convolve each row's new input, [rows, channels], with the window in its slot, and move that window on."""
    inputs = inputs.contiguous()
    rows, channels = inputs.shape
    out = torch.empty_like(inputs)
    _convolve[(rows, triton.cdiv(channels, _BLOCK_CHANNELS))](
        inputs=inputs,
        weight=weight.contiguous(),
        bias=bias,
        addresses=addresses,
        slots=slots,
        out=out,
        WINDOW=weight.shape[1] - 1,
        CHANNELS=channels,
        BLOCK=_BLOCK_CHANNELS,
        num_warps=2,
    )
    return out


def delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    addresses: Tensor,
    slots: Tensor,
) -> Tensor:
    """Apply one token of the gated delta rule to the matrices in each row's slot. The result has the values' shape."""
    value = value.contiguous()
    rows, heads, value_size = value.shape
    _, key_heads, key_size = key.shape
    block_k = triton.next_power_of_2(key_size)
    block_v = min(triton.next_power_of_2(value_size), max(1, _TILE_VALUES // block_k))
    out = torch.empty_like(value)
    _delta_step[(rows * heads, triton.cdiv(value_size, block_v))](
        query=query.contiguous(),
        key=key.contiguous(),
        value=value,
        log_decay=log_decay.contiguous(),
        beta=beta.contiguous(),
        addresses=addresses,
        slots=slots,
        out=out,
        epsilon=NORM_EPSILON,
        HEADS=heads,
        GROUP=heads // key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        num_warps=4,
    )
    return out


# As operators, they go into a compiled layer whole. Nothing else in a layer reads the states that they write.
_convolve_op = torch.library.custom_op("reroll::convolve_step", convolve, mutates_args=())
_convolve_op.register_fake(lambda inputs, *unused: inputs.new_empty(inputs.shape))
_delta_step_op = torch.library.custom_op("reroll::delta_step", delta_step, mutates_args=())
_delta_step_op.register_fake(lambda query, key, value, *unused: value.new_empty(value.shape))


class _LayerStep(NamedTuple):
    """One recurrent layer in one decode step."""

    addresses: Tensor
    slots: Tensor
    cache_dtype: torch.dtype

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve each row's new input with those before it, and move its window on by one."""
        # The kernel has only the windows' address, and reads and writes there in the type of the inputs.
        return _convolve_op(inputs.to(self.cache_dtype), weight, bias, self.addresses, self.slots)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """Write each row's new key and value into its state, and read the state with its query."""
        return _delta_step_op(*inputs, self.addresses, self.slots)


def plan(cache: StateCache, slots: Tensor) -> Iterator[Recurrence]:
    """Return each recurrent layer's part of a step that adds a token to the rows whose states are in `slots`."""
    torch._dynamo.maybe_mark_dynamic(slots, 0)  # Another number of rows must not compile the layer again.
    return (_LayerStep(addresses, slots, cache.dtype) for addresses in cache.addresses)
