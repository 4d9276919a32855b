"""The states of recurrent layers, as they lie in memory. The scheduler decides which row owns which slot."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from reroll.kernels.tensors import full_precision, to_device

A = TypeVar("A")
R = TypeVar("R")


@dataclass(frozen=True)
class StateShape:
    """What one recurrent layer carries between tokens: its convolution's last inputs, and a matrix for each head."""

    window: int  # the number of earlier inputs that the convolution reads
    channels: int
    heads: int = 0  # A layer that only convolves has none.
    key_size: int = 0
    value_size: int = 0

    def nbytes(self, dtype: torch.dtype) -> int:
        """Return the bytes of one row's state, in a model that computes in `dtype`."""
        in_window = self.window * self.channels
        in_matrices = self.heads * self.key_size * self.value_size
        return in_window * dtype.itemsize + in_matrices * full_precision(dtype).itemsize


@dataclass(frozen=True)
class StateSpec:
    """Which layers of a hybrid model are recurrent, and the shape of their state."""

    is_recurrent: tuple[bool, ...]  # for each layer of the model
    shape: StateShape

    @property
    def layers(self) -> int:
        """The number of recurrent layers."""
        return sum(self.is_recurrent)

    def slot_bytes(self, dtype: torch.dtype) -> int:
        """Return the bytes of one row's state, over all the layers."""
        return self.layers * self.shape.nbytes(dtype)

    def in_layer_order(self, attentions: Iterable[A], recurrences: Iterable[R]) -> Iterator[A | R]:
        """Merge an item for each attention layer and an item for each recurrent layer into the model's order."""
        next_attentions = iter(attentions)
        next_recurrences = iter(recurrences)
        for is_recurrent in self.is_recurrent:
            yield next(next_recurrences) if is_recurrent else next(next_attentions)


class StateCache:
    """A slot of state for each row, in every recurrent layer.

    A layer has `windows`, [slots, window, channels] with the oldest input first, and `matrices`, [slots, heads,
    key_size, value_size] in fp32. Slot 0 belongs to no row. Padding rows and rows that have stopped are sent there.

    The memory is freed for each update. CUDA graphs stay valid, since kernels read its place from `addresses`.
    """

    def __init__(self, spec: StateSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.dtype = dtype
        self.windows: list[Tensor] = []
        self.matrices: list[Tensor] = []
        self.addresses = torch.zeros(spec.layers, 2, dtype=torch.int64, device=device)  # of those two

    def allocate(self, slots: int) -> None:
        """Allocate slots 0 to `slots` in every layer, and record each layer's addresses for the kernels.

        Only slot 0 is zeroed, since a row's slot is written before it is read.
        """
        shape = self.spec.shape
        device = self.addresses.device
        window_shape = (1 + slots, shape.window, shape.channels)
        matrix_shape = (1 + slots, shape.heads, shape.key_size, shape.value_size)
        for _ in range(self.spec.layers):
            self.windows.append(torch.empty(window_shape, dtype=self.dtype, device=device))
            self.matrices.append(torch.empty(matrix_shape, dtype=full_precision(self.dtype), device=device))
        for states in (*self.windows, *self.matrices):
            states[0] = 0

        layers = zip(self.windows, self.matrices, strict=True)
        addresses = [[windows.data_ptr(), matrices.data_ptr()] for windows, matrices in layers]
        self.addresses.copy_(to_device(addresses, device))

    def free(self) -> None:
        """Give up the cache's memory, until the next `allocate`."""
        self.windows = []
        self.matrices = []

    def copy_slots(self, sources: Tensor, targets: Tensor) -> None:
        """Copy slots in every layer. All sources are read before any target is written."""
        for states in (*self.windows, *self.matrices):
            states[targets] = states[sources]
