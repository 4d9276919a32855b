"""Training on images: python -m benchmarks.images [--only update | memory]

`update` times whole updates of SmolVLM-256M-Instruct beside TRL's. `memory` trains on a set, and on ten times as many.
"""

import io
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
from transformers import AutoProcessor

import reroll
from benchmarks.measuring import PHASES, Laps, hardware, in_new_process, peak_gib, print_table, run_parts
from benchmarks.ours import watch_phases
from benchmarks.workloads import KL_COEF, LR, varied_reward

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_CHAT = [{"role": "user", "content": "Describe this picture."}]
_SIDE = 512
_GROUP_SIZE = 8
_NEW_TOKENS = 16
_LORA_RANK = 16
_UPDATES = 3  # The first is the warm-up.
_TEXT_LAYERS = r".*text_model.*_proj"  # TRL's tower stays frozen, as ours does.


def picture(seed: int, blocks: int = 8) -> PIL.Image.Image:
    """Return a square of random coloured blocks."""
    colours = np.random.default_rng(seed).integers(256, size=(blocks, blocks, 3), dtype=np.uint8)
    return PIL.Image.fromarray(colours).resize((_SIDE, _SIDE), PIL.Image.Resampling.NEAREST)


def _rows() -> list[dict[str, Any]]:
    return [{"prompt": _CHAT, "image": picture(seed)} for seed in range(_UPDATES)]


def _processor() -> Any:
    return AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)


def our_updates() -> dict[str, Any]:
    """Make updates of one new picture each."""
    laps = Laps()
    watch_phases(laps)
    lengths = []

    def reward(completion_ids: list[list[int]]) -> list[float]:
        lengths.append([len(ids) for ids in completion_ids])
        return varied_reward(completion_ids)

    with tempfile.TemporaryDirectory() as out:
        reroll.train(
            model=MODEL, tokenizer=_processor(), data=_rows(), reward=reward, out=out, updates=_UPDATES, lr=LR,
            reuse=1, kl_coef=KL_COEF, prompts_per_round=1, group_size=_GROUP_SIZE, max_new_tokens=_NEW_TOKENS,
            lora_rank=_LORA_RANK, quiet=True,
        )  # fmt: skip
    return {"laps": laps.laps[1:], "peak_gib": peak_gib(), "lengths": lengths}


def their_updates(lengths: list[list[int]]) -> dict[str, Any]:
    """Make the same updates with TRL, whose completions get these lengths."""
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import GenerationMixin

    from benchmarks.theirs import end_rows_at

    processor = _processor()
    end_rows_at(lengths, processor.tokenizer.eos_token_id)
    laps = Laps()
    laps.watch(GenerationMixin, "generate", "sample")
    laps.watch(trl.GRPOTrainer, "_generate_and_score_completions", "reference")
    laps.watch(trl.GRPOTrainer, "training_step", "gradient")
    laps.watch(torch.optim.AdamW, "step", "step", ends_lap=True)
    their_lengths = []

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        their_lengths.append([len(ids) for ids in completion_ids])
        return varied_reward(completion_ids)

    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            output_dir=out, use_cpu=not on_gpu, bf16=on_gpu, gradient_checkpointing=False, optim="adamw_torch_fused",
            per_device_train_batch_size=_GROUP_SIZE, max_steps=_UPDATES, learning_rate=LR, save_strategy="no",
            report_to=[], disable_tqdm=True, model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
            beta=KL_COEF, num_generations=_GROUP_SIZE, max_completion_length=_NEW_TOKENS,
        )  # fmt: skip
        adapters = LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules=_TEXT_LAYERS)
        data = Dataset.from_list(_rows())
        trl.GRPOTrainer(MODEL, reward, config, data, processing_class=processor, peft_config=adapters).train()
    return {"laps": laps.laps[1:], "peak_gib": peak_gib(), "lengths": their_lengths}


def update() -> None:
    ours = in_new_process(our_updates)
    results = {"reroll": ours, "TRL": in_new_process(their_updates, lengths=ours["lengths"])}
    seconds = {name: fmean(sum(lap.values()) for lap in result["laps"]) for name, result in results.items()}
    rows = []
    for name, result in results.items():
        phases = [fmean(lap.get(phase, 0) for lap in result["laps"]) for phase in PHASES]
        figures = [*phases, seconds[name], seconds["TRL"] / seconds[name], result["peak_gib"]]
        tokens = sum(map(sum, result["lengths"][1:]))
        rows.append([name, *(f"{figure:.1f}" for figure in figures), tokens])
    print(f"{hardware()}\n")
    header = [
        "library",
        *(f"{phase}, s" for phase in PHASES),
        "update, s",
        "times faster",
        "peak GiB",
        "tokens",
    ]
    print_table(header, rows)


def write_set(path: str, count: int) -> None:
    """Write a Parquet file of pictures of noise, which do not compress, in one row group."""
    cells = []
    for seed in range(count):
        encoded = io.BytesIO()
        picture(seed, blocks=_SIDE).save(encoded, "PNG", compress_level=0)
        cells.append({"bytes": encoded.getvalue(), "path": None})
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [_CHAT] * count, "image": cells}), path)


def peak_of_a_run(data: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        reroll.train(
            model=MODEL, data=data, reward=varied_reward, out=out, updates=1, lr=LR, prompts_per_round=1,
            max_new_tokens=4, lora_rank=_LORA_RANK, max_pixels=_SIDE * _SIDE, merge_adapter=False, quiet=True,
        )  # fmt: skip
    return peak_gib()


def memory() -> None:
    rows = []
    for count in (300, 3000):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "pictures.parquet")
            in_new_process(write_set, path=str(path), count=count)
            peak = in_new_process(peak_of_a_run, data=str(path))
            rows.append([count, f"{path.stat().st_size / 2**30:.2f}", f"{peak:.2f}"])
    print_table(["pictures", "file, GiB", "peak, GiB"], rows)


def main() -> None:
    run_parts({"update": update, "memory": memory}, __doc__)


if __name__ == "__main__":
    main()
