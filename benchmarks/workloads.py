"""The work that both libraries do."""

import json
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reroll.data.layouts.config import DataConfig
from reroll.rewards.verifiers.builtin import load_data
from reroll.transcripts import plain

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
KL_COEF, LR = 0.05, 1e-6
QWEN_SHAPE: dict[str, Any] = {
    "vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
    "num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True, "eos_token_id": 0,
}  # fmt: skip
QWEN3_8B_SHAPE: dict[str, Any] = {
    "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960,
    "eos_token_id": 0,
}  # fmt: skip
QWEN3_5_SHAPE: dict[str, Any] = {
    "vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6, "linear_num_key_heads": 16,
    "linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "eos_token_id": 0,
}  # fmt: skip
UPDATES = 6  # the first is the warm-up


@dataclass(frozen=True)
class Workload:
    command: str
    file: str
    template: str | None = None
    model: str = PYTHIA
    prompts: int = 2  # in an update
    group_size: int = 1
    new_tokens: int = 0
    stop: str | None = None
    trl_micro_batch: int = 2  # rows in a pass; on a CPU, small ones are faster than the whole batch
    lora_rank: int = 0
    turns: int = 0  # the requests in an agent's episode, each for up to `new_tokens`
    filler_tokens: int = 0  # before each prompt

    def rows(self, count: int | None = None) -> list[dict[str, str]]:
        """The file's first rows, as plain text, so that no chat template differs between the libraries."""
        config = DataConfig(prompt_template=self.template, max_rows=count or self.prompts * UPDATES)
        examples = load_data(str(data_folder() / self.file), config, "anything").examples
        names = {"train": [], "sft": ["completion"]}.get(self.command, ["chosen", "rejected"])
        return [
            {"prompt": " a" * self.filler_tokens + plain(example.prompt).rstrip()}
            | {
                name: " " + plain(text or "").strip()
                for name, text in zip(names, (example.completion, example.rejected), strict=False)
            }
            for example in examples
        ]


_SUMMARIES = Workload(
    "train", "summaries/posts.jsonl", "{instruction}\n\nTL;DR:", group_size=4, new_tokens=48
)
_PAIRS = Workload("prefer", "summaries/comparisons.jsonl", group_size=2, trl_micro_batch=1)
WORKLOADS = {
    "summaries": _SUMMARIES,
    "countdown": Workload("train", "countdown/train.parquet", group_size=8, new_tokens=96, stop="."),
    "reasoning": Workload(
        "train", "math/gsm8k-train.jsonl", prompts=1, group_size=8, new_tokens=384, stop="?"
    ),
    "summaries-smollm2": replace(_SUMMARIES, model=SMOL, prompts=1),
    "sft": replace(_PAIRS, command="sft", group_size=1),
    "dpo": _PAIRS,
    "reward-model": replace(_PAIRS, command="reward-model"),
}
CPU_WORKLOADS = list(WORKLOADS)
_PAPER = Workload(
    "train", "countdown/train.parquet", prompts=128, group_size=8, new_tokens=1024, trl_micro_batch=32
)
_GPU_WORKLOADS = {
    "paper": _PAPER,
    "7b-lora": replace(_PAPER, prompts=16, lora_rank=16, trl_micro_batch=4),
    "agent": replace(_PAPER, prompts=32, new_tokens=256, turns=4),
    "long-context": replace(
        _PAPER, prompts=1, group_size=2, new_tokens=128, lora_rank=16, filler_tokens=31_700
    ),
}
for _name, _full in _GPU_WORKLOADS.items():
    _small = replace(_full, prompts=1, group_size=2, new_tokens=4, trl_micro_batch=2)
    WORKLOADS |= {
        _name: _full,
        f"{_name}-rehearsal": replace(_small, filler_tokens=_full.filler_tokens // 100),
    }


def data_folder() -> Path:
    if "REROLL_DATA" not in os.environ:
        raise SystemExit("Set REROLL_DATA to the folder of public data sets that CONTRIBUTING.md describes.")
    return Path(os.environ["REROLL_DATA"])


def varied_reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """It differs within every group, so no backward pass can be skipped."""
    return [zlib.crc32(json.dumps([row, ids]).encode()) / 2**32 for row, ids in enumerate(completion_ids)]


def write_random_model(
    folder: str, family: str, shape: dict[str, Any], tokenizer: str = PYTHIA, mean_length: int = 0
) -> str:
    """With `mean_length`, one token in that many ends a completion, so that lengths have a long tail."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape), dtype=torch.bfloat16)
    if mean_length:
        model.generation_config.eos_token_id = list(range(0, shape["vocab_size"], mean_length))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder


def write_tiny(folder: Path) -> str:
    from reroll.models.tiny import write_tiny_model

    write_tiny_model(folder, "0123456789+", [], width=32, layers=2, seed=0)
    return str(folder)
