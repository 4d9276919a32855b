"""The fast path against each model's own forward pass."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from reroll.kernels.pytorch import head
from reroll.models.forward.packing import pack_groups
from reroll.models.language_model import LanguageModel
from reroll.models.loading.source import open_source
from reroll.records import TokenGroup
from tests import oracle, tiny
from tests.tiers import slow


def fast_and_plain(policy, module, groups, max_tokens, temperature=1.0):
    """Log-probs, entropies and the gradient of a random mixture of them, both ways."""
    tokens = sum(sum(group.lengths) for group in groups)
    mixture = torch.randn(2, tokens, generator=torch.Generator().manual_seed(0))
    fast = torch.zeros(2, tokens)
    policy.module.zero_grad()
    for batch in policy.scorer.pack(groups, max_tokens):
        found = torch.stack(list(policy.score(batch, temperature, with_entropy=True)))
        (found * mixture[:, batch.token_indices]).sum().backward()
        fast[:, batch.token_indices] = found.detach().float()
    module.zero_grad()
    plain = torch.stack([torch.cat(rows) for rows in oracle.scores(module, groups, temperature)])
    (plain * mixture).sum().backward()
    return (fast - plain).abs().max(), oracle.relative_error(
        oracle.gradient(policy.module), oracle.gradient(module)
    )


EVERY_FAMILY = [*tiny.FAST, *tiny.GENERAL]
QUICK = ["llama", "gemma4_text", "gpt_oss", "qwen3_next"]


@pytest.mark.parametrize(
    ("family", "checkpointing"),
    [
        *((family, False) for family in EVERY_FAMILY),
        *((family, True) for family in QUICK),
        *(slow(family, True) for family in EVERY_FAMILY if family not in QUICK),
    ],
)
def test_log_probs_and_gradients_equal_the_plain_version(family, checkpointing, caplog):
    module = tiny.model(family)
    policy = tiny.policy(module, activation_checkpointing=checkpointing)
    if family == "gemma2":
        module.set_attn_implementation("eager")  # the only one that soft-caps attention
    assert (not policy.is_fast) == (family in tiny.GENERAL) == ("general path" in caplog.text)
    # Short and long completions, so that both kinds of attention tile run, and rows pass any sliding window.
    groups = oracle.ragged_groups(groups=3) + oracle.ragged_groups(
        1, groups=1, prompt=(20, 20), completion=(30, 90)
    )
    value_error, gradient_error = fast_and_plain(policy, module, groups, max_tokens=150, temperature=0.7)
    assert value_error < 1e-4
    assert gradient_error < 1e-4


@pytest.fixture(scope="module")
def gpt2():
    module = tiny.model("gpt2", n_layer=1)
    return tiny.policy(module), module


@settings(max_examples=25)
@given(
    st.integers(0, 999),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(1, 150),
    st.integers(1, 150),
    st.integers(1, 900),
)
def test_any_packing_gives_the_same_result(gpt2, seed, groups, size, prompt, completion, max_tokens):
    drawn = oracle.ragged_groups(seed, groups, size, prompt=(1, prompt), completion=(1, completion))
    for batch in pack_groups(drawn, max_tokens, torch.device("cpu")):
        assert len(batch.ids) <= max_tokens or len(batch.row_indices) == 1
    assert max(fast_and_plain(*gpt2, drawn, max_tokens)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [  # the first has logits so large that two correct fp32 layouts differ
        ("EleutherAI/pythia-70m", torch.float64),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", torch.float32),
    ],
)
def test_pretrained_models(name, dtype):
    module = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    policy = LanguageModel(open_source(module), tiny.CPU, trainable=True)
    words = policy.source.tokenizer.encode
    groups = [
        TokenGroup(words("The capital of France"), [words(" is Paris."), words(" lies on the Seine, and")])
    ]
    assert policy.is_fast
    assert max(fast_and_plain(policy, module, groups, 100)) < 1e-4


def test_the_head_with_a_bias_and_chunks_that_are_computed_again(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", {"cpu": 1})
    monkeypatch.setattr(head, "MIN_CHUNK_VOCAB", 50)
    monkeypatch.setattr(head, "KEPT_LOGITS", 260 * 9)
    module = tiny.model()
    module.lm_head = torch.nn.Linear(32, 260)
    assert (
        max(fast_and_plain(tiny.policy(module), module, oracle.ragged_groups(), 20, temperature=1.3)) < 1e-4
    )


def test_a_cap_that_small_logits_hide_is_found():
    capped = tiny.model(
        "gemma2",
        final_logit_softcapping=30.0,
        attn_logit_softcapping=None,
        layer_types=["full_attention"] * 2,
    )
    assert tiny.policy(capped).runtime.findings.transform == (1, 30)


def test_a_prompt_is_run_once_with_no_padding():
    (batch,) = pack_groups([TokenGroup([7, 2, 8], [[5, 6, 2], [9, 2]])], 100, torch.device("cpu"))
    assert batch.ids.tolist() == [7, 2, 8, 5, 6, 9]
    assert batch.targets.tolist() == [5, 6, 2, 9, 2]


def test_a_completion_that_was_drawn_twice_is_run_once_and_counts_twice():
    module, groups = tiny.model(), [TokenGroup([7, 8], [[5, 6, 2], [9, 2], [5, 6, 2], [5, 6, 4]])]
    policy, (batch,) = tiny.policy(module), pack_groups(groups, 100, torch.device("cpu"))
    assert batch.ids.tolist() == [7, 8, 5, 6, 9]
    weights = torch.arange(11.0)
    (policy.score(batch).logp @ weights).backward()
    (torch.cat(oracle.scores(module, groups)[0]) @ weights).backward()
    assert oracle.relative_error(oracle.gradient(policy.module), oracle.gradient(module)) < 1e-5


def test_tokens_that_look_like_padding_are_attended_and_trained():
    module = tiny.model(pad_token_id=2)
    groups = [TokenGroup([7, 2, 8], [[5, 6, 2]])]
    found = tiny.policy(module).log_probs(pack_groups(groups, 100, torch.device("cpu")), tokens=3)
    assert found.tolist() == pytest.approx(oracle.scores(module, groups)[0][0].tolist(), abs=1e-5)


def test_attention_work_follows_the_rows_and_not_the_packed_length():
    def area(size):
        (batch,) = pack_groups(
            [TokenGroup([1] * 20, [[row] * 300 for row in range(size)])], 10**6, torch.device("cpu")
        )
        return sum(tiles.queries.numel() * tiles.keys.shape[1] for tiles in batch.layer_kernels.batches)

    assert area(16) == 8 * area(2)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(
            [self.elements, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))]
        )
        return result


@pytest.mark.slow
def test_the_full_logits_never_exist():
    policy = tiny.policy(tiny.model("qwen2", vocabulary=151_936, hidden_size=8, max_position_embeddings=2048))
    groups = oracle.ragged_groups(groups=1, size=4, completion=(1024, 1024))
    (batch,) = pack_groups(groups, 10**6, policy.device)
    with LargestTensor() as largest:
        policy.score(batch, with_entropy=True).logp.sum().backward()
    assert 151_936 < largest.elements < 4 * 1024 * 151_936 / 25


def test_bf16_chunks_add_up_in_fp32(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", {"cpu": 1})
    monkeypatch.setattr(head, "MIN_CHUNK_VOCAB", 1)
    layer, hidden = torch.nn.Linear(1, 1024, bias=False), torch.zeros(1, 1, requires_grad=True)
    with torch.no_grad():
        layer.weight.fill_(1)[0] = 0
    logp, _ = head.scores(hidden, layer, torch.tensor([0]), 1.0, False, torch.bfloat16)
    logp.backward()
    # A sum in bf16 would stop at 1/4.
    assert (logp.exp().item(), hidden.grad.item()) == pytest.approx((1 / 1024, -1023 / 1024))
