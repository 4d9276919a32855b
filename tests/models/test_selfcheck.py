"""Each fast part, broken on purpose. The run must notice, say so, and be right without it."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import reroll
from reroll.kernels import pytorch
from reroll.models.devices import Placement
from reroll.models.memory.planning import Plan
from reroll.models.selfcheck import parts, scoring
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.records import TokenGroup
from reroll.sampling.builtin import BuiltinSampler
from reroll.sampling.engine.graphs import DecodeGraphs
from reroll.sampling.interface import Request, SamplingParams
from tests import devices, oracle, tiny

KERNELS = ["triton_packed_attention", "triton_head", "triton_draw", "triton_paged_attention"]


def selfchecked(compile=False, placement=devices.PLACEMENT, family="qwen2", **options):
    """Each part's outcome, after a look at whether what is left samples and scores rightly."""
    module = tiny.model(
        family, **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1} | options
    )
    policy = tiny.policy(module, placement=placement)
    selfcheck_scoring(policy, compile)
    (rows,) = BuiltinSampler(policy, SamplingParams(3), Plan(compile=compile)).sample(
        [Request([5, 6, 7], 2, 0)]
    )
    groups = [TokenGroup([5, 6, 7], [row.ids for row in rows])]
    expected = torch.cat(oracle.scores(module, groups)[0])
    (batch,) = policy.scorer.pack(groups, 100)
    (scored := policy.score(batch).logp).sum().backward()
    expected.sum().backward()
    for found in (scored, torch.tensor([logp for row in rows for logp in row.sampler_logp])):
        assert devices.error(found, expected) < devices.TOLERANCE
    assert (
        oracle.relative_error(oracle.gradient(policy.module), oracle.gradient(module)) < 5 * devices.TOLERANCE
    )
    return policy.selfchecks


def off(outcomes):
    return {part: reason for part, reason in outcomes.items() if reason != "on"}


@pytest.fixture
def triton(device, monkeypatch):
    """The faults are in what surrounds a body, so on a CPU PyTorch's stand in for the slow interpreter."""
    import reroll.kernels.triton as package

    if not devices.HAS_GPU:
        monkeypatch.setattr(package, "KERNELS", pytorch.KERNELS)
    return package


def out_of_shared_memory(*args, **kwargs):
    raise RuntimeError("out of resource: shared memory")


def half_the_query_gradient(real):
    def plan(*args):
        attend = next(iter(real(*args)))
        return [lambda query, *rest: attend((query + query.detach()) / 2, *rest)]

    return plan


def another_temperature(real):
    return lambda hidden, head, targets, temperature, *rest: real(
        hidden, head, targets, 1.2 * temperature, *rest
    )


def always_the_first_token(real):
    return lambda hidden, head, uniforms, distribution, *rest: real(hidden, head, 0 * uniforms, distribution)


def another_rows_pages(real):
    return lambda cache, table, positions: real(cache, table.flip(0), positions)


def test_a_hybrid_whose_step_mixes_up_its_slots_samples_without_it_and_without_graphs(triton, monkeypatch):
    def step(cache, slots, real=triton.KERNELS.state_step):
        return real(cache, slots.flip(0))

    monkeypatch.setattr(triton, "KERNELS", replace(triton.KERNELS, state_step=step))
    outcomes = selfchecked(family="qwen3_5_text", num_hidden_layers=2)
    assert list(off(outcomes)) == ["triton_state_step"]
    assert "cuda_graphs" not in outcomes


@pytest.mark.parametrize(
    ("kernel", "fault", "reason"),
    [
        ("packed_attention", half_the_query_gradient, "its gradients differ"),
        ("head", another_temperature, "its log-probs differ"),
        ("draw", always_the_first_token, "do not follow the model's distribution"),
        ("paged_attention", another_rows_pages, "its log-probs differ"),
    ],
)
def test_a_kernel_that_disagrees_is_left_out_and_the_others_stay(
    triton, monkeypatch, caplog, kernel, fault, reason
):
    monkeypatch.setattr(
        triton, "KERNELS", replace(triton.KERNELS, **{kernel: fault(getattr(triton.KERNELS, kernel))})
    )
    outcomes = selfchecked()
    assert set(KERNELS) <= set(outcomes)
    assert list(off(outcomes)) == [f"triton_{kernel}"]
    assert f"without triton_{kernel}" in caplog.text
    assert reason in caplog.text


def test_kernels_that_fail_to_build_are_left_out(triton, monkeypatch, caplog):
    monkeypatch.setattr(triton, "KERNELS", type(triton.KERNELS)(*[out_of_shared_memory] * 7))
    assert list(off(selfchecked())) == KERNELS
    assert caplog.text.count("failed to build or run (RuntimeError: out of resource: shared memory)") == 4


