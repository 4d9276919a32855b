"""What to tell a user whose run does not fit on the GPU: how much it needs, and which options would make it fit."""

from collections.abc import Iterator
from dataclasses import replace

from reroll.models.memory.footprint import GIB, MemoryModel

_FEWEST_TOKENS = 256  # No shorter length is advised.
_MOST_REMEDIES = 3

Remedy = tuple[str, MemoryModel]  # some flags, and the run as it would be with them


def explain_refusal(memory: MemoryModel, may_recompute: bool, spare: int) -> str:
    """The message for a run that needs more than the device's `spare` bytes."""
    tried = []
    fitting = []
    for flags, changed in _remedies(memory, may_recompute, spare):
        needed = changed.least_bytes()
        description = f"{flags} ({needed / GIB:.1f} GiB)"
        tried.append(description)
        if needed <= spare:
            fitting.append(description)

    if fitting:
        advice = "It would fit with " + ", or with ".join(fitting[:_MOST_REMEDIES])
    elif tried:
        advice = f"Choose a smaller model: it is too large even with {tried[-1]}"
    else:
        advice = "Choose a smaller model"
    return (
        f"{memory.source.name} needs at least {memory.least_bytes(may_recompute) / GIB:.1f} GiB here, and the device "
        f"has {spare / GIB:.1f}. {advice}. To try anyway, pass a larger --device-memory."
    )


def _remedies(memory: MemoryModel, may_recompute: bool, spare: int) -> Iterator[Remedy]:
    """Yield the changes of options that would save memory, from the mildest to the most drastic."""
    training = memory.training
    if training and not may_recompute:
        yield "--activation-checkpointing", memory
    if training and not training.lora_rank and training.optimizer == "adamw" and training.shards == 1:
        yield "--optimizer adamw-8bit", replace(memory, training=replace(training, optimizer="adamw-8bit"))
    yield from _shorter_length(memory, [], spare)

    # From here on, each change comes on top of those before it.
    flags = []
    if training and not training.lora_rank:
        memory = replace(memory, training=replace(training, lora_rank=16))
        flags.append("--lora-rank 16")
        yield " ".join(flags), memory
    if not memory.source.quantize and not memory.placement.shard:
        memory = replace(memory, source=replace(memory.source, quantize="4bit"))
        flags.append("--quantize 4bit")
        yield " ".join(flags), memory
    if flags and memory.least_bytes() > spare:
        yield from _shorter_length(memory, flags, spare)


def _shorter_length(memory: MemoryModel, other_flags: list[str], spare: int) -> Iterator[Remedy]:
    """Halve the length limit until the run fits in `spare` bytes, and yield that one remedy, if there is one."""
    workload = memory.workload
    if workload.generates:
        flag = "--max-new-tokens"
        limit = max(completion for _, completion in workload.lengths)
    else:
        flag = "--max-length"
        limit = workload.longest

    while limit // 2 >= _FEWEST_TOKENS:
        limit //= 2
        shorter = replace(memory, workload=workload.cut_to(limit))
        if shorter.least_bytes() <= spare:
            yield " ".join([*other_flags, f"{flag} {limit}"]), shorter
            return
