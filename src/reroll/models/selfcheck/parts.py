"""Trying one fast part: whether this machine can run it at all, and noting whether it passed its check."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace

import torch

from reroll.errors import first_line
from reroll.kernels import tensors
from reroll.kernels.interface import Kernels
from reroll.models import compat
from reroll.models.devices import Placement
from reroll.models.forward.runtime import Runtime
from reroll.terminal import log

Outcomes = dict[str, str]  # for each part that was tried, "on" or why it is off


class Disagreement(Exception):
    """A fast part gave a wrong result."""


def triton_kernels(runtime: Runtime, outcomes: Outcomes) -> Kernels | None:
    """Our Triton kernels, or None if they are not wanted or cannot run here.

    Where an accelerator cannot run them, the user is told why, once, and the reason is noted in `outcomes`.
    """
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    is_plain_cpu = runtime.device.type == "cpu" and not is_interpreted
    was_ruled_out = "triton" in outcomes
    if not runtime.placement.triton or is_plain_cpu or was_ruled_out:
        return None

    reason = None if is_interpreted else _why_no_triton(runtime.device, runtime.compute_dtype)
    if reason is None:
        try:
            from reroll.kernels.triton import KERNELS, KERNELS_BEFORE_AMPERE

            return KERNELS_BEFORE_AMPERE if tensors.is_before_ampere(runtime.device) else KERNELS
        except Exception as error:
            reason = f"Triton cannot be imported ({first_line(error)})"

    outcomes["triton"] = reason
    log.warning("Going on with PyTorch's kernels, which are slower than ours: %s.", reason)
    return None


def has_triton(placement: Placement) -> bool:
    """Whether a run on this GPU will use our Triton kernels.

    On a machine with no GPU, as when a dry run plans for one, the answer is taken to be yes.
    """
    if not placement.triton:
        return False
    if not torch.cuda.is_available():
        return True
    return _why_no_triton(placement.device, placement.dtype) is None


def _why_no_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    """The reason why our Triton kernels cannot run on this device and in this type, or None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return "ours are for NVIDIA GPUs"
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "ours need a card of compute capability 7.0 or above"
    if dtype.itemsize != 2:
        return "ours need --precision bf16 or fp16"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return "Triton needs a C compiler, and there is none; install gcc"
    return None


def try_kernel(
    runtime: Runtime, outcomes: Outcomes, name: str, triton: Kernels, check: Callable[[], None]
) -> bool:
    """Switch the runtime to Triton's kernel of this name, and back if `check` fails. Returns whether it passed."""
    before = runtime.kernels
    kernel = getattr(triton, name)
    runtime.use(replace(before, **{name: kernel}))
    passed = passes(outcomes, f"triton_{name}", check)
    if not passed:
        runtime.use(before)
    return passed


def passes(outcomes: Outcomes, part: str, check: Callable[[], None]) -> bool:
    """Run the self-check of the optimisation named `part`, and return whether it passed.

    `outcomes[part]` becomes "on", or else the reason for the failure, which the user is also warned of.
    """
    try:
        check()
    except Disagreement as error:
        reason = str(error)
    except Exception as error:  # A compiler or a driver may raise anything.
        reason = f"it failed to build or run ({_cause(error)})"
    else:
        outcomes[part] = "on"
        return True
    outcomes[part] = reason
    log.warning("Going on without %s, so more slowly: %s. `reroll doctor` tells more.", part, reason)
    return False


def _cause(error: Exception) -> str:
    """Describe in one line the error that lies behind this one, since `torch.compile` wraps those that it meets."""
    cause = compat.error_behind_compiler(error) or error.__cause__ or error
    return f"{type(cause).__name__}: {first_line(cause)}"
