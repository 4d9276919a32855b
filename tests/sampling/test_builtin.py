import math

import peft
import pytest
import torch

from reroll import RerollError
from reroll.models.forward.packing import pack_groups
from reroll.models.language_model import StartingWeights
from reroll.models.memory.planning import Plan
from reroll.records import TokenGroup
from reroll.sampling.builtin import BuiltinSampler
from reroll.sampling.interface import Request, SamplingParams
from reroll.sampling.stopping import StopCriteria
from tests import oracle, tiny

REQUESTS = [
    Request(group.prompt, 1 + seed % 4, seed)
    for seed, group in enumerate(oracle.ragged_groups(groups=7, vocabulary=12))
]


def sample(policy, requests, budget_bytes=None, **settings):
    return BuiltinSampler(policy, SamplingParams(**settings), Plan(16, budget_bytes)).sample(requests)


@pytest.mark.parametrize("family", [*tiny.FAST, *tiny.GENERAL])
def test_the_samplers_log_probs_are_the_models(family):
    module = tiny.model(family, vocabulary=12)  # so that rows end at many different lengths
    policy = tiny.policy(module)
    if family == "gemma2":
        module.set_attn_implementation("eager")
    groups = sample(policy, REQUESTS, budget_bytes=40_000, max_new_tokens=12, temperature=0.8)
    assert [len(group) for group in groups] == [request.count for request in REQUESTS]
    assert len({len(one.ids) for group in groups for one in group}) > 1
    for request, group in zip(REQUESTS, groups, strict=True):
        for one in group:
            expected, _ = oracle.row_scores(module, request.prompt, one.ids, 0.8)
            assert one.sampler_logp == pytest.approx(expected.tolist(), abs=1e-4)
            assert one.truncated == (one.ids[-1] != tiny.EOS)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this build of torch cannot pack weights"
)
def test_prepacked_weights_change_nothing_and_are_not_kept(family):
    module = tiny.model(family, hidden_size=256)
    policy = tiny.policy(module)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            ((one,),) = sample(policy, [Request([5, 6], 1, 0)], max_new_tokens=5)
        assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
        assert not any("forward" in vars(layer) for layer in policy.module.modules())
        assert one.sampler_logp == pytest.approx(
            oracle.row_scores(module, [5, 6], one.ids)[0].tolist(), abs=1e-4
        )
        oracle.drift(module, 0.01)
        oracle.drift(policy.module, 0.01)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("settings", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_prepacked_weights_hold_their_adapters(family, settings):
    config = peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=family == "gpt2", **settings)
    adapted = peft.get_peft_model(tiny.model(family, hidden_size=256, intermediate_size=256), config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    policy = tiny.policy(adapted, lora_rank=2)
    with torch.profiler.profile() as profile:
        ((one,),) = sample(policy, [Request([5, 6], 1, 0)], max_new_tokens=5)
    merges = sum(event.name == "aten::addmm" for event in profile.events())
    assert merges > 0 or "use_dora" in settings

    with_adapters = oracle.row_scores(adapted, [5, 6], one.ids)[0].tolist()
    with adapted.disable_adapter():
        without = oracle.row_scores(adapted, [5, 6], one.ids)[0].tolist()
    assert one.sampler_logp == pytest.approx(with_adapters, abs=1e-4)
    assert one.sampler_logp != pytest.approx(without, abs=1e-2)


def test_a_seed_gives_the_same_samples_however_rows_are_batched():
    policy = tiny.policy(tiny.model(vocabulary=12))

    def ids(requests, budget):
        return [[one.ids for one in group] for group in sample(policy, requests, budget, max_new_tokens=12)]

    together = ids(REQUESTS, None)
    assert together == ids(REQUESTS, 1) == ids(REQUESTS, 60_000) == ids(REQUESTS[::-1], None)[::-1]
    assert len({tuple(one) for one in together[3]}) > 1


def test_a_prompt_is_run_once_and_finished_rows_leave():
    policy, seen = tiny.policy(tiny.model(vocabulary=12)), []
    policy.module.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: seen.append(ids[0].numel())
    )
    groups = sample(policy, REQUESTS, max_new_tokens=12)
    assert sum(seen) == sum(len(r.prompt) for r in REQUESTS) + sum(
        len(one.ids) - 1 for group in groups for one in group
    )


@pytest.mark.parametrize("family", ["llama", "lfm2", "falcon_h1"])
def test_a_checkpoints_generation_settings_are_ignored(family):
    module = tiny.with_fixed_logits([0.0] * 100, family, tie_word_embeddings=False)
    module.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    (group,) = sample(tiny.policy(module), [Request([5, 6, 7], 64, 0)], max_new_tokens=40)
    assert {token for one in group for token in one.ids} == set(range(100))
    assert all(logp == pytest.approx(-4.6052, abs=1e-4) for one in group for logp in one.sampler_logp)


def test_sampler_policy_and_reference_share_the_temperature():
    policy = tiny.policy(tiny.with_fixed_logits([0, math.log(2)], eos_token_id=None))
    (group,) = sample(policy, [Request([0], 4000, 0)], max_new_tokens=1, temperature=0.5)
    assert sum(one.ids[0] for one in group) / 4000 == pytest.approx(0.8, abs=0.02)
    assert {round(math.exp(one.sampler_logp[0]), 5) for one in group} == {0.2, 0.8}
    batches = pack_groups([TokenGroup([0], [[0], [1]])], 10, policy.device)
    assert policy.log_probs(batches, 2, temperature=0.5).exp().tolist() == pytest.approx([0.2, 0.8])

    reference = StartingWeights(policy)
    policy.module.lm_head.weight.data.zero_()
    with reference.in_place_of_policy():
        assert policy.log_probs(batches, 2, temperature=0.5).exp().tolist() == pytest.approx([0.2, 0.8])


@pytest.mark.parametrize("family", ["llama", "lfm2", "falcon_h1"])
def test_diverged_weights_stop_the_sampler(family):
    policy = tiny.policy(tiny.model(family))
    policy.module.lm_head.weight.data[7] = math.nan
    with pytest.raises(RerollError, match="logits are not finite"):
        sample(policy, REQUESTS, max_new_tokens=3)


def test_greedy_decoding_matches_transformers():
    module = tiny.model()
    ((one,),) = sample(tiny.policy(module), [Request([5, 6], 1, 0)], max_new_tokens=8, temperature=0)
    assert (
        one.ids == module.generate(torch.tensor([[5, 6]]), max_new_tokens=8, do_sample=False)[0, 2:].tolist()
    )


def test_every_stop_id_is_known_and_ending_at_the_limit_is_not_truncation():
    module = tiny.model()
    module.generation_config.eos_token_id = [9]
    source = tiny.policy(module).source
    criteria = StopCriteria(source.tokenizer, source.stop_ids, SamplingParams(max_new_tokens=4))
    assert source.stop_ids == {2, 9}
    assert not criteria.completion([], [5, 6, 7, 9], []).truncated
    assert criteria.completion([], [5, 6, 7, 8], []).truncated


@pytest.mark.parametrize(
    ("stop", "text", "kept"), [("</a>", "x</a>y", "x</a>"), ("é", "aéb", "aé"), ("a", "xabz", "xa")]
)
def test_a_stop_text_ends_a_completion_across_and_within_tokens(stop, text, kept):
    words = tiny.tokenizer(words=["ab"])
    criteria, ids = StopCriteria(words, frozenset(), SamplingParams(99, stop=(stop,))), words.encode(text)
    one = criteria.cut([], ids, [])
    assert (one.text, one.truncated, len(one.ids)) == (kept, False, len(ids) - 1)
