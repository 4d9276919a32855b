"""The memory of long sequences: python -m benchmarks.long_contexts [--only estimates | plans]

`estimates` sets the planner's estimate against the live tensors of a small model at 16,000 tokens. `plans` shows what
the planner chooses for Qwen3-8B's shape in 4 bits with LoRA.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from benchmarks.learning.pretrained.bf16 import ProductsThroughFp32
from benchmarks.live_tensors import LiveTensors
from benchmarks.measuring import print_row, print_table, run_parts
from benchmarks.workloads import QWEN3_8B_SHAPE, write_tiny
from reroll.models.devices import Placement
from reroll.models.forward.long_sequences import ALL_MEASURES, NO_MEASURES, LongSequences
from reroll.models.language_model import LanguageModel
from reroll.models.loading.source import ModelSource, open_source
from reroll.models.memory.footprint import GIB, MemoryModel
from reroll.models.memory.planning import Overrides, make_plan
from reroll.models.memory.workload import Training, Workload
from reroll.records import TokenGroup

MEASURES = {
    "none": NO_MEASURES,
    "checkpointed": LongSequences(checkpoint_above=0),
    "and sliced": LongSequences(checkpoint_above=0, slice_above=0),
    "and on the host": ALL_MEASURES,
}
SMALL_SHAPE = {
    "vocab_size": 512, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "head_dim": 32,
    "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 16_384, "eos_token_id": 0,
}  # fmt: skip
_DELTA_NET = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_num_key_heads": 1,
    "linear_num_value_heads": 1, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
# The family, what it adds to the shape, the precision and the LoRA rank.
_CASES = [
    ("qwen3", {}, torch.float32, 4),
    ("qwen3", {}, torch.float32, 0),
    ("llama", {}, torch.float32, 4),
    ("qwen3_5_text", _DELTA_NET, torch.float32, 4),
    ("qwen3", {}, torch.bfloat16, 4),
]


def estimate_and_peak(
    source: ModelSource, placement: Placement, lora_rank: int, measures: LongSequences, tokens: int
) -> tuple[int, int]:
    """The estimated and the real bytes that one sequence's forward and backward pass adds to the weights."""
    policy = LanguageModel(source, placement, trainable=True, lora_rank=lora_rank, long_sequences=measures)
    prompt = tokens // 16
    (batch,) = policy.scorer.pack([TokenGroup([5] * prompt, [[6] * (tokens - prompt + 1)])], tokens)
    live = LiveTensors()
    with ProductsThroughFp32(), live.on_the_device():
        policy.score(batch).logp.sum().backward()

    workload = Workload([(prompt, tokens - prompt)], prompts=1, group_size=1, samples=False)
    memory = MemoryModel(source, placement, workload, Training(lora_rank))
    return memory.footprint(tokens, False, measures).pass_bytes, live.peak


def small_model(family: str, settings: dict[str, Any]) -> ModelSource:
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL_SHAPE, **settings))
    with tempfile.TemporaryDirectory() as folder:
        return open_source(module, AutoTokenizer.from_pretrained(write_tiny(Path(folder))))


def estimates() -> None:
    header = ["model", "precision", "lora_rank", *(f"{name}: peak MiB (error)" for name in MEASURES)]
    print_row(header)
    print_row(["---"] * len(header))
    for family, settings, dtype, lora_rank in _CASES:
        source = small_model(family, settings)
        placement = Placement(torch.device("cpu"), dtype)
        cells = []
        for measures in MEASURES.values():
            estimate, peak = estimate_and_peak(source, placement, lora_rank, measures, tokens=16_000)
            cells.append(f"{peak / 2**20:.0f} ({estimate / peak - 1:+.0%})")
        print_row([family, placement.precision, lora_rank, *cells])


def plans() -> None:
    source = ModelSource("Qwen3-8B", Qwen3Config(**QWEN3_8B_SHAPE), None, frozenset(), quantize="4bit")
    placement = Placement(torch.device("cuda"), torch.bfloat16)
    training = Training(lora_rank=16, reference=True)
    rows = []
    for gib, tokens in ((23, 32_000), (79, 128_000)):
        workload = Workload([(1000, tokens - 1000)], prompts=16, group_size=8, samples=True)
        plan = make_plan(source, placement, Overrides(compile=False, device_memory=gib), workload, training)
        footprint = MemoryModel(source, placement, workload, training).footprint(
            plan.micro_batch_tokens, plan.activation_checkpointing, plan.long_sequences
        )
        peak = footprint.in_gib(plan.cache_bytes)["peak_gib"]
        checkpointing = "always" if plan.activation_checkpointing else plan.long_sequences.checkpoint_above
        limits = [checkpointing, plan.long_sequences.slice_above, plan.long_sequences.offload_above]
        rows.append([gib, tokens, *limits, f"{peak:.1f}", f"{footprint.on_host / GIB:.0f}"])
    header = ["card, GiB", "tokens", "checkpointed above", "sliced above", "on the host above"]
    print_table([*header, "peak, GiB", "host, GiB"], rows)


def main() -> None:
    run_parts({"plans": plans, "estimates": estimates}, __doc__)


if __name__ == "__main__":
    main()
