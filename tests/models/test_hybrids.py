"""Recurrent layers on the fast path, where rows lie end to end. `test_scoring.py` has every family's gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reroll.kernels import fla, pytorch
from reroll.models.forward import mixers
from reroll.models.forward.scorers import PaddedScorer
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.records import TokenGroup
from tests import devices, oracle, tiny
from tests.models.test_scoring import fast_and_plain
from tests.sampling.test_engine import count_tokens

POISON = 9


@pytest.fixture(scope="module", params=["lfm2", "qwen3_5_text"])
def hybrid(request):
    module = tiny.model(request.param)
    return tiny.policy(module), module


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from([2, 9, 150]), st.sampled_from([2, 9, 150]))
def test_any_packing_gives_the_plain_versions_gradient(hybrid, seed, size, prompt, completion):
    groups = oracle.ragged_groups(seed, 2, size, prompt=(1, prompt), completion=(1, completion))
    assert max(fast_and_plain(*hybrid, groups, max_tokens=400)) < 1e-4


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_no_state_leaks_between_packed_rows(family):
    """A NaN would spread from a row to every state that it touched."""
    # Attention masks by adding, through which a NaN would pass, so it is left out here.
    policy = tiny.policy(tiny.model(family))
    policy.module.model.layers[1].forward = lambda hidden, **_: hidden
    policy.module.get_input_embeddings().weight.data[POISON] = torch.nan
    groups = [
        TokenGroup([5, 6, POISON], [[7, 8]]),
        TokenGroup([5], [[6, POISON, POISON, 7], [6, 7, 8, 5, 6, 7], [POISON, 5], [8]]),
        TokenGroup([8, 7], [[6, 5, 6]]),
    ]
    (batch,) = policy.scorer.pack(groups, 100)
    rows = policy.scorer.hidden_states(batch).split([2, 4, 6, 2, 1, 3])
    assert [bool(row.isnan().any()) for row in rows] == [True, True, False, True, False, False]


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_row_is_the_same_whatever_its_neighbours_are(family):
    policy = tiny.policy(tiny.model(family))
    own = oracle.ragged_groups(0, 1, 1, prompt=(2, 2), completion=(20, 20))[0]

    def among_others(seed):
        before, sibling, after = oracle.ragged_groups(seed, 3, 2, prompt=(30, 30), completion=(20, 20))
        groups = [before, TokenGroup(own.prompt, sibling.completions + own.completions), after]
        (batch,) = policy.scorer.pack(groups, 1000)
        return policy.score(batch).logp[80:100]

    torch.testing.assert_close(among_others(1), among_others(2), rtol=0, atol=2e-6)


def test_a_prompt_runs_once_for_its_group():
    policy = tiny.policy(tiny.model("qwen3_5_text"))
    seen = count_tokens(policy)
    (batch,) = policy.scorer.pack(oracle.ragged_groups(0, 1, 8, prompt=(50, 50), completion=(5, 5)), 1000)
    policy.score(batch)
    assert seen == [50 + 8 * 4]


def test_a_mixer_that_gives_other_outputs_is_given_back(monkeypatch, caplog):
    monkeypatch.setattr(mixers.ShortConvolution, "mix", lambda self, hidden, recurrence: hidden)
    module = tiny.model("lfm2")
    policy = tiny.policy(module)
    assert type(policy.scorer) is PaddedScorer
    assert "a packed sequence changes its outputs" in caplog.text
    assert max(fast_and_plain(policy, module, oracle.ragged_groups(), 100)) < 1e-4


def test_a_model_with_no_attention_takes_the_general_path():
    module = tiny.model("lfm2", layer_types=["conv", "conv"])
    assert not tiny.policy(module).is_fast


def without_gradient_to_the_prompt(segments, device):
    scan = pytorch.KERNELS.delta_rule(segments, device)
    return lambda inputs, initial: scan(inputs, None if initial is None else initial.detach())


@pytest.mark.parametrize(
    ("kernel", "outcome"),
    [(pytorch.KERNELS.delta_rule, "on"), (without_gradient_to_the_prompt, "its gradients differ")],
)
def test_flas_kernel_is_used_only_if_its_gradients_are_right(device, monkeypatch, kernel, outcome):
    monkeypatch.setattr("reroll.models.selfcheck.scoring._CHECK_LENGTHS", ((9, (8, 3)),))
    monkeypatch.setattr(fla, "is_installed", lambda: True)
    monkeypatch.setattr(fla, "plan", lambda *given: kernel(*given))
    policy = tiny.policy(tiny.model("qwen3_5_text", num_key_value_heads=1), placement=devices.PLACEMENT)
    selfcheck_scoring(policy)
    assert policy.selfchecks["triton_delta_rule"].startswith(outcome)
    assert (policy.runtime.kernels.delta_rule is fla.plan) == (outcome == "on")
