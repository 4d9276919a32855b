"""The prefix cache changes how many tokens are read, and nothing that is drawn."""

import random
from collections import Counter
from dataclasses import replace

import psutil
import pytest
import torch

from reroll.kernels.kv_cache import PAGE_SIZE
from reroll.sampling.engine.scheduler import TurnScheduler
from reroll.sampling.interface import Request
from reroll.sampling.rows import new_rows
from tests import devices, tiny
from tests.kernels.test_no_waits import no_waits
from tests.sampling.test_engine import count_tokens, engine_of, worst_gap

VOCABULARY = 40


def tokens(seed, count):
    return random.Random(seed).choices(range(4, VOCABULARY), k=count)


def placeholders(count, length=400):
    return [Request([0] * length, 1, 0)] * count


def serve(turns, requests):
    """Add requests at once, and return their rows when all have stopped and been released."""
    rows = [row for request in requests for row in turns.add(request)]
    while turns.has_work:
        for row in turns.step():
            turns.release(row)
    return rows


@pytest.fixture(scope="module")
def counted():
    policy = tiny.policy(tiny.model(vocabulary=VOCABULARY, num_hidden_layers=1))
    return policy, count_tokens(policy)


def play(turns):
    """Three waves of requests that repeat, extend, cut and fork each other. Returns them and their rows."""
    system = tokens("system", 2 * PAGE_SIZE + 5)
    prompts = [system + tokens(size, size) for size in (1, 27, 27, 60)] + [system[:3], system[:PAGE_SIZE]]
    requests = []
    rows = []
    for wave in range(3):
        asked = [Request(prompt, 2, len(requests) + index) for index, prompt in enumerate(prompts)]
        answered = serve(turns, asked)
        requests += asked
        rows += answered
        histories = [row.prompt.ids + row.ids for row in answered[::2]]
        prompts = [
            histories[0] + tokens(wave, 3),
            histories[1] + tokens(wave, 50),
            histories[2],
            histories[3][:-20] + tokens(wave, 2),
            histories[4] + tokens(wave, 40),
            prompts[5],
        ]
    return requests, rows


@pytest.mark.parametrize(
    ("family", "pages"),
    [
        ("llama", None),
        ("llama", 9),
        ("gpt2", None),
        ("mistral", None),  # Its window is shorter than a page.
        ("gemma3_text", 9),  # Its window is longer than a page.
        ("gemma4_text", 9),
        ("gpt_oss", None),
        ("deepseek_v3", None),
    ],
)
def test_samples_and_log_probs_are_those_without_the_cache(family, pages):
    module = tiny.model(family, vocabulary=VOCABULARY)
    policy = tiny.policy(module)
    if family == "gpt_oss":
        module.set_attn_implementation("eager")
    engine, _ = engine_of(policy, 4, pages)
    with engine.open_turns(placeholders(12, length=220)):
        requests, rows = play(engine)
    uncached = [row for group in engine_of(policy, 4)[0].generate(requests) for row in group]
    assert [row.ids for row in rows] == [row.ids for row in uncached]
    assert max(worst_gap(module, row) for row in rows[::2]) < 1e-4


def copy_weights(trained, plain):
    """Give a plain model the weights of a trained one, with any adapters merged into them."""
    for name, weight in plain.named_parameters():
        layer = trained.get_submodule(name.removesuffix(".weight"))
        weight.data = layer.weight.data.clone()
        for adapter in getattr(layer, "lora_A", []):
            weight.data += layer.get_delta_weight(adapter).data


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_nothing_that_older_weights_read_is_used(lora_rank):
    module = tiny.model(vocabulary=VOCABULARY)
    policy = tiny.policy(module, lora_rank=lora_rank)
    engine, _ = engine_of(policy, 4, stop_ids=())
    requests = [Request(tokens("system", 2 * PAGE_SIZE + 5), 2, 0)]
    with engine.open_turns(requests):
        old_row, _ = serve(engine, requests)

    torch.manual_seed(0)
    for weight in policy.parameters().values():  # Under LoRA, these are the adapters alone.
        weight.data += 0.2 * torch.randn_like(weight)

    with engine.open_turns(requests):
        rows = serve(engine, requests)
    copy_weights(policy.module, module)
    assert worst_gap(module, old_row) > 0.01
    assert max(worst_gap(module, row) for row in rows) < 1e-4


def test_running_rows_that_are_evicted_go_on_as_they_would_have(counted, monkeypatch):
    monkeypatch.setattr("reroll.sampling.engine.scheduler.HEADROOM", 1)
    requests = [Request(tokens(0, 40) + tokens(seed, 20), 2, seed) for seed in range(3)]
    engine, _ = engine_of(counted[0], 70, pages=10, stop_ids=())
    expected = [row.ids for group in engine.generate(requests) for row in group]
    with engine.open_turns(requests):
        assert [row.ids for row in serve(engine, requests)] == expected
    assert engine.scheduler.evictions > 0


