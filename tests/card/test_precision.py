"""A precision that the card or the model cannot take is refused at the start, unless the choice was left to us."""

import math

import pytest
import torch
import transformers

import reroll
from reroll.models import devices
from reroll.models.config import DeviceConfig
from reroll.models.devices import Placement
from tests import tiny

PAIRS = [{"prompt": "ab", "chosen": "c", "rejected": "d"}]
RL = {
    "reward": lambda completion_ids: list(map(sum, completion_ids)),
    "max_new_tokens": 3,
    "prompts_per_round": 1,
}


@pytest.fixture
def t4(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)


def test_bf16_on_a_card_without_it_is_refused_before_the_model_is_read(t4):
    with pytest.raises(reroll.InputError, match=r"no bf16.*--precision fp16"):
        reroll.sft(model="no-such-folder", data=PAIRS, precision="bf16")


@pytest.mark.parametrize(
    ("device", "precision", "chosen"),
    [
        ("auto", "auto", "fp16"),
        ("auto", "fp32", "fp32"),
        ("cpu", "auto", "fp32"),
        ("auto", "fp16", "fp16"),
        ("cpu", "bf16", "bf16"),
    ],
)
def test_such_a_card_allows_the_other_precisions(t4, device, precision, chosen):
    assert Placement.choose(DeviceConfig(device, precision, "auto", None)).precision == chosen


def overflowing(family="llama", **settings):
    module = tiny.model(family, **settings)
    with torch.no_grad():
        for name, weight in module.model.layers[-1].named_parameters():
            if name.endswith(("up_proj.weight", "down_proj.weight")):
                weight.mul_(3000)
    return tiny.save("large", module)


@pytest.mark.parametrize(
    ("command", "family", "options"),
    [
        (reroll.train, "llama", RL),
        (reroll.train, "qwen3_5_text", RL | {"lora_rank": 2}),
        (reroll.sft, "llama", {"lora_rank": 2}),
        (reroll.prefer, "llama", {}),
        (reroll.train_reward_model, "llama", {}),
    ],
)
def test_a_model_that_overflows_fp16_is_refused_and_the_remedy_works(command, family, options):
    options = options | {"model": overflowing(family), "data": PAIRS, "updates": 1}
    with pytest.raises(reroll.InputError, match=r"overflows fp16.*--precision bf16"):
        command(**options, precision="fp16")
    assert not command(**options, precision="bf16").metrics[0]["skipped"]


def test_so_is_a_reward_model():
    scorer = overflowing(kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    with pytest.raises(reroll.InputError, match="large overflows fp16"):
        reroll.score(data=[{"prompt": "a", "completion": "b"}], reward=f"model:{scorer}", precision="fp16")


def test_an_overflow_that_only_the_data_brings_out_names_fp16(caplog):
    module = tiny.model()
    with torch.no_grad():
        module.model.embed_tokens.weight[tiny.tokenizer().encode("a")] = 1e6
    options = {
        "model": tiny.save("model", module),
        "data": PAIRS,
        "updates": 1,
        "precision": "fp16",
        "lora_rank": 2,
    }
    with pytest.raises(reroll.RerollError, match="most likely because it overflows fp16"):
        reroll.train(**options, **RL)
    assert reroll.sft(**options).metrics[0]["skipped"]
    assert "may overflow fp16" in caplog.text


@pytest.fixture
def chosen_as_on_a_t4(monkeypatch):
    """The CPU gets the precision that a T4 would."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(
        devices, "_choose_dtype", lambda name, _, real=devices._choose_dtype: real(name, torch.device("cuda"))
    )


@pytest.mark.parametrize(("command", "options"), [(reroll.train, RL), (reroll.sft, {"lora_rank": 2})])
def test_auto_takes_fp16_unless_the_model_overflows_it(chosen_as_on_a_t4, command, options, caplog):
    options = options | {"data": PAIRS, "updates": 1}
    assert command(model=tiny.save("model"), **options).info["precision"] == "fp16"
    assert "overflows" not in caplog.text

    run = command(model=overflowing(), **options)
    assert run.info["precision"] == "fp32"
    assert not run.metrics[0]["skipped"]
    assert "large overflows fp16, so it runs in fp32" in caplog.text


def test_each_other_model_falls_back_by_itself(chosen_as_on_a_t4):
    assert reroll.Policy.load(overflowing()).network.compute_dtype == torch.float32
    assert reroll.evaluate(model=overflowing(), data=PAIRS, reward=RL["reward"], max_new_tokens=2, samples=1)
    scorer = overflowing(kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    run = reroll.train(model=tiny.save("model"), data=PAIRS, updates=1, **RL | {"reward": f"model:{scorer}"})
    assert run.info["precision"] == "fp16"
    assert math.isfinite(run.metrics[0]["reward"])


def test_a_run_that_began_in_fp32_stays_so(request):
    options = {
        "model": tiny.save("model"),
        "data": PAIRS,
        "lora_rank": 2,
        "out": "run",
        "lr_schedule": "constant",
    }
    reroll.sft(**options, updates=1)
    request.getfixturevalue("chosen_as_on_a_t4")
    assert reroll.sft(**options, updates=2, resume=True).info["precision"] == "fp32"
