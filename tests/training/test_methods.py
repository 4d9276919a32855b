"""Presets, mini-batches, a user's functions, teachers and references."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from trl.rewards import get_soft_overlong_punishment

import reroll
from reroll.options.training import TrainOptions
from tests import oracle, own_hooks, tiny
from tests.updates import Updates


def checksum(completion_ids):
    return [None if sum(ids) % 11 == 0 else sum(ids) % 5 for ids in completion_ids]


RL = {
    "data": ["a", "bb", "abc", "c", "ca"], "reward": checksum, "prompts_per_round": 5, "group_size": 4,
    "max_new_tokens": 8, "lr": 1e-3, "adam_epsilon": 1e-4,
}  # fmt: skip


def small(folder="model", seed=0, letters="abc", **more):
    return tiny.save(folder, tiny.model(vocabulary=7, seed=seed, **more), tiny.tokenizer(letters=letters))


def weights(run):
    return torch.cat([one.flatten() for _, one in sorted(load_file(run.model / "model.safetensors").items())])


def test_a_preset_is_printed_and_stored_and_a_given_option_wins(caplog):
    options = reroll.train(model=small(), algorithm="DAPO", clip_range=0.1, updates=1, reuse=1, **RL).info[
        "options"
    ]
    assert [options[name] for name in ("clip_range_high", "clip_range", "kl_coef")] == [0.28, 0.1, 0]
    assert "clip_range_high=0.28" in caplog.text
    assert caplog.text.count("has no effect") == 1  # of the clip that was given, since nothing is reused


def test_the_soft_length_penalty_is_trls():
    lengths = []

    def nothing(completion_ids):
        lengths.extend(completion_ids)
        return [0] * len(completion_ids)

    run = reroll.train(model=small(), length_penalty=0.5, updates=1, **RL | {"reward": nothing})
    found = [json.loads(line)["advantages"] for line in (run.path / "samples.jsonl").read_text().splitlines()]
    expected = own_hooks.rloo(torch.tensor(get_soft_overlong_punishment(8, 4)(lengths)).view(5, 4))[:4]
    assert expected.any()
    torch.testing.assert_close(torch.tensor(found), expected)


@pytest.mark.parametrize("tokens", [2048, 12])
def test_the_default_method_as_a_users_functions(tokens):
    given = RL | {"model": small(), "updates": 6, "reuse": 3}
    ours = reroll.train(**given)
    own = reroll.train(
        advantage=own_hooks.rloo,
        loss=f"{own_hooks.__file__}:truncated_is",
        micro_batch_tokens=tokens,
        **given,
    )
    torch.testing.assert_close(weights(own), weights(ours), atol=2e-6, rtol=0)
    assert own.metrics[2]["loss"] == pytest.approx(ours.metrics[2]["loss"], abs=1e-4)


def test_a_users_loss_sees_groups_without_signal():
    seen = []

    def loss(inputs):
        seen.append(inputs)
        return -inputs.entropy

    run = reroll.train(
        model=small(), loss=loss, kl_coef=0, updates=1, **RL | {"reward": lambda completions: [1] * 20}
    )
    assert isinstance(seen[0], reroll.LossInputs)
    assert sum(len(inputs.rows.lengths) for inputs in seen) == 20
    assert torch.equal(seen[0].reference_logp, seen[0].behavior_logp)
    assert run.metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("option", "body", "message"),
    [
        ("loss", lambda x: x.logp.sum(), r"returned the shape \[\]"),
        ("loss", lambda x: x.logp / 0, "returned a value that is not finite"),
        ("loss", lambda x: x.advantages, "returned a loss that has no gradient"),
        ("loss", lambda x: x.log_probs, "raised AttributeError"),
        ("advantage", lambda x: x.flatten(), r"returned the shape \[20\]"),
        ("advantage", lambda x: x / 0, "returned a value that is not finite"),
    ],
)
def test_a_functions_mistake_names_it(option, body, message):
    def mine(given):
        return body(given)

    with pytest.raises(reroll.RerollError, match=f"The {option} mine {message}"):
        reroll.train(model=small(), updates=1, **RL | {option: mine})


class Counting:
    def __init__(self, last=None):
        self.events, self.last = [], last

    def on_round(self, run, logged):
        return self._see("round", logged["round"])

    def on_update(self, run, logged):
        assert run.metrics[-1]["loss"] == logged["loss"]
        return self._see("update", logged["update"])

    def on_evaluation(self, run, logged):
        return self._see("evaluation", logged["update"])

    def _see(self, event, number):
        self.events.append(f"{event} {number}")
        return self.events[-1] == self.last

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


EVENTS = [
    "evaluation 0",
    "round 1",
    "update 1",
    "update 2",
    "evaluation 2",
    "round 2",
    "update 3",
    "evaluation 3",
]


@pytest.mark.parametrize(
    ("last", "count", "updates"), [("evaluation 2", 5, 2), ("round 2", 6, 2), ("update 3", 8, 3)]
)
def test_a_callback_ends_the_run_as_finished(last, count, updates):
    callback, given = Counting(last), RL | {"reuse": 2, "eval_data": ["b"], "eval_every": 2}
    run = reroll.train(model=small(), callbacks=[callback], updates=9, **given)
    assert (callback.events, run.status, len(run.metrics)) == (EVENTS[:count], "finished", updates)
    assert run.model.is_dir()


@pytest.mark.parametrize(
    "options",
    [
        {"mini_batches": 3, "reuse": 2, "sampler_correction": "token"},
        {
            "mini_batches": 2,
            "reuse": "auto:0.01",
            "reference_every": 2,
            "kl_coef": 0.5,
            "loss": own_hooks.truncated_is,
        },
        {"mini_batches": 2, "reuse": "ess:0.99", "teacher": "teacher", "reference": "teacher"},
    ],
)
def test_all_of_it_resumes_exactly(options):
    small("teacher", seed=1)
    given, callbacks = RL | options | {"model": small()}, [Counting(), Counting()]
    whole = reroll.train(updates=14, callbacks=callbacks[0], **given)
    reroll.train(updates=7, out="run", callbacks=Counting(), **given)
    assert torch.equal(
        weights(reroll.train(updates=14, out="run", resume=True, callbacks=callbacks[1], **given)),
        weights(whole),
    )
    assert callbacks[0].events == callbacks[1].events


def test_reuse_counts_passes_and_drift_is_on_unseen_rows():
    metrics = reroll.train(model=small(), mini_batches=3, reuse=2, rounds=2, **RL).metrics
    assert [row["inner_step"] for row in metrics] == [*range(6)] * 2
    assert [row["kl_token"] == 0 for row in metrics] == ([True] + [False] * 5) * 2
    assert metrics[-1]["reuse"] == 2
    assert (
        len(reroll.train(model="model", mini_batches=2, reuse="kl:1000", max_reuse=3, rounds=1, **RL).metrics)
        == 6
    )


def test_a_mini_batch_has_the_gradient_of_its_own_groups():
    module, groups = tiny.model(), oracle.ragged_groups(groups=3)
    size, policy = len(groups[0].completions), tiny.policy(module)
    options = TrainOptions(
        model="",
        data="",
        reward="math",
        mini_batches=2,
        kl_coef=0,
        sampler_correction="token",
        max_weight=1e3,
    )
    behavior = [row.detach() for row in oracle.scores(module, groups)[0]]
    drawn = (torch.cat(behavior) - 0.5).tolist()  # a sampler for which every token was less likely
    rewards = torch.arange(3.0 * size).square()
    updates = Updates(policy, options)
    batch = updates.begin(groups, rewards.tolist(), sampler_logp=drawn)
    first, second = batch.split(2)
    updates.backward(first)
    for one in (module, policy.module):
        oracle.drift(one, 0.003)
    updates.backward(second)
    rows = zip(
        oracle.scores(module, groups)[0], behavior, own_hooks.rloo(rewards.view(3, -1)).flatten(), strict=True
    )
    terms = [-(logp - old).sum().exp() * advantage for logp, old, advantage in list(rows)[size:]]
    (torch.stack(terms).mean() * torch.tensor(0.5).exp()).backward()
    assert oracle.relative_error(oracle.gradient(policy.module), oracle.gradient(module)) < 1e-4


def test_a_teachers_advantage_is_minus_the_reverse_kl():
    seen = []

    def reward(prompts, completion_ids):
        seen.extend(zip(prompts, completion_ids, strict=True))
        return [0] * len(prompts)

    teacher = small("teacher", seed=1, hidden_size=16)
    run = reroll.train(model=small(), teacher=teacher, teacher_coef=2, updates=1, **RL | {"reward": reward})
    words, models = (
        tiny.tokenizer(letters="abc"),
        [transformers.AutoModelForCausalLM.from_pretrained(one) for one in ("model", teacher)],
    )
    gaps = [
        torch.sub(*(oracle.row_scores(one, words.encode(prompt), ids)[0].detach() for one in models))
        for prompt, ids in seen
    ]
    assert run.metrics[0]["kl_teacher"] == pytest.approx(float(torch.cat(gaps).mean()), abs=1e-5)
    sample = json.loads((run.path / "samples.jsonl").read_text().splitlines()[0])
    assert sample["advantages"] == pytest.approx([-2 * float(gap.mean()) for gap in gaps[:4]], abs=1e-4)


def test_a_teacher_alone_draws_the_student_to_it():
    given = RL | {
        "reward": [],
        "group_size": 1,
        "prompts_per_round": 32,
        "eval_data": ["ab"],
        "eval_samples": 1024,
    }
    first, *_, last = reroll.train(
        model=small(), teacher=small("teacher", seed=1), rounds=25, **given | {"lr": 3e-3}
    ).evaluations
    assert last["kl_teacher"] == -last["score"] < first["kl_teacher"] / 2
    with pytest.raises(reroll.InputError, match="another tokenizer"):
        reroll.train(model="model", teacher=small("other", letters="cba"), **given)


def test_references():
    given = RL | {"model": small(), "updates": 4, "reuse": 1}
    refreshed = [row["kl_reference"] > 0 for row in reroll.train(reference_every=2, **given).metrics]
    assert refreshed == [False, True, False, True]
    assert reroll.train(reference=small("other", seed=1), **given).metrics[0]["kl_reference"] > 0.01


@pytest.mark.parametrize(
    ("options", "is_told"),
    [
        ({}, True),
        ({"ratio": "token"}, False),
        ({"precision": "fp16"}, False),
        ({"lr": None, "reuse": "auto"}, False),
    ],
)
def test_rounding_that_moves_long_ratios_is_reported(options, is_told, caplog):
    model = tiny.save("model", tiny.model(initializer_range=0.3, eos_token_id=259))
    given = RL | {"precision": "bf16", "max_new_tokens": 120, "prompts_per_round": 2} | options
    reroll.train(model=model, updates=1, **given)
    assert ("--precision fp16" in caplog.text or "rounding alone" in caplog.text) == is_told


def test_a_recipes_shared_loss_is_not_trains():
    Path("r.toml").write_text(
        'loss = "dpo"\nepochs = 2\nmodel = "m"\ndata = "d"\n[prefer]\n[train]\nreward = "math"'
    )
    assert TrainOptions.resolve("r.toml", {}).loss is None
