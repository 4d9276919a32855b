"""Recurrent layers in the engine, where each row has a slot of state that cannot be wound back."""

import random
from dataclasses import replace

import pytest
import torch

from reroll.kernels.kv_cache import PAGE_SIZE
from reroll.sampling.engine.hybrid_scheduler import HybridTurnScheduler
from reroll.sampling.engine.model_runner import ModelRunner, Room
from reroll.sampling.interface import Request
from reroll.sampling.rows import new_rows
from tests import devices, oracle, tiny
from tests.sampling.test_engine import converse, count_tokens, engine_of, requests_of, worst_gap
from tests.sampling.test_prefix_cache import VOCABULARY, PretendModel, placeholders, play, serve, tokens


def with_room(engine, pages, slots):
    engine._within_budget = lambda *_: Room(pages, slots)
    return engine


@pytest.fixture
def steps_ahead(monkeypatch):
    """The host reads the tokens only after several steps, as on a GPU."""
    monkeypatch.setattr(ModelRunner, "decode_steps", 7)


def hybrid(family="qwen3_5_text", vocabulary=VOCABULARY, words=None):
    module = tiny.model(family, vocabulary=vocabulary)
    return tiny.policy(module, words), module


@pytest.mark.parametrize(("pages", "slots"), [(7, 6), (100, 2), (100, 1)])
@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_any_cache_gives_the_samples_of_the_plain_version(family, pages, slots, steps_ahead, monkeypatch):
    monkeypatch.setattr("reroll.sampling.engine.scheduler.HEADROOM", 1)
    policy, module = hybrid(family)
    requests = requests_of([1, 50], 3, VOCABULARY)
    roomy, _ = engine_of(policy, 40, stop_ids=())
    tight = with_room(engine_of(policy, 40, stop_ids=())[0], pages, slots)

    expected, found = (
        [row for rows in engine.generate(requests) for row in rows] for engine in (roomy, tight)
    )
    assert [row.ids for row in found] == [row.ids for row in expected]
    assert max(worst_gap(module, row) for row in found) < 1e-4
    assert (tight.scheduler.evictions > 0) == (pages == 7)
    assert tight.scheduler._slots.free_slots == slots


def test_a_groups_prompt_is_read_once():
    policy, _ = hybrid()
    seen = count_tokens(policy)
    engine_of(policy, 3, stop_ids=())[0].generate(requests_of([70], 8, VOCABULARY))
    assert seen == [70, 8, 8]


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_episodes_go_on_from_their_states(family, steps_ahead, monkeypatch):
    monkeypatch.setattr("reroll.sampling.engine.model_runner._EXTENDED_TOKENS", 5)  # so that it cuts rows
    policy, module = hybrid(family, vocabulary=12)
    replies = [[5, 6, 7] * 25, [], [8, 9, 10]]
    requests = requests_of([3, 40], 3, 12)
    engine, _ = engine_of(policy, 250)
    rows = converse(engine, requests, replies)
    assert all(row.ids.count(tiny.EOS) == 4 for row in rows)
    assert max(worst_gap(module, row) for row in rows) < 1e-4
    assert engine.scheduler.evictions == 0

    for pages, slots in [(10, 12), (100, 2)]:
        tight = with_room(engine_of(policy, 250)[0], pages, slots)
        assert [row.ids for row in converse(tight, requests, replies)] == [row.ids for row in rows]
        assert tight.scheduler.evictions > 0


def test_each_token_of_an_episode_is_read_once():
    policy, _ = hybrid(vocabulary=12)
    seen = count_tokens(policy)
    rows = converse(engine_of(policy, 250)[0], requests_of([3, 40], 3, 12), [[5, 6, 7] * 13, [8]])
    # A reader takes a prompt but for its last token, which each row reads by itself.
    assert sum(seen) == 2 + 39 + sum(len(row.ids) for row in rows)


def test_an_agents_request_goes_on_from_its_last_one():
    policy, module = hybrid()
    seen = count_tokens(policy)
    engine, _ = engine_of(policy, 5, stop_ids=())
    prompt = tokens("prompt", 2 * PAGE_SIZE + 5)
    with engine.open_turns(placeholders(2)):
        (first,) = serve(engine, [Request(prompt, 1, 0)])
        seen.clear()
        (second,) = serve(engine, [Request(prompt + first.ids + tokens("reply", 20), 1, 1)])
        (sibling,) = serve(engine, [Request(prompt, 1, 2)])
    assert seen == [1 + 20, *[1] * 4, 1, *[1] * 4]
    assert max(worst_gap(module, row) for row in (first, second, sibling)) < 1e-4


@pytest.mark.parametrize(("pages", "slots"), [(200, 40), (9, 40), (200, 3)])
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_requests_that_extend_cut_and_fork_each_other_draw_what_they_would_alone(family, pages, slots):
    policy, module = hybrid(family)
    engine = with_room(engine_of(policy, 4)[0], pages, slots)
    with engine.open_turns(placeholders(12, length=220)):
        requests, rows = play(engine)
    alone = [row for group in engine_of(policy, 4)[0].generate(requests) for row in group]
    assert [row.ids for row in rows] == [row.ids for row in alone]
    assert max(worst_gap(module, row) for row in rows[::2]) < 1e-4


