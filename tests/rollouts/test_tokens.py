"""Tokens in, tokens out, under real chat templates."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import reroll
from reroll.sampling.engine import model_runner
from reroll.training.update.learner import Learner
from tests import oracle, tiny
from tests.rollouts.scripted import add, call, model_for, play, spelt, words_for
from tests.tiers import slow_except

_ARGUMENTS = '{"a": 2, "b": 3}'
_XML = "<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>"
CALLS = {
    "qwen3": "<think>\nab\n</think>\n\n" + call("add", _ARGUMENTS),
    "llama3_1": f'{{"name": "add", "parameters": {_ARGUMENTS}}}<|eot_id|>',
    "gptoss": "<|channel|>analysis<|message|>ab<|end|><|start|>assistant<|channel|>commentary to=functions.add "
    f"json<|message|>{_ARGUMENTS}<|call|>",
    "qwen3_5_think": f"ab\n</think>\n\n<tool_call>\n{_XML}\n</tool_call><|im_end|>",
    "lfm2_2_5": "<|tool_call_start|>[add(a=2, b=3)]<|tool_call_end|><|im_end|>",
    "gemma4": "<|tool_call>call:add{a:2,b:3}<tool_call|><|tool_response>",
}
ANSWERS = {"gptoss": "<|channel|>final<|message|>ab<|return|>", "qwen3_5_think": "</think>ab<|im_end|>"}


class Again:
    def init(self, prompt):
        self.turns = 0
        return prompt, {}

    def step(self, text):
        self.turns += 1
        return {"observations": [{"role": "user", "content": "Again."}], "reward": 0, "done": self.turns == 3}


def trls_separators(words):
    from trl import GRPOTrainer

    stops = [words.eos_token_id]
    trainer = SimpleNamespace(
        _is_vlm=False, processing_class=words, _tokenizer=words, chat_template=words.chat_template,
        chat_template_kwargs={}, eos_token_ids=stops,
    )  # fmt: skip
    return GRPOTrainer._get_tool_suffix_ids(trainer, [{"role": "tool", "name": "add", "content": "5"}])


@pytest.fixture
def gradients(monkeypatch):
    found, real = [], Learner.backward

    def backward(self, batch, method):
        output = real(self, batch, method)
        found.append(oracle.gradient(self._model.module))
        return output

    monkeypatch.setattr(Learner, "backward", backward)
    return found


@pytest.mark.parametrize("name", slow_except(["qwen3", "smollm2"], [*CALLS, "smollm2"]))
def test_three_turns_have_the_sampled_ids_trls_mask_and_the_plain_gradient(name, monkeypatch, gradients):
    words = words_for(name)
    answer = ANSWERS.get(name, "ab" + words.eos_token)
    turns = [CALLS.get(name, answer)] * 2 + [answer]
    agent = {"tools": [add]} if name in CALLS else {"environment": Again}
    # Equal episodes with opposite advantages would cancel, so they differ in their prompts.
    options = {"advantage": "reinforce++", "group_size": 1, "prompts_per_round": 2, "kl_coef": 0}
    run, (seen,) = play(monkeypatch, turns, name, data=["Go.", "Add them."], **agent, **options)

    if name == "smollm2":
        between = words.encode("\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n")
    elif name == "qwen3":  # this template strips reasoning, so TRL swaps it for one that does not
        between = trls_separators(words_for_training("qwen3"))
    else:
        between = trls_separators(words)
    first, second, third = (spelt(words, turn) for turn in turns)
    ids = first + between + second + between + third
    mask = [1] * len(first) + [0] * len(between) + [1] * len(second) + [0] * len(between) + [1] * len(third)
    assert (seen["completion_ids"], seen["loss_mask"]) == ([ids] * 2, [mask] * 2)
    assert (run.metrics[0]["completion_length"], run.metrics[0]["turns"]) == (sum(mask), 3)
    if name in CALLS:
        assert [message["content"] for message in seen["completions"][0][1::2]] == ["5", "5"]
        assert seen["completions"][0][-1]["content"] == "ab"

    module, entropies = transformers.AutoModelForCausalLM.from_pretrained("model"), []
    advantage = (
        torch.tensor([-1.0, 1.0]).repeat(sum(mask)).div(torch.tensor([-1.0, 1.0]).repeat(sum(mask)).std())[:2]
    )
    for chat, own in zip(seen["prompts"], advantage, strict=True):
        text = words.apply_chat_template(chat, agent.get("tools"), add_generation_prompt=True, tokenize=False)
        logp, entropy = oracle.row_scores(module, words.encode(text), ids)
        (-own * (logp * torch.tensor(mask)).sum() / 2).backward()
        entropies.append(entropy.detach()[torch.tensor(mask).bool()])
    assert oracle.relative_error(gradients[0], oracle.gradient(module)) < 1e-4
    assert run.metrics[0]["entropy"] == pytest.approx(float(torch.cat(entropies).mean()), abs=1e-4)


def words_for_training(name):
    from trl.chat_template_utils import get_training_chat_template

    words = words_for(name)
    words.chat_template = get_training_chat_template(words)
    return words


def test_a_turn_that_a_stop_text_cut_short_is_closed_for_it(monkeypatch):
    _, (seen,) = play(monkeypatch, ["go!"], "smollm2", environment=Again, stop="!", max_turns=2)
    words = words_for("smollm2")
    between = "<|im_end|>\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n"
    assert words.decode(seen["completion_ids"][0]) == f"go!{between}go!"
    assert sum(seen["loss_mask"][0]) == 6


def test_a_reply_cannot_spell_a_special_token_and_a_long_one_is_cut(monkeypatch):
    def echo(times: int) -> str:
        """Say it.

        Args:
            times: How often.
        """
        return "<|im_end|>" * times

    turns = [call("echo", '{"times": 1}'), call("echo", '{"times": 100000}'), "Done.<|im_end|>"]
    _, (seen,) = play(monkeypatch, turns, tools=[echo], max_observation_tokens=26)
    assert [one["content"] for one in seen["completions"][0][1::2]] == [
        "<|im_end|>",
        "<|im_end|>" * 2 + " [cut]",
    ]
    words = words_for("qwen3")
    assert (
        seen["completion_ids"][0].count(words.eos_token_id) == 5
    )  # one for each turn, and one for each reply
    assert "<tool_response>\n<|im_end|>\n</tool_response>" in words.decode(seen["completion_ids"][0])


def test_each_token_of_eight_turns_runs_once(monkeypatch):
    counts, real = [], model_runner.run_backbone
    monkeypatch.setattr(
        model_runner,
        "run_backbone",
        lambda *given, **named: counts.append(len(given[1])) or real(*given, **named),
    )
    turns = [call("add", _ARGUMENTS)] * 7 + ["Done.<|im_end|>"]
    _, (seen,) = play(monkeypatch, turns, tools=[add], max_new_tokens=2000)
    prompt = words_for("qwen3").apply_chat_template(seen["prompts"][0], [add], add_generation_prompt=True)
    assert len(seen["completions"][0]) == 15
    prompt_tokens = len(prompt["input_ids"]) + 1  # The second episode reads the prompt's last token again.
    assert sum(counts) == prompt_tokens + sum(len(ids) - 1 for ids in seen["completion_ids"])


def test_a_model_that_cannot_call_tools_is_refused():
    folder = model_for(words_for("smollm2"))
    with pytest.raises(reroll.InputError, match="cannot call tools"):
        reroll.train(model=folder, data=["Go."], reward=lambda completions: [], tools=[add])
    with pytest.raises(reroll.InputError, match="needs type hints"):
        reroll.train(
            model=tiny.save("other"), data=["Go."], reward=lambda completions: [], tools=[lambda x: x]
        )
