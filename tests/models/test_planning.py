"""What is chosen for the user, on cards that are only described."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, Qwen2Config, Qwen3Config, Qwen3MoeConfig

import reroll
from benchmarks.workloads import QWEN_SHAPE
from reroll.models.devices import Placement
from reroll.models.language_model import LanguageModel
from reroll.models.loading.source import ModelSource
from reroll.models.memory.footprint import MemoryModel
from reroll.models.memory.planning import Overrides, make_plan
from reroll.models.memory.workload import Training, Workload
from tests import tiny
from tests.tiers import slow

GPU = Placement(torch.device("cuda"), torch.bfloat16)
QWEN = ModelSource("0.5B", Qwen2Config(**QWEN_SHAPE), None, frozenset())
LLAMA = ModelSource(
    "8B", LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8), None, frozenset()
)
FULL, LORA = Training(reference=True), Training(16, reference=True)
RL = {
    "data": [{"prompt": "ab" * 30}],
    "reward": lambda completion_ids: list(map(sum, completion_ids)),
    "max_new_tokens": 4,
}


def paper(updates=40):
    return Workload([(150, 1024)], 128, 8, samples=True, batches=updates)


@pytest.fixture
def plan_on(monkeypatch):
    def plan(gib, source=QWEN, training=FULL, updates=40, **overrides):
        monkeypatch.setattr("reroll.models.memory.planning.spare_bytes", lambda _: gib * 2**30)
        monkeypatch.setattr("reroll.models.memory.planning.has_triton", lambda _: True)
        return make_plan(source, GPU, Overrides(**overrides), paper(updates), training)

    return plan


@pytest.mark.parametrize(
    ("source", "training", "gib", "tokens", "checkpointing"),
    [
        (QWEN, FULL, 16, 8192, True),
        (QWEN, FULL, 24, 4096, False),
        (QWEN, FULL, 80, 32_768, False),
        (LLAMA, LORA, 24, 4096, True),
        (QWEN, None, 24, 32_768, False),
    ],
)
def test_the_micro_batch_and_the_cache_follow_from_free_memory(
    plan_on, source, training, gib, tokens, checkpointing
):
    plan = plan_on(gib, source, training)
    assert (plan.micro_batch_tokens, plan.activation_checkpointing) == (tokens, checkpointing)
    assert (
        MemoryModel(source, GPU, paper(), training)
        .footprint(tokens, plan.activation_checkpointing)
        .in_gib(plan.cache_bytes)["peak_gib"]
        < gib
    )
    assert plan_on(gib, source, training, micro_batch_tokens=2048).micro_batch_tokens == 2048


@pytest.fixture
def dry_run_8b(cli, jsonl):
    """Qwen3-8B's published shape, with no weights."""
    shape = {"intermediate_size": 12_288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    Qwen3Config(**shape, eos_token_id=tiny.EOS).save_pretrained("8b")
    tiny.tokenizer().save_pretrained("8b")
    data = jsonl([{"prompt": "a" * 150, "answer": 1}])
    return lambda *flags, **more: cli(
        "train", *flags, model="8b", data=data, reward="math", dry_run=True, json=True, **more
    )


def test_an_8b_model_in_4_bits_is_planned_for_a_16_gb_card(dry_run_8b):
    done = dry_run_8b(device_memory=14.9, max_new_tokens=1024, lora_rank=16, quantize="4bit")
    # 6.95e9 weights at 0.516 bytes, 1.24e9 of embeddings and head at 2, and 43.6e6 of adapters at 4 + 2
    assert done.json["memory"]["weights_gib"] == pytest.approx(5.9, abs=0.02)
    assert done.json["memory"]["peak_gib"] < 14.9
    assert "activation checkpointing on" in done.err


@pytest.mark.parametrize(
    ("gib", "flags", "remedy"),
    [
        (16, "--max-new-tokens 1024", "--lora-rank 16 --quantize 4bit"),
        slow(24, "--max-new-tokens 1024", "--lora-rank 16"),
        slow(150, "--max-new-tokens 1024", "--optimizer adamw-8bit"),
        slow(12, "--lora-rank 16 --quantize 4bit --max-new-tokens 32000", "--max-new-tokens 16000"),
        slow(
            24,
            "--lora-rank 16 --max-new-tokens 2048 --no-activation-checkpointing",
            "--activation-checkpointing",
        ),
    ],
)
def test_what_cannot_fit_is_refused_with_a_remedy_that_does(dry_run_8b, gib, flags, remedy):
    refused = dry_run_8b(*shlex.split(flags), device_memory=gib)
    assert (refused.code, re.search(r"would fit with (.+?) \([\d.]+ GiB", refused.err)[1]) == (2, remedy)
    kept = re.sub(r"--no-\S+|--max-new-tokens 32000", "", flags)
    assert dry_run_8b(*shlex.split(f"{kept} {remedy}"), device_memory=gib).json["memory"]["peak_gib"] < gib


def test_the_start_says_what_would_be_faster(cli, jsonl, monkeypatch):
    Qwen2Config(**QWEN_SHAPE).save_pretrained("small")
    tiny.tokenizer().save_pretrained("small")
    flags = {
        "model": "small",
        "data": jsonl([{"prompt": "a", "answer": 1}]),
        "reward": "math",
        "dry_run": True,
    }
    assert "faster" not in (roomy := cli("train", device_memory=40, **flags).err)
    assert "--lora-rank" not in roomy

    monkeypatch.setattr("reroll.kernels.tensors.is_before_ampere", lambda device: True)
    on_a_t4 = cli("train", device_memory=14.5, **flags).err
    assert "compute capability 8.0 or above" in on_a_t4
    assert "--lora-rank 16 would fit without checkpointing" in on_a_t4


def test_adapters_on_experts_are_counted():
    source = ModelSource("30B-A3B", Qwen3MoeConfig(num_hidden_layers=48, head_dim=128), None, frozenset())
    attention, expert = 2 * (2048 + 4096) + 2 * (2048 + 512), 2 * (2048 + 2 * 768) + (768 + 2048)
    assert MemoryModel(source, GPU, paper(), LORA).sizes.trained == 48 * 16 * (attention + 128 * expert)


def test_auto_compiles_only_a_run_that_repays_it(plan_on):
    assert [plan_on(80, updates=updates).compile for updates in (3, 100)] == [False, True]
    assert plan_on(80, updates=3, compile=True).compile
    assert not plan_on(80, updates=100, compile=False).compile


def test_a_cpu_keeps_2048_and_does_not_compile(tiny_model):
    info = reroll.train(model=tiny_model, updates=10**6, dry_run=True, **RL).info
    assert (info["options"]["micro_batch_tokens"], info["plan"]["compile"]) == (2048, False)


def test_a_resumed_run_keeps_its_micro_batch_even_one_that_was_halved(tiny_model, monkeypatch):
    sizes = []

    def score(self, batch, *args, real=LanguageModel.score, **kwargs):
        sizes.append(len(batch.ids))
        if len(batch.ids) > 100:
            raise torch.OutOfMemoryError
        return real(self, batch, *args, **kwargs)

    monkeypatch.setattr(LanguageModel, "score", score)
    options = {"model": tiny_model, "out": "run", "prompts_per_round": 4, **RL}
    reroll.train(updates=1, micro_batch_tokens=200, **options)
    sizes.clear()
    assert reroll.train(updates=2, resume=True, **options).info["options"]["micro_batch_tokens"] == 100
    assert max(sizes) <= 100
    assert (
        reroll.train(updates=3, resume=True, micro_batch_tokens=90, **options).info["options"][
            "micro_batch_tokens"
        ]
        == 90
    )

    info = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(info | {"device": "cuda:0"}))
    assert (
        reroll.train(updates=4, resume=True, dry_run=True, **options).info["options"]["micro_batch_tokens"]
        == 2048
    )


def test_compile_is_refused_or_explained_where_it_cannot_apply(cli, jsonl, caplog):
    flags = {
        "model": tiny.save("model", tiny.model("falcon_h1")),
        "data": jsonl([{"prompt": "a", "completion": "b"}]),
    }
    assert "auto, true or false" in cli("sft", compile="always", **flags).err
    assert "are not compiled: only the fast path's are" in cli("sft", compile="true", **flags).err
