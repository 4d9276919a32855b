"""The limits on a turn's tokens and on the episodes that are open at once."""

import random
import time
from statistics import fmean

import pytest

import reroll
from tests import tiny
from tests.rollouts.scripted import add, call, play


class Dice:
    """Its start and its steps draw from the global generator, as published games do. It counts those that are open."""

    open_now = 0
    most_open = 0

    def reset(self, seed=None):
        Dice.open_now += 1
        Dice.most_open = max(Dice.most_open, Dice.open_now)
        self.turns = 0
        return f"Roll {random.randrange(100)}.", {}

    def step(self, action):
        time.sleep(random.SystemRandom().random() / 500)
        self.turns += 1
        return str(random.randrange(100)), len(set(action)), self.turns == 3, False, {}

    def close(self):
        Dice.open_now -= 1


@pytest.mark.parametrize("family", ["llama", "lfm2", "falcon_h1"])
def test_a_seed_gives_the_same_episodes_at_any_concurrency(family):
    words = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    model = tiny.save("model", tiny.model(family, vocabulary=len(words)), words)
    options = {"model": model, "environment": Dice, "prompts_per_round": 2, "group_size": 4, "updates": 1}
    options |= {"max_turn_tokens": 4, "max_new_tokens": 200}

    samples = []
    for concurrency, most_open in [(None, 8), (3, 3), (1, 1)]:
        Dice.most_open = 0
        run = reroll.train(**options, episode_concurrency=concurrency)
        assert (Dice.most_open, Dice.open_now) == (most_open, 0)
        samples.append(run.samples)
    assert samples[0] == samples[1] == samples[2]
    assert all(len(set(group["completions"])) == 4 for group in samples[0])


@pytest.mark.parametrize("concurrency", [3, 7])
def test_a_reward_finds_the_environments_open_and_its_figures_cover_all_waves(monkeypatch, concurrency):
    class Room:
        is_open = True

        def __init__(self, size):
            self.size = size

        def close(self):
            self.is_open = False

    def is_open(completions, environments, log_metric):
        log_metric("size", fmean(room.size for room in environments))
        return [float(room.is_open) for room in environments]

    rows = [{"prompt": f"Go {size}.", "size": size} for size in range(4)]
    options = {"data": rows, "prompts_per_round": 4, "episode_concurrency": concurrency}
    run, _ = play(monkeypatch, ["Done.<|im_end|>"], environment=Room, reward=is_open, **options)
    assert (run.metrics[0]["reward"], run.metrics[0]["is_open/size"]) == (1, 1.5)


def test_an_environment_answers_a_turn_that_was_cut_and_the_episode_goes_on(monkeypatch):
    class Echo:
        def init(self, prompt):
            return prompt, {}

        def step(self, text):
            return {"observations": text, "reward": 1, "done": text == "end"}

    run, (seen,) = play(monkeypatch, ["123456789", "end<|im_end|>"], environment=Echo, max_turn_tokens=5)
    assert [message["content"] for message in seen["completions"][0]] == ["12345", "12345", "end"]
    assert sum(seen["loss_mask"][0]) == 5 + 4
    assert (run.metrics[0]["reward/environment"], run.metrics[0]["truncated"]) == (2, 0)


def test_with_only_tools_a_turn_that_was_cut_ends_the_episode(monkeypatch):
    turns = [call("add", '{"a": 2, "b": 3}'), "x" * 200]
    run, (seen,) = play(monkeypatch, turns, tools=[add], max_turn_tokens=100, episode_concurrency=1)
    assert [message["content"] for message in seen["completions"][0][1:]] == ["5", "x" * 100]
    assert run.metrics[0]["truncated"] == 1
