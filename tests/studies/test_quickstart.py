"""`reroll quickstart` writes a task that can be edited, trains on it, and shows answers from before and after."""

import re
from pathlib import Path

import pytest

import reroll
from reroll.studies.quickstart import run as quickstart
from reroll.studies.quickstart.questions import questions
from reroll.studies.quickstart.reward import correct
from tests.rollouts.scripted import model_for, words_for


@pytest.fixture
def model(monkeypatch):
    short = {"rounds": 1, "prompts_per_round": 1, "holdout": 2, "max_new_tokens": 2}
    monkeypatch.setattr(quickstart, "TRAINING", quickstart.TRAINING | short)
    return model_for(words_for("smollm2"))


def test_each_question_is_answered_by_one_of_its_facts():
    for row in questions(200, seed=0):
        facts = dict(re.findall(r"(\w+) lives in (\w+)\.", row["prompt"]))
        (asked,) = re.findall(r"Where does (\w+) live", row["prompt"])
        assert (facts[asked], list(facts.values())) == (row["answer"], row["cities"])


def test_the_reward_wants_the_right_city_and_no_other():
    replies = ["Ann lives in Lima, Peru.", "Lima", "Lima or Oslo", "Oslo", ""]
    assert correct(replies, [["Oslo", "Lima", "Rome"]] * 5, ["Lima"] * 5) == [1, 1, 0, 0, 0]


def test_it_ends_with_answers_and_leaves_a_task_that_trains_again(model, cli):
    shown = cli("quickstart", model=model).out
    assert shown.count("  before  wrong") == shown.count("  after   wrong") == 2
    assert "On 2 held-out questions, it had 0% right before" in shown

    reward_file = Path("runs/quickstart/reward.py")
    reward_file.write_text(reward_file.read_text().replace("named == [right]", "True"))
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
