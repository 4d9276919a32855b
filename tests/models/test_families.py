"""Every family trains, saves and loads again.

`REROLL_WRITE_DOCS=1 pytest -m "" tests/models/test_families.py` writes the table in docs/models.md.
"""

import json
import os
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import reroll
from reroll.models.language_model import LanguageModel
from reroll.models.loading.source import open_source
from reroll.training.session.session import Session
from tests import oracle, tiny
from tests.families import FAMILIES
from tests.tiers import slow_except

DOCS = Path(__file__).parents[2] / "docs/models.md"
RL = {
    "data": ["ab", "a longer prompt"], "reward": lambda completion_ids: list(map(sum, completion_ids)), "lr": 3e-3,
    "prompts_per_round": 2, "group_size": 3, "max_new_tokens": 6, "updates": 2, "reuse": 1, "kl_coef": 0.01,
}  # fmt: skip
GROUPS = oracle.ragged_groups(groups=2, prompt=(3, 20), completion=(2, 40))


def ours(policy):
    tokens = sum(sum(group.lengths) for group in GROUPS)
    return policy.log_probs(policy.micro_batches(GROUPS, 100), tokens)


def distance(logp, module):
    module.set_attn_implementation("eager")
    with torch.no_grad():
        return (logp - torch.cat(oracle.scores(module.eval(), GROUPS)[0])).abs().max()


@pytest.fixture
def train(monkeypatch):
    """Gives the run, and the log-probs of the trainer's own policy at its end."""
    policies, begin = [], Session.__init__
    monkeypatch.setattr(Session, "__init__", lambda *given: (policies.append(given[2]), begin(*given))[1])
    return lambda **options: (reroll.train(**RL | options), ours(policies[-1]))


def works(train, folder, rank, kind=transformers.AutoModelForCausalLM):
    run, logp = train(model=folder, lora_rank=rank)
    saved = [kind.from_pretrained(run.model)]
    if rank:
        saved.append(peft.PeftModel.from_pretrained(kind.from_pretrained(folder), run.path / "adapter"))
    reloaded = ours(LanguageModel(open_source(str(run.model)), tiny.CPU, longest=100))
    assert distance(logp, kind.from_pretrained(folder)) > 1e-3, "it learned nothing"
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-4
    assert max((logp - reloaded).abs().max(), *(distance(logp, module) for module in saved)) < 1e-4
    return run


@pytest.mark.parametrize("name", slow_except(["llama", "gemma2", "qwen3_moe", "lfm2", "falcon_h1"], FAMILIES))
def test_a_family_has_its_row_in_the_docs(name, train):
    folder = tiny.save("model", tiny.model(name))
    full, adapted = (works(train, folder, rank) for rank in (0, 2))
    assert full.info["fast_path"] == adapted.info["fast_path"] == FAMILIES[name].is_fast
    path = "fast" if full.info["fast_path"] else "general"
    row = f"| {FAMILIES[name].title} | `{name}` | {path} | yes | yes | yes |\n"
    if os.environ.get("REROLL_WRITE_DOCS"):
        text = re.sub(rf"\|[^|\n]+\| `{name}` \|.*\n", "", DOCS.read_text())
        DOCS.write_text(re.sub(r"(\| Family .*\n(?:\|.*\n)+)", lambda table: table[1] + row, text))
    assert row in DOCS.read_text()


@pytest.mark.parametrize("name", tiny.GENERAL)
def test_the_general_path_is_batched(name):
    assert tiny.policy(tiny.model(name)).runtime.findings.own_cache is not None


def test_a_model_that_rescales_its_positions_leaves_the_fast_path_only_past_that_length(train):
    folder = tiny.save("model", tiny.model("phi3", original_max_position_embeddings=18))
    run, logp = train(model=folder, max_new_tokens=2)
    assert run.info["fast_path"]
    run, logp = train(model=folder)
    assert not run.info["fast_path"]
    assert distance(logp, transformers.AutoModelForCausalLM.from_pretrained(run.model)) < 1e-4


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma3": ("gemma3_text", _VISION | {"image_size": 16, "patch_size": 4}),
    "gemma4": (
        "gemma4_text",
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "mistral3": ("mistral", _VISION | {"model_type": "pixtral", "image_size": 16, "patch_size": 4}),
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}),
}


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", slow_except(["gemma3"], TOWERS))
def test_a_checkpoint_with_a_tower_comes_out_whole(name, rank, train):
    (text, vision), kind = TOWERS[name], transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(
        name, text_config=tiny.model(text, pad_token_id=0).config, vision_config=vision
    )
    module = kind.from_config(config)
    folder = tiny.save("model", module)
    Path("model/preprocessor_config.json").write_text('{"size": 16}')
    run = works(train, folder, rank, kind)
    assert run.info["fast_path"] == FAMILIES[text].is_fast
    assert json.loads((run.model / "config.json").read_text())["architectures"] == [type(module).__name__]
    assert (run.model / "preprocessor_config.json").read_text() == '{"size": 16}'
    before, after = module.state_dict(), kind.from_pretrained(run.model).state_dict()
    tower = [key for key in before if "language_model" not in key and "lm_head" not in key]
    assert tower
    assert all(torch.equal(before[key], after[key]) for key in tower)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", slow_except(["granite"], ["gemma4_text", "lfm2", "granite"]))
def test_a_reward_model_on_a_family_that_has_no_head_for_one(name, rank):
    pairs = [{"prompt": f"p{n}", "chosen": "good", "rejected": "bad"} for n in range(4)]
    folder = tiny.save("model", tiny.model(name))
    run = reroll.train_reward_model(
        model=folder, data=pairs, eval_data=pairs, updates=8, lr=1e-2, lora_rank=rank
    )
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side]}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    scores = torch.tensor(reroll.score(data=rows, reward=f"model:{run.model}")["rewards"]).view(-1, 2)
    loss = -torch.nn.functional.logsigmoid(scores[:, 0] - scores[:, 1]).mean()
    assert loss == pytest.approx(run.evaluations[-1]["loss"], abs=0.02)
    assert loss < 0.3


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_4_bits_save_the_model_that_was_trained(name, train):
    folder = tiny.save("model", tiny.model(name, hidden_size=64, intermediate_size=64))
    run, logp = train(model=folder, lora_rank=2, quantize="4bit")
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-4
    assert distance(logp, transformers.AutoModelForCausalLM.from_pretrained(run.model)) < 1e-4
    unquantised = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
    assert distance(logp, unquantised) > 1e-3


def test_a_models_own_code_runs_only_on_request(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    config = Path(tiny.save("model"), "config.json")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own", "auto_map": classes}))
    Path("model/own.py").write_text(
        "import pathlib, transformers\npathlib.Path('ran').touch()\n"
        "class OwnConfig(transformers.LlamaConfig): model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM): config_class = OwnConfig\n"
    )
    with pytest.raises(reroll.InputError, match=r"trust.remote.code"):
        reroll.train(model="model", **RL)
    assert not Path("ran").exists()
    run = reroll.train(model="model", trust_remote_code=True, **RL)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run.model, trust_remote_code=True)
    assert type(loaded).__name__ == "OwnModel"
