"""Whole commands through the Triton kernels: on the GPU if there is one, and else in the interpreter."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import reroll
from reroll.options.training import TrainOptions
from reroll.training.update.learner import Learner
from tests import devices, oracle, tiny

SCORING = {"triton_packed_attention": "on", "triton_head": "on"}
SAMPLING = SCORING | {"triton_draw": "on", "triton_paged_attention": "on", "cuda_graphs": "on"}
PAIRS = [{"prompt": "p" * n, "chosen": f"a{n}" * n, "rejected": "b"} for n in range(1, 5)]
SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def checksum(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.fixture
def model(device):
    return tiny.save("model", tiny.model("qwen2", **SHAPE))


def train_beside_the_oracle(monkeypatch, name, tolerance, **options):
    """The run, once its first update's log-probs and gradient have been found to be the plain version's."""
    first = {}

    def watched(self, batch, method, real=Learner.backward):
        metrics = real(self, batch, method)
        if not first:
            first.update(batch=batch, logp=batch.behavior_logp, sampler_logp=batch.sampler_logp)
            first.update(gradient=oracle.gradient(self._model.module))
        return metrics

    monkeypatch.setattr(Learner, "backward", watched)
    run = reroll.train(model=name, reward=checksum, **options)
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    groups, rewards = first["batch"].token_groups, first["batch"].rewards
    with torch.no_grad():
        logp = oracle.scores(module, groups)[0]
    settings = TrainOptions.resolve(None, {"model": name, "reward": checksum, **options})
    oracle.rl_loss(settings, module, groups, rewards, logp, logp).backward()
    for found in (first["logp"], first["sampler_logp"]):
        assert (found - torch.cat(logp)).abs().mean() < tolerance
    assert oracle.relative_error(first["gradient"], oracle.gradient(module)) < 5 * tolerance
    assert all(0 < line["sampler_gap"] < tolerance for line in run.metrics)
    return run


@pytest.mark.slow
def test_a_pretrained_model_on_countdown_agrees_with_the_oracle(real_data, monkeypatch):
    monkeypatch.setattr("reroll.training.session.session.Session._save", lambda *_, **__: None)  # 1.6 GB
    monkeypatch.setattr("reroll.training.session.model_folders.ModelFolders.rehearse", lambda _: None)
    run = train_beside_the_oracle(
        monkeypatch, "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-4, data=real_data / "countdown/train.parquet",
        max_rows=8, prompts_per_round=1, group_size=3, max_new_tokens=12, updates=1,
    )  # fmt: skip
    assert (run.status, run.info["fast_path"], run.info["alarms"]) == ("finished", True, [])


def test_the_triton_kernels_on_countdown_agree_with_the_oracle(model, real_data, monkeypatch):
    run = train_beside_the_oracle(
        monkeypatch, model, devices.TOLERANCE, data=real_data / "countdown/train.parquet", max_rows=8,
        max_prompt_tokens=100, overlong="truncate", prompts_per_round=2, group_size=2, max_new_tokens=6, updates=2,
        reuse=1, entropy_coef=0.1,
    )  # fmt: skip
    assert run.info["tuned"] == SAMPLING


@pytest.mark.parametrize(
    ("command", "options", "parts"),
    [
        (reroll.sft, {"activation_checkpointing": True}, SCORING),
        (reroll.prefer, {"lora_rank": 2, "loss": "dpo"}, SCORING),
        (reroll.train_reward_model, {}, {"triton_packed_attention": "on"}),
    ],
)
def test_the_supervised_stages_use_the_same_kernels(model, command, options, parts):
    ours, plain = (
        command(model=model, data=PAIRS, updates=2, lr=1e-2, **options, **more)
        for more in ({}, {"device": "cpu", "kernels": "pytorch"})
    )
    assert (ours.info["tuned"], plain.info["tuned"]) == (parts, {})
    for name in ("loss", "grad_norm"):
        expected = pytest.approx([line[name] for line in plain.metrics], rel=10 * devices.TOLERANCE)
        assert [line[name] for line in ours.metrics] == expected


def test_greedy_evaluation_with_a_stop_text(model, caplog):
    module, data = tiny.with_fixed_logits([0, 0, 0, 0, 0, 1], **SHAPE), [{"prompt": "a"}]
    options = {"reward": checksum, "temperature": 0, "stop": "bbb", "max_new_tokens": 6, "out": "eval"}
    reroll.evaluate(model=module, tokenizer=tiny.tokenizer(letters="ab"), data=data, **options)
    assert json.loads(Path("eval/completions.jsonl").read_text())["completions"] == ["bbb"]
    assert "Going on" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_rank": 4, "activation_checkpointing": True, "lr": 2e-2},
        {"kernels": "pytorch"},
        {"precision": "fp32"},
    ],
)
def test_a_run_learns_on_the_gpu_and_nothing_is_built_after_its_first_update(gpu, options, monkeypatch):
    import triton

    built, marks = [], []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **event: built.append(event["repr"])
    )

    def count_a(completions):
        marks.append((len(built), torch._dynamo.utils.counters["stats"]["unique_graphs"]))
        return [text.count("a") / 40 for text in completions]

    name = tiny.save("model", tiny.model(vocabulary=13, hidden_size=64), tiny.tokenizer(letters="abcdefghi"))
    data = [{"prompt": "bcd" * length} for length in range(1, 40)]
    settings = {
        "updates": 30,
        "lr": 3e-3,
        "max_new_tokens": 40,
        "compile": "precision" not in options,
    } | options
    run = reroll.train(model=name, data=data, reward=count_a, reuse=2, **settings)
    assert run.metrics[-1]["reward"] > 3 * run.metrics[0]["reward"]
    assert max(line["sampler_gap"] for line in run.metrics) < 0.02
    assert {part for part, outcome in run.info["tuned"].items() if outcome != "on"} <= {"triton"}
    assert run.info["options"]["micro_batch_tokens"] > 2048
    assert set(marks[1:]) == {marks[1]}, built[marks[1][0] :]


class Echo:
    def init(self, prompt):
        return prompt, {}

    def step(self, text):
        return {
            "observations": [{"role": "user", "content": "bc"}],
            "reward": text.count("a") / 8,
            "done": False,
        }


TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
EPISODES = {"environment": Echo, "reward": [], "max_turns": 3, "stop": ["b", "c"], "chat_template": TEMPLATE}
KINDS = {
    **{name: (name, {}) for name in ("qwen3_moe", "gpt_oss", "gemma2", "gemma4_text", "deepseek_v3")},
    **{name: (name, {}) for name in (*tiny.HYBRIDS, "falcon_h1")},
    "fp16": ("llama", {"precision": "fp16"}),
    "4bit": ("llama", {"quantize": "4bit", "lora_rank": 8, "lr": 1e-2}),
    "8bit": ("llama", {"optimizer": "adamw-8bit"}),
    "auto": ("llama", {"reuse": "auto", "lr": 3e-4}),
    "frugal": ("llama", {"reuse": "auto", "lr": None, "algorithm": "frugal"}),
    "episodes": ("llama", EPISODES),
    "hybrid episodes": ("qwen3_5_text", EPISODES),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_run_learns_on_the_gpu(gpu, kind):
    def count_a(completions):
        return [text.count("a") / 24 for text in completions]

    family, options = KINDS[kind]
    if kind.endswith("bit"):
        pytest.importorskip("bitsandbytes")
    name = tiny.save("model", tiny.model(family, vocabulary=13), tiny.tokenizer(letters="abcdefghi"))
    settings = {
        "reward": count_a,
        "rounds": 12,
        "reuse": 2,
        "lr": 3e-3,
        "max_new_tokens": 24,
        "device_memory": 4,
    }
    run = reroll.train(model=name, data=[{"prompt": "bcd" * n} for n in range(1, 9)], **settings | options)
    assert run.metrics[-1]["reward"] > 2 * run.metrics[0]["reward"]
    assert max(line["sampler_gap"] for line in run.metrics) < 0.03
    assert set(run.info["tuned"].values()) <= {"on"}, run.info["tuned"]
    assert ("cuda_graphs" in run.info["tuned"]) == (family in tiny.FAST)


def test_a_deterministic_run_resumes_exactly_in_a_new_process(gpu, jsonl):
    tiny.save("model", tiny.model("qwen2", hidden_size=256, intermediate_size=512, head_dim=64))
    Path("reward.py").write_text(
        "def checksum(completion_ids):\n    return [sum(i) % 7 for i in completion_ids]\n"
    )
    data = jsonl([{"prompt": f"prompt {n} " * n} for n in range(1, 20)])
    flags = f"--model model --data {data} --reward reward.py:checksum --reuse 2 --lr 1e-3"
    flags += " --deterministic --compile true"

    def start(out, updates):
        command = [sys.executable, "-m", "reroll", "train", *flags.split(), "--resume", "--out", out]
        # With a cache of its own, so that the compiler must make the same choices afresh.
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(Path(f"cache-{out}").resolve())}
        return subprocess.Popen([*command, "--updates", str(updates)], env=os.environ | cache)

    whole = start("whole", 6)
    assert [start("parts", 3).wait(), start("parts", 6).wait(), whole.wait()] == [0, 0, 0]
    assert set(reroll.Run.open("parts").info["tuned"].values()) == {"on"}
    weights = [load_file(f"{out}/model/model.safetensors") for out in ("whole", "parts")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_sharded_rank_samples_with_graphs_from_gathered_weights(gpu, monkeypatch):
    """One rank, since two cannot share a card."""
    import torch.distributed as dist

    real = devices.Placement.choose
    monkeypatch.setattr(devices.Placement, "choose", lambda options: replace(real(options), shard=True))
    judge = tiny.save("judge", tiny.model(kind=transformers.AutoModelForSequenceClassification, num_labels=1))
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{Path('meeting').resolve()}", rank=0, world_size=1)
    try:
        options = {
            "data": PAIRS,
            "reward": f"model:{judge}",
            "updates": 3,
            "reuse": 1,
            "lr": 1e-2,
            "max_new_tokens": 40,
        }
        run = reroll.train(model=tiny.save("model"), **options)
    finally:
        dist.destroy_process_group()
    assert run.info["tuned"] == SAMPLING
    assert max(line["sampler_gap"] for line in run.metrics) < 0.02 < run.metrics[-1]["kl_reference"]


def test_the_doctor(cli):
    shown = cli("doctor")
    assert shown.code == 0
    for words in (
        "device: cpu",
        f"torch {metadata.version('torch')}",
        "sampling, with PyTorch's",
        "Nothing failed.",
    ):
        assert words in shown.out
    assert not any(Path().iterdir())


@pytest.mark.slow
def test_the_doctor_times_each_part_and_names_one_that_fails(model, cli, monkeypatch):
    import reroll.kernels.triton as package

    monkeypatch.setattr(package, "KERNELS", replace(package.KERNELS, head=lambda *_: 1 / 0))
    monkeypatch.setattr("reroll.commands.doctor._tiny_run", lambda *_: (None, None))
    monkeypatch.setattr("reroll.commands.doctor._GROUP_SIZE", 1)
    monkeypatch.setattr("reroll.commands.doctor._NEW_TOKENS", 3)
    shown = cli("doctor", "--json", model=model, micro_batch_tokens=110)
    found = json.loads(shown.out)
    assert (shown.code, found["failed"]) == (1, ["triton_head"])
    assert "ZeroDivisionError" in found["notes"]["triton_head"]
    timed = {part["name"] for part in found["parts"] if part["gain"]}
    assert timed >= SAMPLING.keys() - {"triton_head"}
