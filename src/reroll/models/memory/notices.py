"""What a run on a GPU says as it starts: how its memory is planned, and what would make it faster."""

from collections.abc import Iterator
from dataclasses import replace

from reroll.kernels import tensors
from reroll.models.memory.footprint import GIB, MemoryModel
from reroll.models.memory.planning import Overrides, Plan, make_plan

_USUAL_LORA_RANK = 16
_MEASURES = {
    "checkpoint_above": "is checkpointed",
    "slice_above": "runs its MLPs in slices",
    "offload_above": "keeps its layers' inputs on the host",
}


def describe_plan(plan: Plan, samples: bool, peak_gib: float) -> str:
    """Describe the memory settings of a plan. `samples` says whether the run needs a cache."""
    checkpointing = "on" if plan.activation_checkpointing else "off"
    cache = f", a cache of up to {(plan.cache_bytes or 0) / GIB:.1f} GiB" if samples else ""
    sentences = [
        f"Planned for the GPU's memory: micro-batches of {plan.micro_batch_tokens} tokens, "
        f"activation checkpointing {checkpointing}{cache}; about {peak_gib:.1f} GiB."
    ]
    for name, tokens in plan.long_sequences.in_use().items():
        sentences.append(f"Past {tokens:,} tokens, a sequence {_MEASURES[name]}.")
    return " ".join(sentences)


def what_would_be_faster(memory: MemoryModel, overrides: Overrides, plan: Plan) -> Iterator[str]:
    """Yield a sentence on each change of card or of options that would make a planned run faster."""
    if tensors.is_before_ampere(memory.placement.device):
        yield (
            "On this GPU, updates use PyTorch's attention and output head. One of compute capability 8.0 or above, "
            "such as an L4, would run reroll's faster ones."
        )

    training = memory.training
    was_forced = plan.activation_checkpointing and overrides.activation_checkpointing is None
    if was_forced and training and not training.lora_rank:
        adapters = replace(training, lora_rank=_USUAL_LORA_RANK)
        other_plan = make_plan(memory.source, memory.placement, overrides, memory.workload, adapters)
        if not other_plan.activation_checkpointing:
            yield f"--lora-rank {_USUAL_LORA_RANK} would fit without checkpointing, which adds a third to each update."
