"""Images that an environment, a tool or an agent shows the model."""

import base64
import io
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file

import reroll
from reroll.rollouts.tools.mcp import read_result
from reroll.rollouts.tools.outputs import as_observation, as_reply
from reroll.training.policy import Policy
from tests.images import seeing
from tests.images.seeing import Oracle, picture
from tests.rollouts import scripted

RUN = {"prompts_per_round": 1, "group_size": 2, "max_new_tokens": 200, "updates": 1, "lr": 1e-2, "out": "run"}
RUN |= {"sampler_correction": "token"}  # A batch then keeps the sampler's log-probs.


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def part(image):
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(png(image)).decode()},
    }


class Screens:
    """A game that opens with words, and then shows a new screen after each of two turns."""

    def reset(self):
        self.turn = 0
        return "Play.", {}

    def step(self, text):
        self.turn += 1
        screens = {1: np.asarray(picture(1)), 2: ["Now <image><end>", picture(2, (16, 40))]}
        return screens.get(self.turn, ""), len(text), self.turn == 3, False, {}


@pytest.fixture
def trained(monkeypatch):
    """Gives the groups of token ids that were trained on, each with its sampler's and its trainer's log-probs."""
    batches = []
    differentiate = Policy.differentiate

    def watched(policy, batch, method):
        batches.append(batch)
        return differentiate(policy, batch, method)

    monkeypatch.setattr(Policy, "differentiate", watched)
    return batches


def check_against_oracle(batch, folder, pictures):
    """Every episode saw these pictures, and both the sampler and the trainer scored it as the model itself does."""
    oracle = Oracle(folder)
    expected = []
    for group in batch.token_groups:
        for index, completion in enumerate(group.completions):
            sequence = reroll.records.Sequence(group.prompt, completion, group.mask_of(index))
            assert [image.open().tobytes() for image in sequence.images] == [
                one.tobytes() for one in pictures
            ]
            expected.append(oracle.log_probs(sequence, pictures).detach().double())
    torch.testing.assert_close(batch.sampler_logp, torch.cat(expected), atol=2e-4, rtol=0)
    torch.testing.assert_close(batch.behavior_logp, torch.cat(expected), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", seeing.ALL)
def test_an_environments_screens_are_seen(vlm, family, trained):
    reroll.train(model=vlm(family), environment=Screens, max_turn_tokens=3, **RUN)
    check_against_oracle(trained[0], vlm(family), [picture(1), picture(2, (16, 40))])


def test_screens_that_exist_nowhere_else_are_resumed(vlm):
    class CtrlC:
        def on_update(self, run, metrics):
            raise KeyboardInterrupt

    options = RUN | {
        "model": vlm("qwen3_vl"),
        "environment": Screens,
        "max_turn_tokens": 3,
        "updates": 3,
        "reuse": 3,
    }
    options |= {"reward": lambda completion_ids: [float(ids[0]) for ids in completion_ids]}
    whole = reroll.train(**options | {"out": "whole"})
    with pytest.raises(KeyboardInterrupt):
        reroll.train(**options, callbacks=[CtrlC()])
    weights = [
        load_file(run.model / "model.safetensors") for run in (whole, reroll.train(**options, resume=True))
    ]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_tools_picture_is_seen(vlm, trained, monkeypatch):
    def zoom(seed: int):
        """Look closer.

        Args:
            seed: Where.
        """
        return picture(seed)

    tokenizer = Oracle(vlm("qwen3_vl")).tokenizer
    turns = ['<tool_call>{"name": "zoom", "arguments": {"seed": 5}}</tool_call><end>', "Seen.<end>"]
    scripted.recite(monkeypatch, [tokenizer.encode(turn) for turn in turns])
    data = [{"prompt": "What?", "image": picture(4)}]
    reroll.train(model=vlm("qwen3_vl"), data=data, tools=[zoom], reward=lambda completions: [0, 1], **RUN)
    check_against_oracle(trained[0], vlm("qwen3_vl"), [picture(4), picture(5)])


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_an_agents_images_are_seen_and_its_turns_join(vlm, family, trained):
    def agent(client, prompt, image):
        assert np.array_equal(image, picture(4))
        reply = client.chat.completions.create(model="policy", messages=prompt, max_tokens=2)
        messages = [*prompt, reply.choices[0].message, {"role": "user", "content": [part(picture(5))]}]
        return len(client.chat.completions.create(model="policy", messages=messages, max_tokens=2).id)

    data = [{"prompt": [{"role": "user", "content": "What?"}], "image": picture(4)}]
    run = reroll.train(model=vlm(family), data=data, agent=agent, **RUN | {"max_new_tokens": 4})
    assert run.metrics[0]["forks"] == 0
    check_against_oracle(trained[0], vlm(family), [picture(4), picture(5)])


def test_an_agent_is_refused_a_url_a_file_and_a_broken_image(vlm, trained):
    picture(0).save("local.png")
    refusals = []

    def agent(client):
        def ask(url):
            content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
            client.responses.create(model="policy", input=[{"role": "user", "content": content}])

        for url in (
            "https://example.com/a.png",
            str(Path("local.png").absolute()),
            "data:image/png;base64,AAAA",
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                ask(url)
            refusals.append(refusal.value.message)
        ask(part(picture(1))["image_url"]["url"])
        return 1

    reroll.train(model=vlm(), data=["x"], agent=agent, episode_concurrency=1, **RUN | {"max_new_tokens": 2})
    assert ["never fetched" in refusal for refusal in refusals[:3]] == [True, True, False]
    assert "is not a PNG" in refusals[2]
    check_against_oracle(trained[0], vlm(), [picture(1)])


def test_a_model_without_a_tower_refuses_an_environments_picture(tiny_model):
    with pytest.raises(reroll.RerollError, match="has no vision tower"):
        reroll.train(model=tiny_model, environment=Screens, max_turn_tokens=3, **RUN | {"updates": 5})


def test_what_counts_as_a_picture_in_a_reply():
    picture(0).save("shot.png")
    blocks = [
        {"type": "text", "text": "Here."},
        {"type": "image", "data": base64.b64encode(png(picture(0))).decode()},
    ]
    pictures = [
        picture(0),
        png(picture(0)),
        Path("shot.png"),
        [part(picture(0))],
        read_result({"content": blocks}),
    ]
    for value in pictures:
        assert [image.open().tobytes() for image in as_reply(value, True)["images"]] == [picture(0).tobytes()]

    texts = [
        "shot.png",
        b"bytes",
        {"type": "image", "url": "https://example.com/a.png", "title": "A search result"},
    ]
    for value in texts:
        assert as_reply(value, sees_images=True) == {"content": str(value)}
    assert as_reply(Path("shot.png"), sees_images=False) == {"content": "shot.png"}
    assert as_reply(pictures[-1], sees_images=False) == {"content": "Here.\n[image]"}
    (message,) = as_observation({"role": "user", "content": "Look.", "images": ["shot.png"]})
    assert (message["content"], len(message["images"])) == ("<image>Look.", 1)
