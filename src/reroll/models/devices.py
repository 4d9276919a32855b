"""Where a model runs, and in what precision."""

import gc
import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from reroll.distributed import ranks
from reroll.errors import InputError
from reroll.models.config import DeviceConfig
from reroll.terminal import log

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP16_REMEDY = "Pass --precision bf16, or fp32 on a GPU that has no bf16."
T = TypeVar("T")


class Fp16Overflow(InputError):
    """A model's outputs are not finite in fp16."""

    def __init__(self, model: str) -> None:
        super().__init__(f"precision: {model} overflows fp16, and its outputs are not finite. {FP16_REMEDY}")
        self.model = model


@dataclass(frozen=True)
class Placement:
    """The device that a model runs on, and how it computes there."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of the matrix products
    shard: bool = False
    triton: bool = True  # where the device allows it
    is_fp16_on_trial: bool = False  # We chose fp16, and take fp32 for a model that overflows it.

    @property
    def is_half(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def precision(self) -> str:
        """The name of the dtype as the `precision` option spells it, such as `bf16`."""
        return next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)

    @property
    def fallback(self) -> "Placement":
        """This placement in fp32 if its fp16 is only on trial, and else as it is."""
        if not self.is_fp16_on_trial:
            return self
        return replace(self, dtype=torch.float32, is_fp16_on_trial=False)

    def load(self, load_with: Callable[["Placement"], T]) -> T:
        """Load a model with this placement, and again in fp32 if it overflows an fp16 that was only on trial."""
        try:
            return load_with(self)
        except Fp16Overflow as overflow:
            if not self.is_fp16_on_trial:
                raise
            log.warning(
                "%s overflows fp16, so it runs in fp32, several times more slowly. A GPU with bf16 would avoid that.",
                overflow.model,
            )
        gc.collect()  # Out here the exception is gone, and with it the weights that its frames held.
        return load_with(self.fallback)

    @classmethod
    def choose(cls, config: DeviceConfig) -> "Placement":
        """Settle the options for this machine and this rank. A GPU that is named becomes torch's current one."""
        device = _choose_device(config.device)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        dtype = _choose_dtype(config.precision, device)
        return cls(
            device=device,
            dtype=dtype,
            shard=ranks.world_size() > 1 and config.shard,
            triton=config.kernels == "auto",
            is_fp16_on_trial=config.precision == "auto" and dtype == torch.float16,
        )


def _choose_device(name: str) -> torch.device:
    """The device that the `device` option means for this rank. Raises an error if the machine has no such device."""
    is_distributed = ranks.world_size() > 1
    has_mps = torch.backends.mps.is_available() and not is_distributed  # Ranks cannot communicate on MPS.
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(has_mps), "cpu": 1}  # from best to worst
    if name == "auto":
        name = next(kind for kind, count in device_counts.items() if count > 0)
    if is_distributed and name.startswith("cuda"):
        name = f"cuda:{os.environ.get('LOCAL_RANK', ranks.rank())}"

    device = torch.device(name)
    if (device.index or 0) >= device_counts[device.type]:
        remedy = "Start one rank for each GPU" if is_distributed else "Pass --device auto"
        raise InputError(f"device: this machine has no {name} device that torch can use. {remedy}.")
    return device


def _choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype that the `precision` option names. On a GPU, `auto` is bf16 or else fp16. Elsewhere it is fp32."""
    is_cuda = device.type == "cuda"
    has_bf16 = is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and is_cuda and not has_bf16:
        raise InputError(
            "precision: this GPU has no bf16, which needs compute capability 8.0 or above. "
            "Pass --precision fp16, or fp32 for a model that overflows fp16."
        )
    if precision != "auto":
        return PRECISIONS[precision]
    if is_cuda:
        return torch.bfloat16 if has_bf16 else torch.float16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype, cache: bool = True) -> torch.autocast:
    """A context in which matrix products run in `dtype` if that is a half precision. Otherwise autocast is off."""
    is_half = dtype.itemsize == 2
    return torch.autocast(device.type, dtype=dtype if is_half else None, enabled=is_half, cache_enabled=cache)


@contextmanager
def deterministic(enabled: bool) -> Iterator[None]:
    """Within this, torch uses only algorithms that give the same bits every time."""
    if not enabled:
        yield
        return
    # cuBLAS is deterministic only with a fixed workspace, and torch refuses to run without this setting.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    was_filling = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False  # We never read such memory, and filling it is slow.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)
        settings.fill_uninitialized_memory = was_filling


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, from which new weights and reward functions draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def spare_bytes(device: torch.device) -> int | None:
    """The free bytes on a CUDA device, with those that torch's allocator holds unused. None on any other device."""
    if device.type != "cuda":
        return None
    free, _total = torch.cuda.mem_get_info(device)
    held_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + held_unused
