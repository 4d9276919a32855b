"""What reroll chooses before any weights load: the micro-batch, checkpointing, the cache, and whether to compile."""

import gc
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Literal

from reroll.distributed import ranks
from reroll.errors import InputError
from reroll.models.devices import Placement, spare_bytes
from reroll.models.forward.long_sequences import NEVER, NO_MEASURES, SLICE_TOKENS, LongSequences
from reroll.models.loading.source import ModelSource
from reroll.models.memory.footprint import GIB, MemoryModel
from reroll.models.memory.refusal import explain_refusal
from reroll.models.memory.workload import Training, Workload
from reroll.models.selfcheck.parts import has_triton
from reroll.terminal import log

CPU_MICRO_BATCH_TOKENS = 2048
_GPU_MICRO_BATCH_TOKENS = (32_768, 16_384, 8192, 4096, 2048, 1024, 512)  # A larger one gains nothing.
# Under this size, a larger micro-batch gains more than recomputing the layers costs.
_SMALL_MICRO_BATCH_TOKENS = 2048
# The plan uses only this share of the memory that is left, since the estimate is rough and the allocator leaves gaps.
_USABLE_SHARE = 0.75
_PREFILL_SHARE = 0.2  # A prefill shares its memory with the cache.
_COMPILE_SECONDS = 60
# Roughly what compiling saves on an H100. A slower card gains more, so it repays the minute sooner.
_SECONDS_PER_ACTIVATION = 2e-10  # in an update, for each token, layer and unit of width
_SECONDS_PER_DECODED_LAYER = 5e-5  # in a decode step


@dataclass(frozen=True)
class Plan:
    """How a model will be run."""

    micro_batch_tokens: int = CPU_MICRO_BATCH_TOKENS
    cache_bytes: int | None = None  # on a GPU
    compile: bool = False
    activation_checkpointing: bool = False  # in every pass
    long_sequences: LongSequences = NO_MEASURES


@dataclass(frozen=True)
class Overrides:
    """What the user, or the run that is being resumed, has already decided."""

    micro_batch_tokens: int | None = None
    compile: bool | Literal["auto"] = "auto"
    cache_bytes: int | None = None
    activation_checkpointing: bool | None = None
    device_memory: float | None = None  # in GiB, in place of what is free
    may_recompute: bool = True  # whether a long sequence may be checkpointed even if others are not


def make_plan(
    source: ModelSource,
    placement: Placement,
    overrides: Overrides,
    workload: Workload,
    training: Training | None,
) -> Plan:
    """Decide all that `overrides` leaves open. `training` is None for a model that only samples or scores."""
    compiles = overrides.compile is True
    if compiles and placement.shard:
        log.warning("compile has no effect here: sharded layers are not compiled.")
        compiles = False
    if placement.device.type != "cuda":
        if overrides.device_memory:
            log.warning("device_memory has no effect here: it needs a CUDA device, or dry_run.")
        return Plan(
            micro_batch_tokens=overrides.micro_batch_tokens or CPU_MICRO_BATCH_TOKENS,
            compile=compiles,
            activation_checkpointing=bool(overrides.activation_checkpointing),
        )

    if overrides.compile == "auto" and not placement.shard and has_triton(placement):
        compiles = _seconds_saved_by_compiling(source, workload, training) > _COMPILE_SECONDS
    return _fit_to_gpu(MemoryModel(source, placement, workload, training, compiles), overrides)


def _fit_to_gpu(memory: MemoryModel, overrides: Overrides) -> Plan:
    """Choose checkpointing, the micro-batch and the cache to fit the GPU. Raises an error if nothing would fit."""
    gpu_bytes = _gpu_bytes(memory.placement, overrides.device_memory)
    if memory.least_bytes(overrides.may_recompute) > gpu_bytes:
        raise ranks.on_all_ranks(InputError(explain_refusal(memory, overrides.may_recompute, gpu_bytes)))
    free_bytes = gpu_bytes - sum(memory.fixed_bytes().values())

    checkpointing = overrides.activation_checkpointing
    if checkpointing is None:
        # Checkpointing is turned on only if, without it, micro-batches would be too small to keep the GPU busy.
        wanted_tokens = overrides.micro_batch_tokens or _SMALL_MICRO_BATCH_TOKENS
        checkpointing = memory.can_checkpoint and not _fits(
            memory, wanted_tokens, free_bytes, checkpointed=False
        )
    tokens = overrides.micro_batch_tokens or _largest_micro_batch(memory, free_bytes, checkpointing)
    long_sequences = NO_MEASURES
    if overrides.may_recompute and memory.sizes.can_checkpoint:
        long_sequences = _measures_needed(memory, free_bytes, tokens)
    if checkpointing:
        long_sequences = replace(
            long_sequences, checkpoint_above=NEVER
        )  # Every pass is checkpointed already.

    # The cache gets the memory that sampling does not need for anything else. An evicted row is read again whole.
    longest_prefill = max(tokens, memory.workload.longest)
    prefills = (min(longest_prefill, long_sequences.slice_above), longest_prefill)
    beside_cache = max(memory.prefill_bytes(length, long_sequences) for length in prefills)
    beside_cache += memory.bytes_beside_cache()
    cache_bytes = overrides.cache_bytes or max(1, int(_USABLE_SHARE * free_bytes - beside_cache))
    return Plan(tokens, cache_bytes, memory.is_compiled, checkpointing, long_sequences)


