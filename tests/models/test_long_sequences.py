"""Passes that trade time for memory, and the plan that says when."""

import pytest
from transformers import Qwen3Config

import reroll
from benchmarks import long_contexts
from benchmarks.workloads import QWEN3_8B_SHAPE
from reroll.models.forward import long_sequences
from reroll.models.forward.long_sequences import ALL_MEASURES, LongSequences
from reroll.models.memory.planning import Plan
from reroll.records import TokenGroup
from tests import devices, oracle, tiny
from tests.kernels.test_no_waits import no_waits, with_triton
from tests.models.test_scoring import fast_and_plain
from tests.tiers import slow, slow_except

GROUPS = oracle.ragged_groups(groups=2, prompt=(5, 20), completion=(10, 30))


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(long_sequences, "SLICE_TOKENS", 16)


def widest_inputs(policy):
    """The most tokens that any MLP's activation gets at once, in each pass from now on."""
    seen = []
    policy.module.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, x, y: seen.append(y.shape[1]))
    return seen


@pytest.mark.parametrize(
    "family", slow_except(["gpt_oss", "qwen3_5_text", "falcon_h1"], tiny.FAST + tiny.GENERAL)
)
def test_the_gradient_is_unchanged(family):
    module = tiny.model(family)
    policy = tiny.policy(module, long_sequences=ALL_MEASURES)
    if family == "gemma2":
        module.set_attn_implementation("eager")
    assert max(fast_and_plain(policy, module, GROUPS, 1000)) < 1e-4


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_an_adapters_gradient_is_unchanged_in_bf16(quantize):
    folder = tiny.save("model", tiny.model("qwen3", hidden_size=64, intermediate_size=64))
    gradients = []
    for measures in (LongSequences(), ALL_MEASURES):
        with pytest.MonkeyPatch.context() as patch:
            plan = Plan(long_sequences=measures)
            patch.setattr("reroll.training.own_loop.loading.make_plan", lambda *_, plan=plan: plan)
            network = reroll.Policy.load(folder, lora_rank=2, quantize=quantize, precision="bf16").network
        seen = widest_inputs(network)
        (batch,) = network.micro_batches(GROUPS, 1000)
        network.score(batch).logp.sum().backward()
        assert (max(seen) == 16) == (measures == ALL_MEASURES)
        gradients.append(oracle.gradient(network.module))
    assert oracle.relative_error(*gradients) < 0.02


def test_a_pass_gets_only_the_measures_that_its_own_length_needs(monkeypatch):
    policy = tiny.policy(tiny.model(), long_sequences=LongSequences(10, 20, 40))
    seen = widest_inputs(policy)
    on_host = []
    monkeypatch.setattr(
        long_sequences, "_to_host", lambda x, real=long_sequences._to_host: on_host.append(x.shape) or real(x)
    )

    def run(tokens):
        seen.clear()
        (batch,) = policy.scorer.pack([TokenGroup([5] * tokens, [[6]])], 1000)
        policy.score(batch).logp.sum().backward()
        return seen

    assert run(10) == [10]
    assert run(20) == [20, 20]
    assert set(run(40)) == {16, 8}
    assert not on_host
    run(41)
    assert on_host.count((1, 41, 32)) == 2


def test_a_long_pass_never_waits(device):
    policy = with_triton(long_sequences=ALL_MEASURES)
    (batch,) = policy.scorer.pack(GROUPS[:1], 1000)
    with no_waits():
        policy.score(batch).logp.sum().backward()
    found = oracle.gradient(policy.module)

    plain = with_triton()
    plain.score(batch).logp.sum().backward()
    assert oracle.relative_error(found, oracle.gradient(plain.module)) < 3 * devices.TOLERANCE


@pytest.mark.parametrize(
    ("tokens", "measures"),
    [*((2000, name) for name in long_contexts.MEASURES), slow(16_000, "and on the host")],
)
def test_the_estimate_is_within_a_fifth_of_the_live_tensors(tokens, measures, monkeypatch):
    monkeypatch.setattr(long_sequences, "SLICE_TOKENS", tokens // 4)
    source = long_contexts.small_model("qwen3", {})
    estimate, peak = long_contexts.estimate_and_peak(
        source, tiny.CPU, 4, long_contexts.MEASURES[measures], tokens
    )
    assert estimate == pytest.approx(peak, rel=0.2)


def plan_8b(gib, tokens, **config):
    Qwen3Config(**QWEN3_8B_SHAPE | config).save_pretrained("8b")
    tiny.tokenizer().save_pretrained("8b")
    return reroll.train(
        model="8b", data=[{"prompt": "a" * 1000, "answer": 1}], reward="math", lora_rank=16, quantize="4bit",
        max_new_tokens=tokens - 1000, device_memory=gib, dry_run=True,
    ).info  # fmt: skip


def test_32_000_tokens_of_an_8b_model_fit_23_gib(caplog):
    info = plan_8b(23, 32_000)
    assert info["memory"]["peak_gib"] < 23
    assert 4096 < info["plan"]["slice_above"] < info["plan"]["offload_above"] < 32_000
    assert info["host"]["activations_gib"] == 9  # 36 layers of 250 MiB, which are pinned as 256
    assert "a sequence keeps its layers' inputs on the host" in caplog.text


def test_128_000_fit_79_once_the_context_is_extended():
    with pytest.raises(reroll.InputError, match="40960 tokens"):
        plan_8b(79, 128_000)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768, "rope_theta": 1e6}
    info = plan_8b(79, 128_000, rope_parameters=yarn)
    assert info["memory"]["peak_gib"] < 79
    assert not info["options"]["activation_checkpointing"]  # Short sequences run at full speed.


@pytest.mark.parametrize(
    ("tokens", "measures"),
    [(4000, []), (20_000, ["checkpoint_above"]), (40_000, ["checkpoint_above", "slice_above"])],
)
def test_no_measure_is_planned_that_is_not_needed(tokens, measures):
    plan = plan_8b(47, tokens)["plan"]
    assert [name for name in plan if name.endswith("_above")] == measures
