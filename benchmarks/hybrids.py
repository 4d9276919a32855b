"""Qwen3.5-0.8B's shape on the fast path: python -m benchmarks.hybrids [--only update | traffic]

`update` times whole updates on four of its layers, beside the general path. `traffic` counts a decode step's bytes.
"""

import random
import tempfile
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import reroll
from benchmarks.measuring import PHASES, Laps, hardware, in_new_process, peak_gib, print_table, run_parts
from benchmarks.ours import watch_phases
from benchmarks.workloads import KL_COEF, LR, QWEN3_5_SHAPE, varied_reward, write_tiny
from reroll.models.forward import mixers

_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": QWEN3_5_SHAPE["layer_types"][:4], "vocab_size": 4096}
_PROMPTS = 2
_UPDATES = 4  # The first is the warm-up.


def run_updates(model: str, is_fast: bool) -> dict[str, object]:
    """Train with prompts of 512 tokens, and groups of 8 completions of up to 64."""
    if not is_fast:
        mixers._MIXERS.clear()
    laps = Laps()
    watch_phases(laps)
    rng = random.Random(0)
    prompts = ["".join(rng.choices("0123456789", k=512)) for _ in range(_PROMPTS * _UPDATES)]
    with tempfile.TemporaryDirectory() as out:
        run = reroll.train(
            model=model, data=prompts, reward=varied_reward, out=out, updates=_UPDATES, lr=LR, reuse=1,
            kl_coef=KL_COEF, prompts_per_round=_PROMPTS, group_size=8, max_new_tokens=64, quiet=True,
        )  # fmt: skip
        lengths = [line["completion_length"] for line in run.metrics]
    assert run.info["fast_path"] == is_fast
    return {"laps": laps.laps[1:], "peak_gib": peak_gib(), "length": fmean(lengths)}


def update() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder))  # Its tokenizer has a token for each digit.
        torch.manual_seed(0)
        config = AutoConfig.for_model("qwen3_5_text", **QWEN3_5_SHAPE | _FOUR_LAYERS)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        paths = {"general": False, "fast": True}
        results = {
            name: in_new_process(run_updates, model=folder, is_fast=fast) for name, fast in paths.items()
        }

    seconds = {name: median(sum(lap.values()) for lap in result["laps"]) for name, result in results.items()}
    rows = []
    for name, result in results.items():
        phases = [fmean(lap.get(phase, 0) for lap in result["laps"]) for phase in PHASES]
        figures = [
            *phases,
            seconds[name],
            seconds["general"] / seconds[name],
            result["peak_gib"],
            result["length"],
        ]
        rows.append([name, *(f"{figure:.1f}" for figure in figures)])
    print(f"{hardware()}\n")
    header = ["path", *(f"{phase}, s" for phase in PHASES), "update, s", "times faster", "peak GiB", "length"]
    print_table(header, rows)


def traffic() -> None:
    from benchmarks.traffic import decode_step_traffic  # It needs Triton.

    rows = []
    for length in (128, 1024, 8192):
        step = decode_step_traffic(
            AutoConfig.for_model("qwen3_5_text", **QWEN3_5_SHAPE), rows=128, length=length
        )
        ratio = step.moved / step.necessary
        rows.append(
            [length, step.launches, f"{step.moved / 1e9:.1f}", f"{step.necessary / 1e9:.1f}", f"{ratio:.2f}"]
        )
    print_table(["tokens a row", "launches", "GB moved", "GB necessary", "ratio"], rows)


def main() -> None:
    run_parts({"traffic": traffic, "update": update}, __doc__)


if __name__ == "__main__":
    main()