def test_graphs_that_replay_stale_inputs_are_left_out(triton, monkeypatch):
    def stale(self, batch, real=DecodeGraphs.__call__):
        return real(self, batch._replace(tokens=0 * batch.tokens))

    monkeypatch.setattr(DecodeGraphs, "__call__", stale)
    assert list(off(selfchecked())) == ["cuda_graphs"]


def test_a_step_that_cannot_be_captured_runs_without_graphs(triton, monkeypatch):
    def waiting(hidden, *rest, real=triton.KERNELS.draw):
        assert hidden.sum().item() != 0
        return real(hidden, *rest)

    monkeypatch.setattr(triton, "KERNELS", replace(triton.KERNELS, draw=waiting))
    if not devices.HAS_GPU:
        monkeypatch.setattr(DecodeGraphs, "capture", out_of_shared_memory)
    assert list(off(selfchecked())) == ["cuda_graphs"]


@pytest.mark.parametrize(
    "compiled", [lambda f: out_of_shared_memory, lambda f: lambda x, **kwargs: f(x, **kwargs) + 1]
)
def test_layers_that_compile_wrongly_or_not_at_all_run_eagerly(triton, monkeypatch, caplog, compiled):
    monkeypatch.setattr(torch, "compile", lambda function, options: compiled(function))
    outcomes = selfchecked(compile=True)
    assert list(off(outcomes)) == ["compiled_layers", "compiled_decode"]
    assert outcomes["cuda_graphs"] == "on"
    assert "Compiling the model's layers" in caplog.text


def test_a_missing_triton_is_said_once(device, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "reroll.kernels.triton", None)
    assert list(selfchecked()) == ["triton"]
    assert caplog.text.count("Triton cannot be imported") == 1


def test_pytorchs_kernels_can_be_asked_for(device, caplog):
    assert selfchecked(placement=replace(devices.PLACEMENT, triton=False)) == {}
    assert not caplog.text


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({}, None),
        ({"capability": (7, 5)}, None),
        ({"capability": (6, 0)}, "compute capability 7.0"),
        ({"dtype": torch.float32}, "--precision bf16"),
        ({"hip": "7.1"}, "for NVIDIA GPUs"),
        ({"device": "mps"}, "for NVIDIA GPUs"),
        ({"compiler": "no-such-compiler"}, "needs a C compiler"),
    ],
)
def test_machines_that_cannot_run_triton_get_pytorchs_kernels(monkeypatch, caplog, machine, reason):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: machine.get("capability", (8, 9)))
    monkeypatch.setattr(torch.version, "hip", machine.get("hip"))
    monkeypatch.setenv("CC", machine.get("compiler", sys.executable))
    device, dtype = torch.device(machine.get("device", "cuda")), machine.get("dtype", torch.bfloat16)
    runtime = SimpleNamespace(device=device, compute_dtype=dtype, placement=Placement(device))
    assert (parts.triton_kernels(runtime, {}) is None) == bool(reason)
    assert reason in caplog.text if reason else not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_check_allows_for_a_pretrained_models_rounding_in_bf16(name):
    policy = tiny.policy(name, name, Placement(torch.device("cpu"), torch.bfloat16), trainable=False)
    assert parts.passes({}, "pytorch", scoring._ScoringCheck(policy.runtime, has_head=True).run)


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_no_attention_call_may_go_to_cudnn(family, monkeypatch):
    allowed = []

    def watched(*args, real=torch.nn.functional.scaled_dot_product_attention, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    reroll.train(
        model=tiny.save("model", tiny.model(family)), data=[{"prompt": "ab"}], updates=1, max_new_tokens=3,
        reward=lambda completion_ids: list(map(sum, completion_ids)), prompts_per_round=1, precision="bf16",
        activation_checkpointing=True,
    )  # fmt: skip
    assert len(allowed) > 10
    assert not any(allowed)
    assert torch.backends.cuda.cudnn_sdp_enabled()  # the caller's own setting is back


@pytest.mark.parametrize("family", ["gpt_oss", *devices.on_gpu("gemma2", "granitemoe")])
def test_sinks_caps_and_experts_pass_the_checks(triton, family):
    options = {} if family == "granitemoe" else {"layer_types": ["sliding_attention"]}
    outcomes = selfchecked(devices.HAS_GPU, family=family, **options)
    assert set(outcomes.values()) == {"on"}
    assert ("triton_grouped_matmul" in outcomes) == (family != "gemma2")
