"""The engine under a small cache, with paused rows, and with the fixed shapes that CUDA graphs need."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reroll.kernels.interface import Distribution
from reroll.kernels.kv_cache import PAGE_SIZE
from reroll.sampling.engine.model_runner import ModelRunner
from reroll.sampling.engine.paged import PagedDecoder
from reroll.sampling.interface import Request, SamplingParams
from reroll.sampling.rows import new_rows
from reroll.sampling.stopping import StopCriteria
from tests import devices, oracle, tiny


def engine_of(policy, max_new_tokens, pages=None, stop_ids=(tiny.EOS,), stop=(), temperature=1.0):
    runner = ModelRunner(policy.runtime, Distribution(temperature), prefill_tokens=150)
    criteria = StopCriteria(
        policy.source.tokenizer, frozenset(stop_ids), SamplingParams(max_new_tokens, stop=stop)
    )
    return PagedDecoder(
        runner,
        criteria,
        pages and pages * policy.runtime.findings.paged_cache.page_bytes(policy.compute_dtype),
    ), runner


def requests_of(lengths, count, vocabulary=260):
    prompts = [oracle.ragged_groups(n, 1, 1, vocabulary, prompt=(n, n))[0].prompt for n in lengths]
    return [Request(prompt, count, seed) for seed, prompt in enumerate(prompts)]


def count_tokens(policy):
    seen = []
    policy.module.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: seen.append(ids[0].numel())
    )
    return seen


def worst_gap(module, row, temperature=1.0):
    """Between the sampler's log-probs and the plain version's, on the tokens that were drawn."""
    with torch.no_grad():
        expected = oracle.row_scores(module, row.prompt.ids, row.ids, temperature)[0].cpu()
    found = torch.tensor(row.logp)
    return float((found - expected)[found != 0].abs().max())


@pytest.fixture(scope="module")
def small():
    module = tiny.model(vocabulary=40, num_hidden_layers=1)
    return tiny.policy(module), module


@settings(max_examples=12)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 14))
def test_any_cache_gives_the_same_samples_and_gets_all_its_pages_back(small, lengths, count, pages):
    requests = requests_of(lengths, count, 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reroll.sampling.engine.scheduler.HEADROOM", 1)
        (roomy, _), (tight, _) = engine_of(small[0], 70), engine_of(small[0], 70, pages)
        expected, found = ([row.ids for rows in e.generate(requests) for row in rows] for e in (roomy, tight))
    assert found == expected
    free = tight.scheduler._blocks._free
    assert sorted(free) == list(range(1, len(free) + 1))


def test_rows_come_in_by_the_memory_in_use_and_are_evicted_when_it_runs_out(small):
    policy, module = small
    engine, _ = engine_of(policy, 320, pages=44, stop_ids=())
    requests, batches = requests_of([PAGE_SIZE] * 4, 2, 40), []
    with engine.open_turns(requests):
        rows = [row for request in requests for row in engine.add(request)]
        while engine.has_work:
            for row in engine.step():
                engine.release(row)
            batches.append(len(engine.scheduler.running))
    assert max(batches) == 8  # reserving each row's 320 tokens would have let in 4
    assert engine.scheduler.evictions >= 4
    assert {len(row.ids) for row in rows} == {320}
    assert max(worst_gap(module, row) for row in rows) < 1e-4


def test_a_cache_that_cannot_be_allocated_shrinks(small, monkeypatch):
    (engine, runner), requests = engine_of(small[0], 70), requests_of([40, 50], 4, 40)
    expected = [row.ids for rows in engine.generate(requests) for row in rows]

    def allocate(pages, on_demand, real=runner.cache.allocate):
        if pages > 10:
            raise torch.OutOfMemoryError
        real(pages, on_demand)

    monkeypatch.setattr(runner.cache, "allocate", allocate)
    assert [row.ids for rows in engine.generate(requests) for row in rows] == expected


@pytest.mark.parametrize("in_turns", [False, True])
def test_a_group_holds_its_prompt_once(small, monkeypatch, in_turns):
    engine, runner = engine_of(small[0], 5, stop_ids=())
    requests = requests_of([3 * PAGE_SIZE + 2], 6, 40)
    held = []

    def decode(rows, steps, real=runner.decode):
        held.append((len(rows), len({page for row in rows for page in row.pages})))
        return real(rows, steps)

    monkeypatch.setattr(runner, "decode", decode)
    if in_turns:
        converse(engine, requests, [])
    else:
        engine.generate(requests)
    assert set(held) == {(6, 3 + 6)}


def converse(engine, requests, replies):
    """Each row gets each of `replies` after a turn. Every other row must wait until nothing else is running."""
    with engine.open_turns(requests):
        rows = [row for request in requests for row in engine.add(request)]
        left, late = {row: list(replies) for row in rows}, []
        while engine.has_work or late:
            for row in engine.step() if engine.has_work else [late.pop()]:
                if not left[row]:
                    engine.release(row)
                elif engine.has_work and rows.index(row) % 2:
                    late.append(row)
                else:
                    engine.resume(row, left[row].pop(0))
    return rows


def test_a_paused_row_goes_on_from_its_cache_and_each_token_runs_once():
    module = tiny.model(vocabulary=12)
    policy, replies = tiny.policy(module), [[5, 6, 7] * 13, [], [8]]
    requests, seen = requests_of([3, 40], 3, 12), count_tokens(policy)
    rows = converse(engine_of(policy, 250)[0], requests, replies)
    assert all(row.ids.count(tiny.EOS) == 4 and row.logp.count(0) == 40 for row in rows)
    assert max(worst_gap(module, row) for row in rows) < 1e-4
    last_prompt_tokens = 2 * 2  # A group's later rows each read that one again.
    assert sum(seen) == 3 + 40 + last_prompt_tokens + sum(len(row.ids) - 1 for row in rows)

    tight, _ = engine_of(policy, 250, pages=1)  # so that paused rows lose their pages
    assert [row.ids for row in converse(tight, requests, replies)] == [row.ids for row in rows]
    assert tight.scheduler.evictions > 0


def test_a_stop_text_counts_only_within_the_turn():
    words = tiny.tokenizer(letters="ab")  # 4 and 5
    policy = tiny.policy(tiny.with_fixed_logits([-99] * 5 + [0]), words)
    engine, _ = engine_of(policy, 7, stop=("bb",))
    (row,) = converse(engine, [Request([4], 1, 0)], [[5]])
    assert row.ids == [5] * 5
    with pytest.raises(ValueError, match="no room"):
        engine.resume(row, [4, 4])


@pytest.mark.parametrize(
    "family",
    [
        "gemma3_text",
        *devices.on_gpu(
            "qwen2", "qwen3", "gpt_neox", "gpt2", "mistral", "gemma2", "gemma4_text", "qwen3_moe"
        ),
    ],
)
def test_decode_graphs_follow_new_weights_a_new_cache_and_later_turns(device, family):
    from reroll.kernels.triton import KERNELS

    module = tiny.model(family, vocabulary=12, num_key_value_heads=4 if "gpt" in family else 1)
    policy, held = tiny.policy(module, placement=devices.PLACEMENT), []
    policy.runtime.use(KERNELS)
    engine, runner = engine_of(policy, 400, pages=1, stop_ids=(2, 3, 4), temperature=0.9)
    runner.use_graphs(True)
    for replies in ([], [[5, 6, 7]]):
        rows = converse(
            engine, requests_of([30, *devices.on_gpu(1, 100, 64)], 9 if devices.HAS_GPU else 3, 12), replies
        )
        assert all(sum(token in (2, 3, 4) for token in row.ids) == 1 + len(replies) for row in rows)
        assert max(worst_gap(module, row, 0.9) for row in rows) < 10 * devices.TOLERANCE
        # So that the old cache's memory holds NaN.
        held += [torch.full((2**size,), torch.nan, device=device) for size in range(8, 18)]
        oracle.drift(module, 0.05)
        policy.module.load_state_dict(module.state_dict())


def test_a_rows_random_numbers_are_its_share_of_the_seeds_and_are_made_as_it_goes():
    all_at_once = np.random.default_rng(7).random((3, 900, 2), np.float32)
    for row, expected in zip(new_rows(Request([5], 3, seed=7), 900), all_at_once, strict=True):
        in_steps = [row.uniforms.of_tokens(start, 9) for start in range(0, 900, 9)]
        assert np.array_equal(np.concatenate(in_steps), expected)

    (row,) = new_rows(Request([5], 1, seed=7), max_new_tokens=10**12)
    assert np.array_equal(row.uniforms.of_tokens(0, 5), all_at_once[0, :5])
