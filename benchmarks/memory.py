"""The estimate of --dry-run against the real peak, and a round ten times as large: python -m benchmarks.memory"""

import tempfile
from statistics import median
from typing import Any

import torch
from transformers import GPTNeoXConfig, LlamaConfig, Qwen2Config

import reroll
from benchmarks.measuring import in_new_process, peak_gib, print_table, run_parts
from benchmarks.ours import run_ours
from benchmarks.workloads import PYTHIA, QWEN_SHAPE, SMOL, WORKLOADS, varied_reward
from reroll.models.devices import Placement
from reroll.models.loading.source import ModelSource
from reroll.models.loading.trained import meta_model
from reroll.models.memory.footprint import MemoryModel
from reroll.models.memory.workload import Training, Workload


def estimate_and_peak(model: str, lora_rank: int, quantize: str | None) -> list[float]:
    workload = WORKLOADS["summaries"]
    with tempfile.TemporaryDirectory() as out:
        options: dict[str, Any] = {
            "model": model, "lora_rank": lora_rank, "data": workload.rows(), "reward": varied_reward, "out": out,
            "prompts_per_round": 2, "group_size": 4, "max_new_tokens": 48, "updates": 2, "reuse": 1, "quiet": True,
            "quantize": quantize,
        }  # fmt: skip
        estimate = reroll.train(dry_run=True, **options).info["memory"]["peak_gib"]
        reroll.train(**options)
    return [estimate, peak_gib()]


def estimates() -> None:
    rows = []
    for model in (PYTHIA, SMOL):
        for rank, quantize in ((0, None), (16, None), (16, "4bit")):
            estimate, peak = in_new_process(estimate_and_peak, model=model, lora_rank=rank, quantize=quantize)
            rows.append(
                [model, rank, quantize or "", f"{estimate:.2f}", f"{peak:.2f}", f"{estimate / peak - 1:+.0%}"]
            )
    print_table(["model", "lora_rank", "quantize", "estimate, GiB", "peak, GiB", "error"], rows)


def tenfold() -> None:
    results = [in_new_process(run_ours, name="summaries", model=PYTHIA, scale=scale) for scale in (1, 10)]
    seconds = [median(sum(lap.values()) for lap in result["laps"]) for result in results]
    peaks = [result["peak_gib"] for result in results]
    rows = [(name, *pair, pair[1] / pair[0]) for name, pair in (("seconds", seconds), ("peak GiB", peaks))]
    print_table(
        ["", "8 rollouts", "80 rollouts", "ratio"],
        ([name, *(f"{x:.2f}" for x in rest)] for name, *rest in rows),
    )


def papers() -> None:
    """Estimates alone, from each model's published shape, for the recipes' settings in bf16."""
    qwen = Qwen2Config(**QWEN_SHAPE)
    pythia = GPTNeoXConfig(
        vocab_size=50_304,
        hidden_size=2560,
        intermediate_size=10_240,
        num_hidden_layers=32,
        num_attention_heads=32,
    )
    llama = LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8)
    rows = []
    for name, config, lengths, prompts, group in (
        ("Qwen2.5-0.5B", qwen, (128, 1024), 128, 8),
        ("Pythia-2.8B", pythia, (768, 256), 128, 4),
        ("Llama3-8B", llama, (768, 256), 64, 4),
    ):
        source, row = ModelSource(name, config, None, frozenset()), [name]
        reward_model = 0 if config is qwen else meta_model(source).base_model.num_parameters()
        workload = Workload([lengths], prompts, group, samples=False, reward_model_weights=reward_model)
        for rank, shards in ((0, 1), (16, 1), (0, 4), (0, 8)):
            training = Training(rank, reference=True, shards=shards)
            memory = MemoryModel(source, Placement(torch.device("cuda"), torch.bfloat16), workload, training)
            found = memory.footprint(8192, checkpointed=True).in_gib(None)
            row.append(f"{found['peak_gib']:.0f}")
        rows.append(row)
    print_table(["model", "one GPU", "one GPU, LoRA", "each of 4, sharded", "each of 8, sharded"], rows)


def main() -> None:
    run_parts({"estimates": estimates, "tenfold": tenfold, "papers": papers}, __doc__)


if __name__ == "__main__":
    main()
