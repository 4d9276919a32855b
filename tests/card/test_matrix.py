"""The life of a run as a user has it on a GPU: in half precision, with Triton's kernels, with LoRA and in 4 bits.

Each cell trains, is interrupted, resumes, and is exported. Plain transformers must then agree with the trainer.
reroll goes on more slowly where one of its parts fails, so each cell also asserts which parts it got.
"""

import copy
import signal
from contextlib import contextmanager
from typing import NamedTuple

import peft
import pytest
import torch
import transformers

import reroll
from reroll.kernels import fla
from reroll.models.forward import experts
from reroll.sampling.builtin import BuiltinSampler
from tests import oracle, tiny

pytestmark = pytest.mark.slow

DENSE_PARTS = {
    "triton_packed_attention",
    "triton_head",
    "triton_draw",
    "triton_paged_attention",
    "cuda_graphs",
}


HYBRID_PARTS = DENSE_PARTS | {"triton_state_step"}
ON_A_T4 = {"triton_draw", "triton_paged_attention", "triton_state_step", "cuda_graphs"}


class Kind(NamedTuple):
    family: str
    settings: dict
    scorer: str
    decoder: str
    parts: set
    expert_layers: int = 0


# The interpreter's time grows with the layers and the heads. bitsandbytes needs widths of 64.
WIDTHS = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
ONE_LAYER = WIDTHS | {"num_hidden_layers": 1}
# Each token goes to both experts. Given a choice, rounding would now and then change it, and a log-prob with it.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2}
ONE_STATE = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 64}
KINDS = {
    "dense": Kind("qwen2", ONE_LAYER, "PackedScorer", "PagedDecoder", DENSE_PARTS),
    # StarCoder2 has PyTorch's LayerNorm, which gives fp32 on a GPU. So in 4 bits, its values come in fp32.
    "windowed": Kind(
        "starcoder2", ONE_LAYER | {"sliding_window": 4}, "PackedScorer", "PagedDecoder", DENSE_PARTS
    ),
    "experts": Kind(
        "qwen3_moe",
        ONE_LAYER | EXPERTS,
        "PackedScorer",
        "PagedDecoder",
        DENSE_PARTS | {"triton_grouped_matmul"},
        1,
    ),
    "qwen3.5": Kind("qwen3_5_text", WIDTHS | ONE_STATE, "PackedScorer", "PagedDecoder", HYBRID_PARTS),
    "qwen3-next": Kind(
        "qwen3_next",
        WIDTHS | ONE_STATE | EXPERTS | {"mlp_only_layers": [1], "shared_expert_intermediate_size": 64},
        "PackedScorer",
        "PagedDecoder",
        HYBRID_PARTS | {"triton_grouped_matmul"},
        1,
    ),
    "lfm2": Kind(
        "lfm2", WIDTHS | {"block_auto_adjust_ff_dim": False}, "PackedScorer", "PagedDecoder", HYBRID_PARTS
    ),
    "general": Kind(
        "granitemoehybrid",
        WIDTHS
        | {"num_local_experts": 2, "mamba_d_head": 16, "shared_intermediate_size": 64, "logits_scaling": 1.0},
        "PaddedScorer",
        "PaddedDecoder",
        {"triton_head", "triton_grouped_matmul"},
        2,
    ),
}
WEIGHTS = {
    "full": {"lr": 3e-3},
    "lora": {"lr": 1e-2, "lora_rank": 4},
    "4bit": {"lr": 1e-2, "lora_rank": 4, "quantize": "4bit", "activation_checkpointing": True},
}
RUN = {
    "data": [{"prompt": "abcab"}, {"prompt": "dc"}], "prompts_per_round": 2, "group_size": 2, "max_new_tokens": 3,
    "updates": 3, "reuse": 2, "kl_coef": 0.01, "compile": False, "out": "run",
}  # fmt: skip
LETTERS = "abcdefghijkl"
GROUPS = oracle.ragged_groups(vocabulary=4 + len(LETTERS), prompt=(3, 9), completion=(4, 12))
TOLERANCES = {"bf16": 0.02, "fp16": 0.004}  # of a log-prob, in the mean


def by_place(completions):
    return [float(place % 2) for place in range(len(completions))]


class CtrlC:
    """A callback that interrupts the run in the middle of its first round."""

    def on_update(self, run, metrics):
        if metrics["update"] == 1:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def watching_samplers():
    samplers, begin = [], BuiltinSampler.__init__

    def watched(sampler, *arguments, **keywords):
        begin(sampler, *arguments, **keywords)
        samplers.append(sampler)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BuiltinSampler, "__init__", watched)
        yield samplers


@contextmanager
def watching_copies_of_experts():
    """Gives the layers that ran on PEFT's sum of their experts and their adapters, where autograd keeps it."""
    layers = []

    def watch(layer, inputs, output):
        is_summed = hasattr(layer, "has_gate") and not isinstance(layer.down_proj, torch.nn.Parameter)
        if is_summed and torch.is_grad_enabled():
            layers.append(type(layer).__name__)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        yield layers