def test_the_triton_kernels_read_shared_and_copied_pages(device):
    from reroll.kernels.triton import KERNELS

    module = tiny.model("gemma3_text", vocabulary=VOCABULARY, num_key_value_heads=1)
    policy = tiny.policy(module, placement=devices.PLACEMENT)
    policy.runtime.use(KERNELS)
    seen = count_tokens(policy)
    engine, _ = engine_of(policy, 1)
    first = tokens(0, PAGE_SIZE + 8)
    prompts = [first, first[:-3] + [1] * 2, first[:-5] + [1] * 12]
    with engine.open_turns(placeholders(3)):
        rows = serve(engine, [Request(prompt, 1, 0) for prompt in prompts])
    assert seen == [len(first), 2, 12]
    assert max(worst_gap(module, row) for row in rows) < 10 * devices.TOLERANCE


def test_reading_from_the_cache_waits_for_the_device_only_to_fetch_the_drawn_tokens(device):
    from reroll.kernels.triton import KERNELS

    module = tiny.model(vocabulary=VOCABULARY, num_hidden_layers=1, num_key_value_heads=1)
    policy = tiny.policy(module, placement=devices.PLACEMENT)
    policy.runtime.use(KERNELS)
    engine, runner = engine_of(policy, 1)
    ran = set()

    def watch(name):
        real = getattr(runner, name)

        def without_waits(*arguments):
            ran.add(name)
            with no_waits():
                return real(*arguments)

        setattr(runner, name, without_waits)

    passes = {"copy_pages", "_prefill_rest", "_over_cache", "_run"}
    for name in passes:
        watch(name)
    first = tokens(0, 20)
    prompts = [first, first[:-3] + [1] * 2, first[:-5] + [1] * 12]
    with engine.open_turns(placeholders(3)):
        serve(engine, [Request(prompt, 1, 0) for prompt in prompts])
    assert ran == passes


def test_only_new_tokens_are_read(counted):
    policy, seen = counted
    engine, _ = engine_of(policy, 5, stop_ids=())

    def read_for(*prompts):
        seen.clear()
        rows = serve(engine, [Request(prompt, 1, 0) for prompt in prompts])
        return sum(seen) - 4 * len(rows), rows[0]  # A row's last drawn token is never read.

    system = tokens("system", 70)
    questions = [[first, *tokens(first, 19)] for first in range(4, 20)]
    with engine.open_turns(placeholders(16)):
        read, row = read_for(*(system + question for question in questions))
        assert read == 70 + 16 * 20
        assert read_for(row.prompt.ids + row.ids + [7, 8, 9])[0] == 1 + 3
        assert read_for(row.prompt.ids)[0] == 1
        assert read_for([*system[:45], 1, 1])[0] == 2
        assert read_for(*[[1, *system]] * 8)[0] == 71 + 7
    with engine.open_turns(placeholders(16)):
        assert read_for(system)[0] == 70


def test_the_least_recently_used_prefix_is_evicted_and_no_live_row_is(counted):
    policy, seen = counted
    engine, _ = engine_of(policy, 4, pages=8, stop_ids=())
    live, old, recent, new = ([first, *tokens(first, 49)] for first in range(4, 8))  # two pages each

    def read_for(prompt):
        seen.clear()
        serve(engine, [Request(prompt, 1, 0, limit=1)])
        return sum(seen)

    with engine.open_turns(placeholders(8, length=130)):
        (paused,) = engine.add(Request(live, 1, 0, turn_limit=1))
        assert engine.step() == [paused]
        assert [read_for(prompt) for prompt in (recent, old, [*recent, 1])] == [50, 50, 1]
        assert read_for(new + new) == 100
        assert read_for([*recent, 1, 1]) == 1
        assert read_for(old) == 50
    assert paused.cached == 50
    assert engine.scheduler.evictions == 0


