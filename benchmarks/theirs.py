"""The same workload through TRL: the same rows in the same order, and completions of the same lengths."""

import tempfile
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationMixin

from benchmarks.measuring import Laps, peak_gib
from benchmarks.workloads import KL_COEF, LR, WORKLOADS, varied_reward

_TRAINERS = {
    "train": (trl.GRPOTrainer, trl.GRPOConfig),
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "prefer": (trl.DPOTrainer, trl.DPOConfig),
    "reward-model": (trl.RewardTrainer, trl.RewardConfig),
}


def run_theirs(
    name: str, model: str, updates: list[list[dict[str, Any]]], micro_batch: int
) -> dict[str, Any]:
    workload, laps, on_gpu = WORKLOADS[name], Laps(), torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
    trainer_class, config_class = _TRAINERS[workload.command]
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = workload.prompts * (workload.group_size if workload.command == "train" else 1)
    settings: dict[str, Any] = {
        "use_cpu": not on_gpu, "bf16": on_gpu, "gradient_checkpointing": False, "optim": "adamw_torch_fused",
        "per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": rows // micro_batch,
        "max_steps": len(updates), "learning_rate": LR, "save_strategy": "no", "report_to": [], "disable_tqdm": True,
        "model_init_kwargs": {"dtype": "bfloat16" if on_gpu and workload.lora_rank else "float32"},
    }  # fmt: skip
    extra, generated = {}, []

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        generated.append(sum(map(len, completion_ids)))
        return varied_reward(completion_ids)

    if workload.command == "train":
        settings |= {
            "beta": KL_COEF, "num_generations": workload.group_size, "shuffle_dataset": False,
            "max_completion_length": workload.new_tokens,
        }  # fmt: skip
        extra = {"reward_funcs": reward}
        if rank := workload.lora_rank:
            extra["peft_config"] = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        end_rows_at(
            [[n for group in update for n in group["lengths"]] for update in updates], tokenizer.eos_token_id
        )
        laps.watch(GenerationMixin, "generate", "sample")
        laps.watch(trainer_class, "_generate_and_score_completions", "reference")
    else:
        settings |= {"train_sampling_strategy": "sequential", "max_length": None}
    laps.watch(trainer_class, "training_step", "gradient")
    laps.watch(torch.optim.AdamW, "step", "step", ends_lap=True)
    with tempfile.TemporaryDirectory() as out:
        data = Dataset.from_list([group["row"] for update in updates for group in update])
        arguments = config_class(output_dir=out, **settings)
        trainer_class(model, args=arguments, train_dataset=data, processing_class=tokenizer, **extra).train()
    return {
        "first_lap": laps.laps[0],
        "laps": laps.laps[1:],
        "peak_gib": peak_gib(),
        "generated": generated,
    }


def end_rows_at(lengths_by_update: list[list[int]], eos: int) -> None:
    """Left to chance, a few dozen completions would differ in total length by far more than 5%."""
    waiting, generate = iter(lengths_by_update), GenerationMixin.generate

    def scripted(model: AutoModelForCausalLM, *, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        ends = input_ids.shape[1] + torch.tensor(next(waiting), device=input_ids.device) - 1
        stops = torch.tensor(model.generation_config.eos_token_id, device=input_ids.device)

        def end_on_time(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            logits[:, stops] = -torch.inf
            logits[:, eos] = torch.where(ends <= ids.shape[1], 1e9, -torch.inf)
            return logits

        return generate(model, input_ids=input_ids, logits_processor=[end_on_time], **kwargs)

    GenerationMixin.generate = scripted