@torch.no_grad()
def plain_log_probs(module):
    return torch.cat(oracle.scores(module.eval(), GROUPS)[0])


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def starting_model(folder, weights, precision, device):
    """The model as the run began with it, in fp32, made without reroll."""
    module = load(folder)
    if weights == "4bit":
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        for name, layer in module.model.named_modules():
            # Routers keep their precision, and so does a layer whose weight Mamba reads directly.
            if isinstance(layer, torch.nn.Linear) and not name.endswith(("gate", "mamba.out_proj")):
                values = layer.weight.data.to(device, dtype)
                packed, state = quantize_4bit(values, quant_type="nf4", compress_statistics=True)
                layer.weight.data = dequantize_4bit(packed, state).float().cpu()
    return module


def live_a_run(device, kind, weights, precision, parts, **more):
    if weights == "4bit":
        pytest.importorskip("bitsandbytes")
    module = tiny.model(kind.family, vocabulary=4 + len(LETTERS), **kind.settings)
    base = tiny.save("model", module, tiny.tokenizer(letters=LETTERS))
    options = RUN | WEIGHTS[weights] | more | {"model": base, "reward": by_place, "precision": precision}

    with watching_samplers() as samplers, watching_copies_of_experts() as copied:
        with pytest.raises(KeyboardInterrupt):
            reroll.train(**options, callbacks=[CtrlC()])
        stopped = reroll.Run.open("run")
        run = reroll.train(**options, callbacks=[CtrlC()], resume=True)
    reroll.export("run", out="exported")

    assert (stopped.status, run.status, run.info["resumed_from"]) == ("interrupted", "finished", 1)
    assert (run.info["device"], run.info["precision"]) == (str(device), precision)
    if (
        "triton_state_step" in parts
        and "triton_head" in parts
        and kind.family != "lfm2"
        and fla.is_installed()
    ):
        parts = parts | {"triton_delta_rule"}
    assert stopped.info["tuned"] == run.info["tuned"] == dict.fromkeys(parts, "on")
    assert len(samplers) == 2
    for sampler in samplers:
        assert type(sampler.policy.scorer).__name__ == kind.scorer
        assert type(sampler._decoder).__name__ == kind.decoder
        assert len(experts.taken_over(sampler.policy.module)) == kind.expert_layers
    assert not copied
    # A copy of the model takes along the kernel that its experts hold, and an operator cannot be copied.
    copy.deepcopy(experts.taken_over(samplers[-1].policy.module))

    tolerance = TOLERANCES[precision]
    assert [line["update"] for line in run.metrics] == [1, 2, 3]
    assert not any(line["skipped"] for line in run.metrics)
    assert max(line["sampler_gap"] for line in run.metrics) < tolerance
    assert run.metrics[0]["kl_reference"] == 0 < run.metrics[1]["kl_reference"], (
        "the resume lost the first update"
    )

    policy = samplers[-1].policy
    tokens = sum(sum(group.lengths) for group in GROUPS)
    trained = policy.log_probs(policy.micro_batches(GROUPS, 1000), tokens).cpu()
    start = starting_model(base, weights, precision, device)
    assert (plain_log_probs(start) - trained).abs().mean() > 5 * tolerance, "it learned nothing"
    reloaded = [load(run.model), load("exported")]
    if weights != "full":
        reloaded.append(peft.PeftModel.from_pretrained(start, run.path / "adapter"))
    for module in reloaded:
        assert (plain_log_probs(module) - trained).abs().mean() < tolerance


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("kind", KINDS)
def test_in_bf16_with_tritons_kernels(card, kind, weights):
    live_a_run(card, KINDS[kind], weights, "bf16", KINDS[kind].parts)


@pytest.mark.parametrize(("kind", "weights"), [("windowed", "4bit"), ("qwen3-next", "full")])
def test_in_fp16_with_tritons_kernels(card, kind, weights):
    live_a_run(card, KINDS[kind], weights, "fp16", KINDS[kind].parts)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [("dense", "full"), ("dense", "4bit"), ("experts", "lora"), ("qwen3.5", "lora"), ("lfm2", "full")],
)
def test_in_fp16_with_the_kernels_of_a_t4(card, kind, weights, monkeypatch):
    monkeypatch.setattr("reroll.kernels.tensors.is_before_ampere", lambda device: True)
    parts = KINDS[kind].parts & ON_A_T4
    if KINDS[kind].expert_layers:
        parts -= {"cuda_graphs"}
    live_a_run(card, KINDS[kind], weights, "fp16", parts)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("kind", KINDS)
def test_in_fp16_with_pytorchs_kernels(card, kind, weights):
    live_a_run(card, KINDS[kind], weights, "fp16", set(), kernels="pytorch")


def test_with_an_adapter_on_the_head(card):
    dense = KINDS["dense"]
    live_a_run(card, dense, "lora", "bf16", dense.parts, lora_targets=["all-linear", "lm_head"], lr=5e-3)