@pytest.mark.parametrize("arrival", ["together", "a step apart", "after each other"])
def test_requests_that_repeat_their_history_read_as_much_as_resumed_rows(counted, arrival):
    policy, seen = counted
    engine, _ = engine_of(policy, 60, stop_ids=())
    prompts = [tokens(group, 50 + group) for group in range(8)]
    observation = [5, 6, 7, 8]
    turn_tokens = 2

    seen.clear()
    groups = [Request(prompt, 8, seed, turn_limit=turn_tokens) for seed, prompt in enumerate(prompts)]
    with engine.open_turns(groups):
        turns_left = {row: 3 for request in groups for row in engine.add(request)}
        while engine.has_work:
            for row in engine.step():
                if turns_left[row]:
                    turns_left[row] -= 1
                    engine.resume(row, observation)
    resumed = sum(seen)

    seen.clear()
    requests = [Request(prompts[seed // 8], 1, seed, limit=turn_tokens) for seed in range(64)]
    with engine.open_turns(placeholders(64)):
        for _ in range(4):
            rows = []
            for request in requests:
                rows += engine.add(request)
                if arrival == "after each other":
                    serve(engine, [])
                elif arrival == "a step apart":
                    for row in engine.step():
                        engine.release(row)
            serve(engine, [])
            requests = [
                replace(request, prompt=request.prompt + row.ids + observation, seed=request.seed + 64)
                for request, row in zip(requests, rows, strict=True)
            ]
    each_token_once = sum(map(len, prompts)) + 64 * (4 * turn_tokens + 3 * len(observation) - 1)
    assert resumed <= each_token_once + 64
    assert sum(seen) <= 1.02 * resumed


def test_memory_follows_use_and_not_the_placeholders(counted):
    engine, runner = engine_of(counted[0], 5)
    process = psutil.Process()
    before = process.memory_info().rss
    with engine.open_turns(placeholders(1024, length=8192)):
        serve(engine, [Request(tokens(seed, 100), 1, seed) for seed in range(8)])
        assert sum(layer.nbytes for layer in runner.cache.layers) > 300 * 2**20
        assert process.memory_info().rss - before < 100 * 2**20


def test_a_request_that_no_cache_could_hold_is_refused(counted):
    engine, _ = engine_of(counted[0], 5)
    with engine.open_turns(placeholders(1, length=20)), pytest.raises(ValueError, match="longer than any"):
        engine.add(Request([5] * 40, 1, 0))


class PretendModel:
    """Runs a scheduler's rows with no model. A slot of a page holds all the tokens up to its own."""

    def __init__(self, scheduler, rng):
        self.scheduler = scheduler
        self.rng = rng
        self.pages = {}

    def step(self):
        admission = self.scheduler.admit()
        if not admission.rows:
            self.scheduler.reserve(1)
        return self.run(admission)

    def run(self, admission):
        admitted = admission.rows
        self.pages |= {target: dict(self.pages[source]) for source, target in admission.copies}
        rows = admitted or self.scheduler.running
        for row in rows:
            history = row.prompt.ids + row.ids
            for position in range(row.cached, len(row)):
                page = self.pages.setdefault(row.pages[position // PAGE_SIZE], {})
                page[position % PAGE_SIZE] = history[: position + 1]
            row.cached = len(row)
            row.ids.append(self.rng.choice([0, 0, 0, 1]))
        self.scheduler.note_read(admitted)
        stopped = [row for row in rows if not row.turn_room]
        return self.scheduler.pause(stopped)

    def check(self, rows, total_pages):
        """Every row sees its own tokens, and every page is in exactly one of the cache's states."""
        for row in rows:
            history = row.prompt.ids + row.ids
            for position in range(row.cached):
                page = self.pages[row.pages[position // PAGE_SIZE]]
                assert page[position % PAGE_SIZE] == history[: position + 1]
        cache = self.scheduler._cache
        assert cache._holders == Counter(page for row in rows for page in row.pages)
        untouched = range(cache._highest_used + 1, total_pages + 1)
        states = [*cache._holders, *cache._evictable, *cache._emptied, *untouched]
        assert sorted(states) == list(range(1, total_pages + 1))
        for page in cache._tree.values():
            assert page.parent is cache._root or cache._tree[page.parent.number] is page.parent

    def meet_any_traffic(self, total_pages):
        """Add, resume, release and step rows at random, with a check after each."""
        scheduler = self.scheduler
        rng = self.rng
        histories = [[-1], [-2]]  # Python gives these the same hash.
        live = []
        paused = []

        for _ in range(400):
            action = rng.random()
            if action < 0.15 and len(live) < 12:
                history = rng.choice(histories)
                kept = rng.choice([len(history), PAGE_SIZE, rng.randint(1, len(history))])
                prompt = history[:kept] + [rng.randrange(2)] * rng.choice([0, 0, 1, 10, 40])
                rows = new_rows(
                    Request(prompt[:130], rng.randint(1, 3), 0, turn_limit=rng.randint(1, 20)), 60
                )
                scheduler.add(rows)
                live += rows
            elif action < 0.2 and paused and paused[0].room > 9:
                row = paused.pop(0)
                row.give([1] * rng.randrange(9))
                scheduler.resume(row)
            elif action < 0.4 and live:
                row = rng.choice(paused if paused and action < 0.37 else live)
                histories.append(row.prompt.ids + row.ids)
                scheduler.release(row)
                live.remove(row)
                paused = [other for other in paused if other is not row]
            elif scheduler.waiting or scheduler.running:
                paused += self.step()
            self.check(live, total_pages)

        for row in live:
            scheduler.release(row)
        assert scheduler._cache.free_pages == total_pages


@pytest.mark.parametrize("seed", range(12))
def test_any_traffic_keeps_every_rows_keys_right_and_loses_no_page(seed, monkeypatch):
    monkeypatch.setattr("reroll.sampling.engine.scheduler.HEADROOM", 2)
    rng = random.Random(seed)
    total_pages = rng.choice([6, 9, 14, 60])
    scheduler = TurnScheduler(total_pages, max_rows=rng.choice([2, 8]))
    PretendModel(scheduler, rng).meet_any_traffic(total_pages)