@pytest.mark.parametrize("is_foreseen", [True, False])
@pytest.mark.parametrize("own", [{"stop": ("ca",)}, {"turn_limit": 3}])
def test_a_turn_that_ends_between_two_looks_of_the_host_leaves_the_right_state(own, is_foreseen, monkeypatch):
    policy, module = hybrid(vocabulary=8, words=tiny.tokenizer(letters="abcd"))
    requests = [replace(request, **own) for request in requests_of([5], 3, 8)]
    replies = [[4], [5, 6]]
    expected = converse(engine_of(policy, 200, stop_ids=(), stop=("bb",))[0], requests, replies)

    monkeypatch.setattr(ModelRunner, "decode_steps", 7)
    engine, _ = engine_of(policy, 200, stop_ids=(), stop=("bb",))
    if not is_foreseen:
        engine._criteria.halting_tokens = lambda rows: frozenset()
    rows = converse(engine, requests, replies)
    assert [row.ids for row in rows] == [row.ids for row in expected]
    assert max(worst_gap(module, row) for row in rows) < 1e-4
    if is_foreseen or "stop" in own:
        assert (engine.scheduler.evictions == 0) == is_foreseen


def test_only_tokens_that_can_complete_a_stop_text_halt_a_row():
    words = tiny.tokenizer(letters="abc", words=["ab", "ba", "bc", "ca"])
    engine, _ = engine_of(hybrid(vocabulary=11, words=words)[0], 5, stop=("cab",))
    halting = engine._criteria.halting_tokens(new_rows(Request([4], 1, 0), 5))
    assert set(words.convert_ids_to_tokens(list(halting))) == {"<eos>", "b", "ab", "ba", "bc"}


@pytest.mark.parametrize("is_greedy", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", *devices.on_gpu("lfm2", "qwen3_next")])
def test_graphs_follow_new_weights_a_new_cache_and_later_turns(device, family, is_greedy):
    from reroll.kernels.triton import KERNELS

    heads = {"num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    module = tiny.model(family, vocabulary=12, **heads)
    policy = tiny.policy(module, placement=devices.PLACEMENT)
    policy.runtime.use(KERNELS)
    engine, runner = engine_of(policy, 30, stop_ids=(2, 3, 4))
    runner.use_graphs(True)
    runner.is_greedy = is_greedy
    requests = [replace(request, turn_limit=4) for request in requests_of([30], 2, 12)]
    for _ in range(2):
        rows = converse(engine, requests, [[5, 6, 7]])
        assert max(worst_gap(module, row) for row in rows) < 10 * devices.TOLERANCE
        assert engine.scheduler.evictions == 0
        oracle.drift(module, 0.05)
        policy.module.load_state_dict(module.state_dict())


def test_slots_that_cannot_be_allocated_shrink(monkeypatch):
    policy, _ = hybrid()
    engine, runner = engine_of(policy, 9)
    requests = requests_of([5, 9], 4, VOCABULARY)
    expected = [row.ids for rows in engine.generate(requests) for row in rows]

    def allocate(slots, real=runner.states.cache.allocate):
        real(slots)
        if slots > 3:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(runner.states.cache, "allocate", allocate)
    assert [row.ids for rows in engine.generate(requests) for row in rows] == expected


class PretendHybrid(PretendModel):
    """Its state is all the tokens that a row has read."""

    def __init__(self, scheduler, rng):
        super().__init__(scheduler, rng)
        self.states = {}

    def run(self, admission):
        self.states |= {target: self.states[source] for source, target in admission.state_copies}
        for row in admission.rows or self.scheduler.running:
            earlier = self.states[row.slot] if row.cached else []
            self.states[row.slot] = earlier + row.tokens(row.cached, len(row))
        return super().run(admission)

    def check(self, rows, total_pages):
        super().check(rows, total_pages)
        holders = [row for row in rows if row.slot]
        assert all(self.states[row.slot] == row.tokens(0, row.cached) for row in holders)
        assert all(row.slot for row in rows if row.cached)
        slots = self.scheduler._slots
        places = [*(row.slot for row in holders), *slots._saved, *slots._empty]
        assert sorted(places) == list(range(1, len(places) + 1))


@pytest.mark.parametrize("seed", range(16))
def test_any_traffic_keeps_every_rows_state_right_and_loses_no_slot(seed, monkeypatch):
    monkeypatch.setattr("reroll.sampling.engine.scheduler.HEADROOM", 2)
    rng = random.Random(seed)
    total_pages = rng.choice([6, 14, 60])
    slots = rng.choice([1, 3, 30])
    scheduler = HybridTurnScheduler(total_pages, max_rows=rng.choice([2, 8]), slots=slots)
    PretendHybrid(scheduler, rng).meet_any_traffic(total_pages)
    assert scheduler._slots.free_slots == slots
