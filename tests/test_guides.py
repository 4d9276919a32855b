"""The code in the guides and the README runs as it is written, on tiny models and with short runs."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from reroll.options.base import Options
from reroll.options.training import TrainOptions
from tests.images import seeing
from tests.rollouts.scripted import model_for, words_for
from tests.sandboxes import needs_sandbox

ROOT = Path(__file__).parents[1]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
BLOCK = re.compile(r'^```(python|sh|toml)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
LIMITS = {"rounds": 2, "prompts_per_round": 2, "max_new_tokens": 96, "holdout": 4, "max_reuse": 2}


def tiny_stand_in(match):
    """Save a tiny model in the place of one that a page names, and return its folder."""
    if "VLM" in match[0]:
        if not os.path.exists("seeing"):
            seeing.save("seeing", "idefics3")
        return "seeing"
    if not os.path.exists("chatting"):
        os.rename(model_for(words_for("qwen3")), "chatting")
    return "chatting"


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    """Lower the options that make a run long, once the page's own values have passed their checks."""
    resolve = Options.resolve.__func__

    def resolve_short(kind, recipe, overrides):
        options = resolve(kind, recipe, overrides)
        if kind is not TrainOptions:
            return options
        lowered = {name: min(limit, getattr(options, name) or 0) for name, limit in LIMITS.items()}
        return resolve(
            kind, recipe, dict(overrides) | {name: value for name, value in lowered.items() if value}
        )

    monkeypatch.setattr(Options, "resolve", classmethod(resolve_short))
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in ("warehouse", "clerk"):
        sys.modules.pop(name, None)


def run_blocks(text, cli):
    """Write each block that has a title to that file, and run each of the others. Return how many ran."""
    text = re.sub(r"\b(Qwen|HuggingFaceTB|EleutherAI)/[\w.-]+", tiny_stand_in, text)
    names = {}
    blocks = BLOCK.findall(text)
    for language, title, code in blocks:
        if title:
            Path(title).write_text(code)
        elif language == "python":
            exec(code, names)  # noqa: S102
        else:
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line)
                outcome = cli(*arguments)
                assert (program, outcome.code) == ("reroll", 0), outcome.err
    return len(blocks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "guide",
    [pytest.param(guide, id=guide.stem, marks=[needs_sandbox] * (guide.stem == "code")) for guide in GUIDES],
)
def test_a_guide_runs_from_top_to_bottom(guide, cli):
    assert run_blocks(guide.read_text(), cli) >= 3
    assert list(Path("runs").glob("*/model"))


@pytest.mark.slow
def test_the_python_in_the_readme_runs(cli):
    readme = (ROOT / "README.md").read_text()
    assert run_blocks(readme.replace("```sh", "```console"), cli) == 2
    assert len(list(Path("runs").glob("*/model"))) == 2
