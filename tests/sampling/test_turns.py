"""What every sampler's turns promise: a request's stop texts, a limit for each turn, and cancelling."""

from contextlib import contextmanager

import pytest

from reroll.kernels.interface import Distribution
from reroll.models.memory.planning import Plan
from reroll.sampling.engine.generate import GenerateDecoder
from reroll.sampling.engine.model_runner import ModelRunner
from reroll.sampling.engine.padded import PaddedDecoder
from reroll.sampling.engine.paged import PagedDecoder
from reroll.sampling.interface import Request, SamplingParams
from reroll.sampling.remote.vllm import VllmClient
from reroll.sampling.stopping import StopCriteria
from reroll.sampling.turns import UncachedTurns
from tests import tiny
from tests.mock_vllm import mock_vllm

LETTERS = "xyz"  # 4, 5 and 6
PARAMS = SamplingParams(max_new_tokens=40, stop=("zzzz",))


@pytest.fixture(scope="module", params=["paged", "hybrid", "padded", "generate", "vllm"])
def open_turns(request, tmp_path_factory):
    words = tiny.tokenizer(letters=LETTERS)
    families = {"hybrid": "qwen3_5_text", "padded": tiny.GENERAL[0], "generate": tiny.GENERAL[0]}
    module = tiny.model(families.get(request.param, "llama"), vocabulary=7)
    policy = tiny.policy(module, words)
    # Only texts and limits end a turn, since no token is a stop token.
    policy.source.__dict__["stop_ids"] = frozenset()
    criteria = StopCriteria(words, frozenset(), PARAMS)
    runtime, distribution = policy.runtime, Distribution()

    @contextmanager
    def opened():
        if request.param == "vllm":
            with mock_vllm(tiny.save(tmp_path_factory.mktemp("served"), module, words)) as server:
                client = VllmClient(server.url, timeout=30, is_lora=False)
                client._model_name = "policy"
                yield UncachedTurns(lambda asked: client.complete(asked, PARAMS, policy.source), 40), criteria
            return
        if request.param in ("paged", "hybrid"):
            decoder = PagedDecoder(ModelRunner(runtime, distribution, prefill_tokens=100), criteria)
        elif request.param == "padded":
            decoder = PaddedDecoder(runtime, distribution, criteria, Plan())
        else:
            decoder = GenerateDecoder(runtime, distribution, criteria)
        with decoder.open_turns([Request([0] * 10, 1, 0)] * 4) as turns:
            yield turns, criteria

    return opened


def finish(turns):
    paused = []
    while turns.has_work:
        paused += turns.step()
    return paused


def test_a_requests_stop_texts_end_its_rows_alone(open_turns):
    with open_turns() as (turns, criteria):
        (free,) = turns.add(Request([4, 5], 1, seed=1))
        (stopped,) = turns.add(Request([4, 5], 1, seed=1, stop=("", "y", "never")))
        finish(turns)
    whole, cut = criteria.turn(free), criteria.turn(stopped)
    length = whole.ids.index(5) + 1
    assert length < len(whole.ids)
    assert cut.ids == whole.ids[:length]
    assert cut.text == whole.text[: whole.text.index("y") + 1]
    assert not cut.truncated


def test_a_turn_that_is_cut_at_its_limit_can_be_resumed(open_turns):
    with open_turns() as (turns, criteria):
        (row,) = turns.add(Request([4, 5], 1, seed=0, limit=10, turn_limit=3))
        finish(turns)
        drawn = [criteria.turn(row)]
        for _ in range(2):
            turns.resume(row, [4])
            assert finish(turns) == [row]
            drawn.append(criteria.turn(row))
    assert [len(turn.ids) for turn in drawn] == [3, 3, 2]
    assert all(turn.truncated for turn in drawn)
    assert row.ids == [*drawn[0].ids, 4, *drawn[1].ids, 4, *drawn[2].ids]


def test_a_released_row_draws_no_more(open_turns):
    with open_turns() as (turns, _):
        kept, waiting, started = turns.add(Request([4, 5], 3, seed=0, limit=4))
        turns.release(waiting)
        paused = turns.step()
        length = len(started.ids)
        turns.release(started)
        paused += finish(turns)
    assert kept in paused
    assert len(kept.ids) == 4
    assert not waiting.ids
    assert len(started.ids) == length
