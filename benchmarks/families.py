"""Sliding windows and 4-bit weights: python -m benchmarks.families [windows] [4bit]"""

import argparse
import tempfile
from statistics import fmean, median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import reroll
from benchmarks.measuring import in_new_process, print_table
from benchmarks.ours import run_ours
from benchmarks.workloads import PYTHIA, SMOL

_SHAPE = {
    "vocab_size": 50_304, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64,
    "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 0, "pad_token_id": 1,
}  # fmt: skip


def _random_model(folder: str, family: str, **settings: Any) -> str:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_SHAPE, **settings)).save_pretrained(
        folder
    )
    AutoTokenizer.from_pretrained(PYTHIA).save_pretrained(folder)
    return folder


def _seconds(result: dict[str, Any]) -> float:
    return median(sum(lap.values()) for lap in result["laps"])


def windows() -> None:
    """The prompts have several hundred tokens, so the window of 64 is always in effect."""
    seconds: dict[int | None, list[float]] = {None: [], 64: []}
    for window in [None, 64] * 2:
        with tempfile.TemporaryDirectory() as folder:
            model = _random_model(folder, "mistral", sliding_window=window)
            seconds[window].append(_seconds(in_new_process(run_ours, name="summaries", model=model)))
    plain, windowed = map(fmean, seconds.values())
    print_table(
        ["no window, s", "window, s", "ratio"], [[f"{x:.2f}" for x in (plain, windowed, windowed / plain)]]
    )


def digits(completions: list[str]) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


def _learn(**options: Any) -> list[str]:
    prompts = [
        f"The {thing} of it is" for thing in ("size", "name", "price", "colour", "age", "end", "use", "top")
    ]
    with tempfile.TemporaryDirectory() as out:
        metrics = reroll.train(
            model=SMOL, data=prompts, reward=digits, out=out, lora_rank=8, lr=5e-4, updates=12, reuse=1, quiet=True,
            prompts_per_round=4, group_size=8, max_new_tokens=6, merge_adapter=False, **options,
        ).metrics  # fmt: skip
    rewards, gaps = ([row[name] for row in metrics] for name in ("reward", "sampler_gap"))
    return [f"{fmean(rewards[:3]):.2f}", f"{fmean(rewards[-3:]):.2f}", f"{fmean(gaps):.1e}"]


def quantized() -> None:
    rows = [[bits or "no", *in_new_process(_learn, quantize=bits)] for bits in (None, "4bit")]
    print_table(["quantize", "reward, first three rounds", "last three", "mean sampler_gap"], rows)


def main() -> None:
    parts = {"windows": windows, "4bit": quantized}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
