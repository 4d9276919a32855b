"""Recurrent layers that run their own code: their path in half precision, their memory, and what the user is told."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from reroll.models.devices import Placement
from reroll.models.forward import recurrent
from reroll.models.forward.probe import probe
from reroll.models.forward.runtime import Runtime
from reroll.models.forward.scorers import PaddedScorer, RowScorer
from reroll.models.loading.source import open_source
from reroll.models.memory.footprint import MemoryModel
from reroll.models.memory.workload import Training, Workload
from reroll.records import TokenGroup
from tests import tiny

BF16 = Placement(torch.device("cpu"), torch.bfloat16)
# With the head and state sizes of published models.
SHAPES = {
    "falcon_h1": {"mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 128, "mamba_chunk_size": 128},
    "mamba": {"state_size": 16},
}  # fmt: skip


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", tiny.GENERAL)
def test_a_hybrid_is_batched_in_half_precision(family, rank):
    policy = tiny.policy(tiny.model(family), placement=BF16, lora_rank=rank)
    assert type(policy.scorer) is PaddedScorer
    assert policy.runtime.findings.own_cache is not None


def test_a_hybrid_that_waits_on_the_host_to_be_sharded_is_batched():
    module = tiny.model("falcon_h1")
    elsewhere = Placement(torch.device("meta"), torch.bfloat16, shard=True)
    runtime = Runtime(module, open_source(module, tiny.tokenizer()), elsewhere, torch.bfloat16)
    assert probe(runtime, is_classifier=False, longest=100).can_pad
    assert (runtime.device.type, runtime.compute_dtype) == ("meta", torch.bfloat16)


def test_a_model_that_cannot_be_batched_is_told_why(monkeypatch, caplog):
    def shifted(scorer, batch, real=PaddedScorer.hidden_states):
        return real(scorer, batch).roll(1, 0)

    monkeypatch.setattr(PaddedScorer, "hidden_states", shifted)
    assert type(tiny.policy(tiny.model("falcon_h1")).scorer) is RowScorer
    assert "padding changes its outputs, so it runs a row at a time" in caplog.text


def install(monkeypatch, *modules):
    """Of the packages with recurrent kernels, make these seem installed, and no others."""

    def find_spec(name, *rest, real=importlib.util.find_spec):
        if name in ("fla", "mamba_ssm", "causal_conv1d"):
            return object() if name in modules else None
        return real(name, *rest)

    monkeypatch.setattr(importlib.util, "find_spec", find_spec)


@pytest.mark.parametrize(
    ("family", "installed", "missing"),
    [
        ("olmo_hybrid", [], "flash-linear-attention causal-conv1d"),
        ("olmo_hybrid", ["fla"], "causal-conv1d"),
        ("nemotron_h", [], "mamba-ssm causal-conv1d"),
        ("mamba", ["causal_conv1d"], "mamba-ssm"),
        ("mamba", ["causal_conv1d", "mamba_ssm"], None),
    ],
)
def test_the_notice_names_the_kernels_that_are_missing(family, installed, missing, monkeypatch, caplog):
    module = tiny.model(family)
    install(monkeypatch, *installed)
    tiny.policy(module)
    if missing:
        assert f"`pip install {missing}`" in caplog.text
    else:
        assert "pip install" not in caplog.text


def memory_model(module, placement=BF16):
    workload = Workload([(128, 129)], prompts=1, group_size=2, samples=True)
    return MemoryModel(open_source(module, tiny.tokenizer()), placement, workload, Training(lora_rank=2))


@pytest.mark.parametrize("family", SHAPES)
def test_the_estimate_is_near_what_autograd_keeps(family):
    module = tiny.model(family, **SHAPES[family])
    policy = tiny.policy(module, placement=BF16, lora_rank=2)
    (batch,) = policy.micro_batches([TokenGroup([5] * 128, [[6] * 129, [7] * 129])], 1000)
    storages = set()

    def keep(tensor):
        storages.add(tensor.untyped_storage())

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        policy.scorer.hidden_states(batch)
    storages -= {weight.untyped_storage() for weight in policy.module.parameters()}
    measured = sum(storage.nbytes() for storage in storages)

    memory = memory_model(module)
    passing = 2 * 257 * memory.sizes.recurrent.passing
    estimate = memory.footprint(1000, False).in_a_pass["activations"] - passing
    assert 0.75 < estimate / measured < 1.5
    assert (
        0.9 < memory.sizes.recurrent.state / policy.runtime.findings.own_cache.fixed <= 2
    )  # a state may be in bf16


def test_fused_kernels_lower_the_estimate_on_a_gpu_only(monkeypatch):
    module = tiny.model("falcon_h1", **SHAPES["falcon_h1"])
    gpu = replace(BF16, device=torch.device("cuda"))
    install(monkeypatch)
    plain = memory_model(module, gpu).sizes.recurrent
    install(monkeypatch, "mamba_ssm")
    assert memory_model(module).sizes.recurrent == plain
    assert 0 < memory_model(module, gpu).sizes.recurrent.kept < plain.kept


def test_a_model_without_recurrent_layers_has_no_such_memory():
    assert memory_model(tiny.model()).sizes.recurrent == recurrent.RecurrentMemory(0, 0, 0, 0)
