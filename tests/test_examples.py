"""The examples, and the code in the manual, run."""

import re
import runpy
from pathlib import Path

import pytest

import reroll
from tests import tiny
from tests.rollouts.scripted import model_for, recite, spelt, words_for

ROOT = Path(__file__).parents[1]
NEED_MORE = ("fuzz.py", "capitals.py", "episode.py")  # These import atheris or verifiers, which no extra has.
PROGRAMS = [
    str(file.relative_to(ROOT))
    for folder in ("benchmarks", "docs", "examples", "recipes")
    for file in sorted((ROOT / folder).rglob("*.py"))
    if not file.name.startswith("__") and file.name not in NEED_MORE
]


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_finds_all_that_it_imports(program, monkeypatch):
    file = ROOT / program
    monkeypatch.syspath_prepend(file.parent)
    names = runpy.run_path(str(file))
    assert any(callable(value) for value in names.values())


def test_the_hooks_in_the_manual(tiny_model):
    job = {"model": tiny_model, "data": ["a"], "eval_data": ["b"], "updates": 2, "max_new_tokens": 3}
    names = {
        "reroll": reroll,
        "job": job | {"reward": lambda completion_ids: [-sum(ids) for ids in completion_ids]},
    }
    exec(  # noqa: S102
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)),
        names,
    )
    assert [row["grad_norm"] > 0 for row in names["run"].metrics] == [True, True]


def test_the_agent_in_the_manual(monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)
    rows = [{"question": "Anything?", "answer": "Yes."}]
    recite(monkeypatch, [spelt(words_for("qwen3"), "Yes.<|im_end|>")])
    job = {"model": model_for(words_for("qwen3")), "data": rows, "prompts_per_round": 1, "group_size": 2}
    names = {"job": job | {"updates": 1, "max_new_tokens": 8}}
    exec(code, names)  # noqa: S102
    assert names["run"].metrics[0]["reward"] == 1


def test_the_agent_of_two_contexts_runs(capsys):
    main = runpy.run_path(str(ROOT / "examples/plan_then_answer.py"))["main"]
    main(model=model_for(words_for("smollm2")), updates=1, held_out=2)
    assert "0% before, and 0% after" in capsys.readouterr().out
    (metrics,) = reroll.Run.open(next(Path("runs").iterdir())).metrics
    assert (metrics["turns"], metrics["forks"], metrics["episode_failures"]) == (2, 1, 0)


def games_won(capsys, *arguments):
    """The percentages of games that the guessing example wins at first, and at the end."""
    runpy.run_path(str(ROOT / "examples/guessing.py"))["main"](*arguments)
    scores = re.search(r"Games won: (\d+)% at first, and (\d+)% at the end", capsys.readouterr().out)
    return int(scores[1]), int(scores[2])


def test_the_guessing_game_runs(capsys):
    before, after = games_won(capsys, 2)
    assert 10 <= before < 100
    assert 10 <= after < 100


@pytest.mark.slow
def test_the_guessing_game_is_learnt(capsys):
    before, after = games_won(capsys)
    # Three guesses that ignore the hints win at most 3 games in 7.
    assert before < 43
    assert after > 55


@pytest.mark.slow
def test_a_loop_of_your_own_raises_its_reward():
    rewards = runpy.run_path(str(ROOT / "examples/own_loop.py"))["main"]()
    assert rewards[-1] > rewards[0] + 0.2


@pytest.mark.slow
def test_the_reasoning_gym_task():
    example = runpy.run_path(str(ROOT / "examples/reasoning_gym_task.py"))
    entry = example["problem"](3)["entry"]
    assert example["correct"]([f"It is {entry['answer']}.", "No idea."], [entry] * 2) == [1, 0]
    example["main"](tiny.save("model"), "1")
    assert reroll.Run.open(next(Path("runs").iterdir())).status == "finished"


@pytest.mark.slow
def test_the_notebook_runs_from_top_to_bottom():
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(ROOT / "examples/first_run.ipynb", 4))
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    before, after = map(float, re.search(r"went from (\S+) to (\S+)\.\n", printed).groups())
    assert after > before + 0.2
    assert "Nothing was written" in printed
    assert Path("runs/notebook/exported/README.md").exists()