def _measures_needed(memory: MemoryModel, free_bytes: int, micro_batch_tokens: int) -> LongSequences:
    """Find the length past which a sequence needs each measure, given those before it. Micro-batches need none."""
    # A preference pair is not split either, and may have twice the tokens of its longer text.
    longest = memory.workload.longest * (1 if memory.workload.generates else 2)

    def most_tokens(least: int, fits: Callable[[int], bool]) -> int:
        """Return the most tokens from `least` up that fit, or `NEVER` if the longest sequence does."""
        lengths = range(least + 1, longest + 1)
        fitting = bisect_left(lengths, True, key=lambda tokens: not fits(tokens))
        return NEVER if fitting == len(lengths) else least + fitting

    def update_fits(tokens: int, measures: LongSequences) -> bool:
        return _update_fits(memory.pass_bytes(tokens, False, measures), free_bytes)

    def fits_unsliced(tokens: int) -> bool:
        prefill_fits = memory.prefill_bytes(tokens) <= _PREFILL_SHARE * free_bytes
        return prefill_fits and update_fits(tokens, LongSequences(checkpoint_above=0))

    checkpoint_above = most_tokens(micro_batch_tokens, partial(update_fits, measures=NO_MEASURES))
    slice_above = most_tokens(max(micro_batch_tokens, SLICE_TOKENS), fits_unsliced)
    sliced = LongSequences(checkpoint_above=0, slice_above=0)
    offload_above = most_tokens(micro_batch_tokens, partial(update_fits, measures=sliced))
    if memory.training is None:
        return LongSequences(slice_above=slice_above)
    return LongSequences(checkpoint_above, slice_above, offload_above)


def _gpu_bytes(placement: Placement, device_memory: float | None) -> int:
    """The bytes to plan with: the user's `device_memory` in GiB, or else the least that any rank's GPU has free."""
    gc.collect()  # An earlier run in this process may still hold memory.
    stated = int((device_memory or 0) * GIB)
    if stated:
        return stated
    free = spare_bytes(placement.device) or 0
    return int(min(ranks.all_gather(free)))


def _largest_micro_batch(memory: MemoryModel, free_bytes: int, checkpointed: bool) -> int:
    """The largest of the usual sizes of micro-batch that fits in `free_bytes`, or the smallest if none does."""
    for tokens in _GPU_MICRO_BATCH_TOKENS:
        if _fits(memory, tokens, free_bytes, checkpointed):
            return tokens
    return min(_GPU_MICRO_BATCH_TOKENS)


def _fits(memory: MemoryModel, tokens: int, free_bytes: int, checkpointed: bool) -> bool:
    """Whether a micro-batch of `tokens` fits, with a margin, in the `free_bytes` that the weights leave."""
    in_a_pass = memory.pass_bytes(memory.tokens_in_pass(tokens), checkpointed, NO_MEASURES)
    return _update_fits(in_a_pass, free_bytes) and memory.prefill_bytes(tokens) <= _PREFILL_SHARE * free_bytes


def _update_fits(in_a_pass: dict[str, int], free_bytes: int) -> bool:
    """Whether the parts of a pass fit in `free_bytes`. Only the gradients, whose size is known, need no margin."""
    gradients = in_a_pass.get("gradients", 0)
    return sum(in_a_pass.values()) - gradients <= _USABLE_SHARE * (free_bytes - gradients)


def _seconds_saved_by_compiling(source: ModelSource, workload: Workload, training: Training | None) -> float:
    """Estimate the seconds that compiled layers would save over the whole run, in updating and in decoding."""
    mean_prompt = fmean(prompt for prompt, _ in workload.lengths)
    mean_completion = fmean(completion for _, completion in workload.lengths)
    # A sampled completion is taken to use half of its limit.
    used_share = 0.5 if workload.samples else 1
    group_tokens = mean_prompt + workload.group_size * mean_completion * used_share
    tokens_per_rank = workload.prompts * group_tokens / ranks.world_size()

    # These two are for one batch and one layer.
    updating = tokens_per_rank * source.width * _SECONDS_PER_ACTIVATION if training else 0
    decoding = mean_completion * _SECONDS_PER_DECODED_LAYER if workload.samples else 0
    layers = source.config.get_text_config().num_hidden_layers
    return workload.batches * layers * (updating + decoding)
