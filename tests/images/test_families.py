"""Each family's samples and gradients, against its own processor and its own forward pass."""

import pytest
import torch

import reroll
from reroll.models.vision import tower
from reroll.records import Sequence
from reroll.sampling.interface import Request, SamplingParams
from tests.images import seeing
from tests.images.seeing import Oracle, picture

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def row(pictures, *parts):
    return {"prompt": [{"role": "user", "content": list(parts)}], "images": pictures}


ROWS = [
    row([picture(0)], IMAGE, text("What is it?")),
    row([], text("Nothing to see.")),
    row(
        [picture(1, (16, 40)), picture(0), picture(2)], text("A"), IMAGE, text("or"), IMAGE, IMAGE, text("?")
    ),
    row([picture(3)], IMAGE, text("What is it?")),
]


def sample_and_differentiate(policy):
    groups = policy.sample(ROWS, group_size=3, max_new_tokens=20, seed=0)
    for group in groups:
        for place, episode in enumerate(group.episodes):
            episode.reward = float(place)
    policy.backward(groups, advantage="rloo", aggregate="token-mean")
    return groups


def check_against_oracle(policy, groups, folder):
    oracle = Oracle(folder)
    terms = []
    for given, group in zip(ROWS, groups, strict=True):
        assert group.prompt.ids == oracle.prompt_ids(given["prompt"], given["images"])
        for advantage, episode in zip((-1.5, 0, 1.5), group.episodes, strict=True):
            (sequence,) = episode.sequences
            logp = oracle.log_probs(sequence, given["images"])
            torch.testing.assert_close(torch.tensor(sequence.sampler_logp), logp.detach(), atol=2e-4, rtol=0)
            terms.append(-advantage * logp)
    torch.cat(terms).mean().backward()

    expected = dict(oracle.module.named_parameters())
    trained = policy.network.parameters()
    assert trained.keys() == {
        name for name in expected if any(part in name for part in ("text_", "language", "lm_"))
    }
    for name, weight in trained.items():
        torch.testing.assert_close(weight.grad, expected[name].grad, atol=2e-5, rtol=1e-3, msg=name)


@pytest.mark.parametrize("family", seeing.ALL)
def test_samples_and_gradients_agree_with_the_models_own_forward_pass(vlm, family, caplog):
    policy = reroll.Policy.load(vlm(family))
    groups = sample_and_differentiate(policy)
    assert policy.network.is_fast == (family in seeing.FAST) == ("general path" not in caplog.text)
    check_against_oracle(policy, groups, vlm(family))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_checkpointing_and_small_micro_batches_change_no_gradient(vlm, family):
    policy = reroll.Policy.load(vlm(family), activation_checkpointing=True, micro_batch_tokens=64)
    check_against_oracle(policy, sample_and_differentiate(policy), vlm(family))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_check_at_load_finds_a_family_that_is_read_wrongly(vlm, family, monkeypatch, caplog):
    monkeypatch.setitem(tower._FAMILIES, family, tower.Family.PLAIN)
    policy = reroll.Policy.load(vlm(family))
    groups = sample_and_differentiate(policy)
    assert "features change its outputs" in caplog.text
    check_against_oracle(policy, groups, vlm(family))


def test_an_image_is_encoded_once_for_the_group_the_reference_and_all_reuse(vlm):
    policy = reroll.Policy.load(vlm(), lora_rank=2)
    groups = sample_and_differentiate(policy)
    for _ in range(2):
        policy.step(lr=1e-3)
        policy.backward(groups, kl_coef=0.1)
    distinct_pictures, checks_at_load = 4, 1
    assert policy.network.runtime.tower.encoded == distinct_pictures + checks_at_load


def test_features_past_the_budget_are_dropped_and_made_again(vlm):
    policy = reroll.Policy.load(vlm())
    kept = policy.network.runtime.tower
    first = policy.sample(ROWS, group_size=1, max_new_tokens=4, seed=0)
    kept.cache_bytes = 1
    policy.sample(ROWS[:1], group_size=1, max_new_tokens=4)
    assert not kept._alive
    again = policy.sample(ROWS, group_size=1, max_new_tokens=4, seed=0)
    assert [group.episodes[0].sequences[0].sampler_logp for group in again] == [
        group.episodes[0].sequences[0].sampler_logp for group in first
    ]


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_the_placeholder_is_never_drawn_and_the_trainer_agrees(vlm, family):
    oracle = Oracle(vlm(family))
    head = oracle.module.lm_head
    head.bias = torch.nn.Parameter(30.0 * (torch.arange(head.out_features) == oracle.placeholder))
    policy = reroll.Policy.load(oracle.module)
    groups = sample_and_differentiate(policy)
    assert all(
        oracle.placeholder not in episode.completion_ids for group in groups for episode in group.episodes
    )
    assert policy.backward(groups, sampler_correction="token")["entropy"] > 3
    (sequence,) = groups[0].episodes[0].sequences
    expected = oracle.log_probs(sequence, ROWS[0]["images"]).detach()
    torch.testing.assert_close(torch.tensor(sequence.sampler_logp), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", seeing.FAST)
def test_the_prefix_cache_tells_pictures_apart_and_goes_on_from_any_place(vlm, family):
    policy = reroll.Policy.load(vlm(family))
    first, _, several, other = (
        group.prompt.ids for group in policy.sample(ROWS, group_size=1, max_new_tokens=1)
    )
    assert [int(token) for token in first] == [int(token) for token in other]
    assert first != other
    last_placeholder = max(
        place for place, token in enumerate(first) if token == policy.setup.source.placeholder_id
    )
    prompts = [first, other, first + [9] * 2, first + other, several, [9] * 200 + first, [9] * 200 + other]
    prompts.append(first[: last_placeholder + 1])  # All of this but the end of its image is in the cache.

    def one_by_one(indices, open_turns):
        rows = []
        with open_turns([Request([0] * 300, len(prompts), 0)]) as turns:
            for prompt in prompts:
                rows += turns.add(Request(prompt, 1, seed=0))
                while turns.has_work:
                    for stopped in turns.step():
                        turns.release(stopped)
        return [rows]

    (rows,) = policy.sampler(SamplingParams(max_new_tokens=5)).in_turns([Request([0], 1, 0)], one_by_one)
    oracle = Oracle(vlm(family))
    for prompt, decoded in zip(prompts, rows, strict=True):
        sequence = Sequence(prompt, decoded.ids, [True] * len(decoded.ids))
        expected = oracle.log_probs(sequence, [image.open() for image in sequence.images]).detach()
        torch.testing.assert_close(torch.tensor(decoded.logp), expected, atol=2e-4, rtol=0)
