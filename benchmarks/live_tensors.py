"""The peak bytes of the tensors that are alive at once, counted on a CPU as a GPU's allocator would count them."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from reroll.models import compat
from reroll.models.forward import long_sequences


class LiveTensors(TorchDispatchMode):
    """Follows the memory of every tensor that an operator makes. Those that existed before are not counted."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._is_on_host = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self._seen.update(tensor.untyped_storage() for tensor in compat.tensors_in((args, kwargs)))
        for tensor in compat.tensors_in(result):
            storage = tensor.untyped_storage()
            if storage not in self._seen and not self._is_on_host:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
            self._seen.add(storage)
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)

    @contextmanager
    def on_the_device(self) -> Iterator[None]:
        """Count within this block, but for the tensors that a run on a GPU would keep on the host."""
        to_host = long_sequences._to_host

        def uncounted(tensor: Tensor) -> tuple[Tensor, torch.device]:
            with mock.patch.object(self, "_is_on_host", True):
                return to_host(tensor)

        with mock.patch.object(long_sequences, "_to_host", uncounted), self:
            yield
