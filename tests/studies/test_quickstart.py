"""`reroll quickstart` writes a task that can be edited, trains on it, and shows answers from before and after."""

from pathlib import Path

import pytest

import reroll
from reroll.studies.quickstart import run as quickstart
from reroll.studies.quickstart.questions import questions
from reroll.studies.quickstart.reward import short
from tests.rollouts.scripted import model_for, words_for


@pytest.fixture
def model(monkeypatch):
    brief = {"rounds": 1, "prompts_per_round": 1, "holdout": 2, "max_new_tokens": 2}
    monkeypatch.setattr(quickstart, "TRAINING", quickstart.TRAINING | brief)
    return model_for(words_for("smollm2"))


def test_each_question_is_about_another_thing():
    rows = questions(seed=0)
    assert len({row["thing"] for row in rows}) == len(rows) > 100
    assert all(f" {row['thing']}?" in row["prompt"] for row in rows)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("A kite is a toy that flies in the wind.", 1),
        ("A kite is a toy that flies in the wind" + " and rain" * 5 + ".", 0.5),
        ("A kite is a toy that flies in", 0),
        ("It is a toy that flies.", 0),
        ("A kite is a kite.", 0),
        ("A kite.", 0),
    ],
)
def test_the_reward_wants_a_short_whole_sentence_about_the_thing(reply, reward):
    assert short([reply], ["kite"]) == [reward]


def test_it_ends_with_answers_and_leaves_a_task_that_trains_again(model, cli):
    shown = cli("quickstart", model=model).out
    assert shown.count("\n  before  ") == shown.count("\n  after   ") == 2
    assert "Full reward on 2 held-out questions: 0% before" in shown

    reward_file = Path("runs/quickstart/reward.py")
    reward_file.write_text(reward_file.read_text().replace("return 0.0", "return 1.0"))
    assert reroll.train("runs/quickstart/recipe.toml").metrics[0]["reward"] == 1


def test_it_replaces_nothing_unasked(model):
    first = reroll.quickstart(model=model)
    with pytest.raises(reroll.InputError, match="already holds a quickstart"):
        reroll.quickstart(model=model)
    assert reroll.quickstart(model=model, resume=True)["answers"] == first["answers"]
    assert reroll.quickstart(model=model, overwrite=True, seed=1)["answers"] != first["answers"]

    Path("mine").mkdir()
    Path("mine/recipe.toml").write_text("rounds = 3")
    with pytest.raises(reroll.InputError, match="holds other files"):
        reroll.quickstart(model=model, out="mine", overwrite=True)
