"""Programs keep working, and stored runs keep opening. The fixtures record a release: add to them, never edit."""

import inspect
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import reroll
from reroll.api import COMMANDS
from reroll.options.base import Options
from reroll.reports.pages import write_report
from tests import tiny

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
DATA = [{"prompt": text} for text in ("a", "bc", "def")]


def length(completions):
    return [len(text) for text in completions]


def train(**more):
    """The command that made fixtures/run-v1, which ends in the middle of a round."""
    tiny.save("model", tiny.model(vocabulary=13, num_hidden_layers=1), tiny.tokenizer(letters="abcdefghi"))
    options = {
        "prompts_per_round": 2,
        "group_size": 2,
        "max_new_tokens": 4,
        "updates": 4,
        "max_reuse": 3,
        "lr": 1e-6,
    }
    return reroll.train(model="model", data=DATA, holdout=1, reward=length, out="run", **options | more)


def fields(value, prefix=""):
    if not isinstance(value, dict):
        return {prefix}
    return {prefix}.union(*(fields(inner, f"{prefix}/{name}") for name, inner in value.items()))


def interface():
    options = {
        command: {
            name: "required" if field.is_required() else field.default
            for name, field in kind.model_fields.items()
        }
        for command, kind in Options.commands.items()
    }
    run = ["path", "info", *(name for name in vars(reroll.Run) if not name.startswith("_"))]
    return {"names": reroll.__all__, "run": run, "options": options}


@pytest.mark.parametrize("release", ["interface.json", "interface-v2.json"])
def test_public_names_options_and_defaults_stay(release):
    pinned = json.loads((FIXTURES / release).read_text())
    now = interface()
    assert set(pinned["names"]) <= set(now["names"])
    assert all(hasattr(reroll, name) for name in now["names"])
    assert set(pinned["run"]) <= set(now["run"])
    for command, defaults in pinned["options"].items():
        for name, default in defaults.items():
            assert default in ("required", now["options"][command][name])  # it may become optional


def test_a_version_1_run_opens_and_is_reported():
    run = reroll.Run.open(FIXTURES / "run-v1")
    assert (run.status, len(run.metrics), len(run.samples), len(run.evaluations)) == ("finished", 4, 4, 2)
    assert write_report([run.path], Path("out"))["arms"][0]["rollouts"] == 8
    assert all(callable(getattr(reroll, name)) for name in reroll.__all__)  # no package has hidden a function


def test_a_new_run_has_every_field_of_version_1():
    new, old = train(), reroll.Run.open(FIXTURES / "run-v1")
    for read in (
        lambda run: run.info,
        lambda run: run.metrics[1],
        lambda run: run.samples[0],
        lambda run: run.evaluations[0],
    ):
        assert fields(read(old)) <= fields(read(new))
    states = [
        json.loads((run.path / "checkpoints/update-000004/state.json").read_text()) for run in (old, new)
    ]
    assert fields(states[0]) <= fields(states[1])
    tensors = load_file(new.path / "checkpoints/update-000004/tensors.safetensors")
    assert set(json.loads((FIXTURES / "tensor-names.json").read_text())) <= set(tensors)


@pytest.fixture
def stopped():
    """Runs that version 1 was stopped in, with their recipes and, in expected/, the weights of unbroken ones."""
    shutil.copytree(FIXTURES / "stopped-v1", ".", dirs_exist_ok=True)


def assert_ends_as_it_would_have(run, name):
    weights = load_file(run.model / "model.safetensors"), load_file(f"expected/{name}.safetensors")
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)  # another processor rounds otherwise


@pytest.mark.parametrize(("name", "command"), [("rl", "train"), ("lora", "train"), ("sft", "sft")])
def test_a_run_that_version_1_stopped_resumes(stopped, name, command):
    before = reroll.Run.open(name).metrics
    assert before[-1].get("inner_step") == {"rl": 0, "lora": 1, "sft": None}[name]  # within a round
    run = COMMANDS[command](f"{name}.toml", out=name, resume=True)
    assert (run.info["resumed_from"], run.metrics[:5], len(run.metrics)) == (5, before, 9)
    assert_ends_as_it_would_have(run, name)


@pytest.mark.parametrize("by", ["its command", "resume"])
@pytest.mark.parametrize("name", ["episodes", "auto", "frugal", "mini-batches", "teacher", "dpo"])
def test_a_run_that_version_2_stopped_resumes(name, by):
    """Each was stopped after five of its nine updates. The callback in own.py checks that it keeps its state."""
    shutil.copytree(FIXTURES / "stopped-v2", ".", dirs_exist_ok=True)
    before = reroll.Run.open(name)
    logged = before.metrics
    if by == "resume":
        run = reroll.resume(name)
    else:
        run = COMMANDS[before.info["command"]](f"{name}.toml", out=name, resume=True)
    assert (run.info["resumed_from"], run.metrics[:5], len(run.metrics)) == (5, logged, 9)
    assert run.info["changes"] == []
    assert_ends_as_it_would_have(run, name)


def test_a_study_that_version_1_stopped_resumes(stopped, trials_in_this_process):
    result, run = reroll.study("study.toml", out="study"), reroll.Run.open("study/runs/thrice_seed-0")
    assert (result["made"], run.info["resumed_from"], len(result["arms"])) == (1, 3, 2)
    assert_ends_as_it_would_have(run, "study")


def test_a_comparison_reuses_the_completions_that_version_1_stored(stopped):
    before = set(Path("compare").glob("*.jsonl"))
    options = {"data": "data.jsonl", "judge": "reward.py:checksum", "stop": "c", "max_new_tokens": 6}
    reroll.compare(model="model", baseline="model", out="compare", **options)
    assert set(Path("compare").glob("*.jsonl")) == before


PINNED_COMMANDS = [
    pytest.param(command, pinned, id=f"{file.stem}-{command}")
    for file in sorted(FIXTURES.glob("commands*.json"))
    for command, pinned in json.loads(file.read_text()).items()
]


@pytest.mark.parametrize(("command", "pinned"), PINNED_COMMANDS)
def test_functions_their_positional_arguments_and_flags_stay(cli, monkeypatch, command, pinned):
    function = getattr(reroll, pinned["function"])
    assert function is COMMANDS[command] is getattr(reroll.api, pinned["function"])
    parameters = inspect.signature(function).parameters.values()
    assert [one.name for one in parameters if one.kind != one.KEYWORD_ONLY] == pinned["positional"]
    monkeypatch.setenv("COLUMNS", "400")
    assert set(pinned["flags"]) <= set(re.findall(r"--[a-z0-9-]+", cli(command, "--help-all").out))


def test_the_options_page_is_up_to_date():
    assert (ROOT / "docs/options.md").read_text(encoding="utf-8") == runpy.run_path(
        ROOT / "docs/write_options.py"
    )["page"]()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_the_docs_use_flags_and_link_files_that_exist(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    for command, rest in re.findall(r"reroll ([a-z-]+)((?: [^`\n]*)? --[^`\n]*)", text):
        flags = {flag.replace("-", "_") for flag in re.findall(r" --(?:no-)?([a-z-]+)", rest)}
        assert flags <= {*Options.commands[command].model_fields, "json", "help", "help_all"}
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link
