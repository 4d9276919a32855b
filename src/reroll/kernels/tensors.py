"""Small operations that every kernel needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

NORM_EPSILON = 1e-6  # The gated delta rule adds this to the squared length of a query or a key.
_FP16_TOP = 2**15  # the largest power of two that fp16 holds
_MAX_ENTROPY = 16  # in nats, which is more than any vocabulary allows


def full_precision(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which values of `dtype` are added up, which is at least fp32."""
    return torch.promote_types(dtype, torch.float32)


def product_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which a matrix product takes this tensor: autocast's if that is on, and else its own.

    On a GPU, autocast runs norms in fp32, and a 4-bit layer returns the type that it was given. So a kernel's
    inputs may come in fp32, or in a mix of types.
    """
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices, and return the product in fp32 even when they are bf16 or fp16."""
    if left.is_cuda and left.dtype.itemsize == 2:
        with torch.autocast("cuda", enabled=False):
            return torch.mm(left, right, out_dtype=torch.float32)
    if left.dtype == torch.float16:  # A product may overflow fp16.
        with torch.autocast(left.device.type, enabled=False):
            return left.float() @ right.float()
    return (left @ right).to(full_precision(left.dtype))


def unit_vectors(vectors: Tensor, length: float = 1.0) -> Tensor:
    """Scale vectors to `length` along their last dimension, as the gated delta rule does its queries and keys."""
    squared_lengths = (vectors * vectors).sum(-1, keepdim=True)
    return vectors * (length * (squared_lengths + NORM_EPSILON).rsqrt())


def softcapped(logits: Tensor, softcap: float | None) -> Tensor:
    """Squash logits smoothly into (-softcap, softcap), or leave them as they are if there is no cap."""
    if softcap is None:
        return logits
    return (logits / softcap).tanh() * softcap


def gradient_gain(
    d_logp: Tensor, d_entropy: Tensor | None, scale: float, dtype: torch.dtype
) -> Tensor | None:
    """Return the factor that lifts the gradients of a head's logits to the top of fp16's range, or None if not fp16.

    `d_logp` and `d_entropy` are the gradients of the head's outputs, and `scale` multiplies its logits. Most logits'
    gradients are a tiny probability times `d_logp`, and no loss scale that suits the layers keeps them above zero.
    """
    if dtype != torch.float16:
        return None
    bounds = d_logp.abs()
    if d_entropy is not None:
        bounds = bounds + _MAX_ENTROPY * d_entropy.abs()
    largest_gradient = scale * bounds.amax()
    # The floor keeps the factor finite if all gradients are zero.
    return _FP16_TOP / largest_gradient.clamp(min=2**-80)


def without_gain(gradient: Tensor, gain: Tensor | None) -> Tensor:
    """Divide a gradient, in place, by the factor that kept it from underflowing in fp16, if there was one."""
    return gradient if gain is None else gradient.div_(gain)


def is_before_ampere(device: torch.device) -> bool:
    """Whether this is a GPU below compute capability 8.0, such as a T4, whose tensor cores Triton does not use."""
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    return is_gpu and torch.cuda.get_device_capability(device) < (8, 0)


def to_device(values: Sequence[Any] | np.ndarray, device: torch.device, dtype: Any = np.int64) -> Tensor:
    """Make a tensor of `values` on `device`. A copy to a GPU goes through pinned memory, so the host does not wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype=dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep PyTorch from choosing cuDNN's attention within the block.

    cuDNN builds a plan for every new shape, in about half a second, and our shapes are always new.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
