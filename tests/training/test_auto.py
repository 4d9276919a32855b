"""`reuse = auto`: the budget that finds itself, and the rate that follows it."""

import shutil
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import reroll
from reroll.algorithms.auto import Auto
from reroll.algorithms.drift import Drift
from reroll.algorithms.earned_reuse import EarnedReuse
from reroll.algorithms.reuse import DriftBudget, FreshRound, ReuseState
from reroll.options.training import TrainOptions
from tests.tiers import slow
from tests.training.letters import DATA, count_a, noise, of_rounds, train


@pytest.mark.parametrize("precision", ["fp32", slow("bf16")])
def test_the_budget_grows_on_a_clear_signal_and_not_on_noise(precision):
    options = {"rounds": 9, "lr": 3e-4, "max_reuse": 8, "precision": precision}
    clear, noisy, fixed = train(**options), train(noise, **options), train(reuse="auto:0.0004", **options)
    assert of_rounds(clear, "drift_budget")[-1] > 0.05
    assert median(of_rounds(noisy, "drift_budget")) == 5e-4
    assert clear.metrics[-1]["reuse"] > 1.5 * max(run.metrics[-1]["reuse"] for run in (noisy, fixed))
    assert of_rounds(clear, "reward")[-1] > 1.3 * of_rounds(fixed, "reward")[-1]


def fresh_round(length=1.0, entropy=1.0, has_signal=True):
    return FreshRound(torch.zeros(1, 2, 2), torch.zeros(1, 2, 2), length, entropy, {}, has_signal)


@pytest.mark.parametrize(
    ("length", "entropy", "budget"),
    [(16, 2, 0.035), (16, 0.2, 0.0035), (1, 5, 0.25), (10_000, 1, 4e-4)],
)
def test_worked_budgets(length, entropy, budget):
    assert Auto(16).see_fresh_round(fresh_round(length, entropy))["drift_budget"] == pytest.approx(budget)


@pytest.mark.parametrize(
    ("allowance", "agreement", "has_signal", "budget"),
    [
        (
            0.07,
            2,
            True,
            0.0845,
        ),  # Differences of 4 give a deviation of 4.24, and this is 0.07 × exp(0.4 × 2/4.24).
        (0.07, -2, True, 0.0556),  # Differences of 4, 4 and 0 give 3.46.
        (0.07, -2, False, 0.07),
        (0.007, 0, True, 0.00881),  # It goes a tenth of the way back, in logarithms.
    ],
)
def test_worked_changes_of_the_budget(allowance, agreement, has_signal, budget):
    path = SimpleNamespace(agreement=lambda *sketches: agreement)
    rule = Auto(16, agreements=[-2, 2, -2], path=path)
    rule.allowance = allowance
    found = rule.see_fresh_round(fresh_round(has_signal=has_signal))["drift_budget"]
    assert found == pytest.approx(budget, rel=0.01)


def spend(rule, drift_of_a_pass, lr_share=1.0, replays=False, parts=1):
    meter = SimpleNamespace(drift_now=lambda: drift_of_a_pass, rounding_floor=lambda: 0.0)
    for passes in range(1, 99):
        is_replay = replays and passes % 2 == 0
        drift = Drift(1, 0, 0 if is_replay else drift_of_a_pass * (passes - 1 / parts) ** 2)
        if rule.is_spent(
            ReuseState(passes, drift, 0.0, meter, 0, parts, lr_share=lr_share, is_of_earlier_round=is_replay)
        ):
            break
    return passes


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize(("root", "passes"), [(0.2, 1), (1.4, 1), (1.6, 2), (3.4, 3), (3.6, 4), (30, 16)])
@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("rule", [Auto, EarnedReuse])
def test_it_stops_at_the_count_nearest_to_the_budget(root, passes, replays, parts, rule):
    assert spend(rule(16, budget=root**2), 1.0, replays=replays, parts=parts) == passes


@pytest.mark.parametrize(("root", "passes"), [(1.01, 2), (2.01, 3), (3.01, 4)])
def test_a_fixed_budget_holds_under_replay(root, passes):
    assert spend(DriftBudget(16, budget=root**2), 1.0, replays=True) == passes


@pytest.mark.parametrize(
    ("budget", "drift", "lr_share", "factor"),
    [
        (0.025, 1e-3, 1, 2),  # Five passes spend the budget, as they should.
        (0.025, 1e-3 / 16, 1, 4),  # The rate goes half of the way, in logarithms.
        (0.025, 1e-3 / 16, 0.25, 2),  # A schedule's decay is not undone.
        (0.001, 1e-3, 1, 2),  # A small budget gets fewer passes, and not smaller ones.
        (0.4, 1e-3, 1, 4),  # A large one gets larger passes.
        (0.025, 0, 1, 5),  # This is the limit of `lr_boost`.
        (0.025, 1, 1, 2 / 3),  # This is the most that one round may change.
        (0.025, float("nan"), 1, 2 / 3),
    ],
)
def test_worked_rates(budget, drift, lr_share, factor):
    rule = Auto(15, budget=budget, usual_budget=0.025, lr_boost=5, lr_factor=2)
    spend(rule, drift, lr_share)
    assert rule.lr_factor == pytest.approx(factor)


@pytest.fixture
def high_default_rate(monkeypatch):
    """The default rate is far too high for the tiny model, as it is for some pretrained ones."""
    monkeypatch.setattr(TrainOptions, "base_lr", 5e-4)


@pytest.mark.usefixtures("high_default_rate")
def test_with_no_setting_the_rate_settles_where_a_few_passes_spend_the_budget():
    options = {"rounds": 6}
    run, on_policy = train(**options), train(reuse=1, **options)
    default = run.info["options"]["lr"]
    assert run.metrics[0]["lr"] == default / 32
    assert of_rounds(run, "lr")[-1] < default / 2
    assert 3 <= median(line["inner_step"] + 1 for line in last_updates(run)) < 16
    assert all(line["kl_token"] < 1.5 * line["drift_budget"] for line in run.metrics)
    assert set(of_rounds(on_policy, "lr")) == {default}


def last_updates(run):
    return {line["round"]: line for line in run.metrics}.values()


@pytest.mark.parametrize(
    ("options", "ratio", "chooses"),
    [
        ({}, "token", ["reuse", "lr"]),
        ({"ratio": "sequence"}, "sequence", ["reuse", "lr"]),
        ({"algorithm": "gspo"}, "sequence-mean", ["reuse", "lr"]),
        ({"lr": 1e-4}, "sequence", ["reuse"]),
        ({"reuse": 4}, "sequence", []),
        ({"reuse": "auto:0.0004"}, "sequence", []),
    ],
)
def test_it_chooses_only_what_the_user_left_open_and_records_it(options, ratio, chooses):
    info = train(dry_run=True, **options).info
    assert (info["options"]["ratio"], info["options"]["correction"] != "none") == (ratio, True)
    assert info["auto_chooses"] == chooses


def test_the_recorded_ratio_is_the_one_that_trains():
    default, token, sequence = (
        [line["grad_norm"] for line in train(rounds=1, **options).metrics]
        for options in ({}, {"ratio": "token"}, {"ratio": "sequence"})
    )
    assert default == token != sequence


def test_the_warm_up_doubles_a_rate_that_is_too_low_up_to_the_default():
    run = train(updates=7)
    shares = [line["lr"] / run.info["options"]["lr"] for line in run.metrics]
    assert shares == [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 1]


def test_a_warm_up_that_the_user_gave_takes_the_place_of_ours():
    run = train(updates=2, warmup_updates=4)
    assert [line["lr"] / run.info["options"]["lr"] for line in run.metrics] == [1 / 4, 2 / 4]


@pytest.mark.parametrize("stop", [2, 18])
@pytest.mark.parametrize("by", ["its command", "resume"])
def test_a_run_with_no_setting_resumes_exactly_in_its_warm_up_and_after(stop, by):
    options = {"prompts_per_round": 4, "lr_boost": 100}
    whole = train(updates=24, **options)
    train(out="parts", updates=stop, **options)
    if by == "resume":
        parts = reroll.resume("parts", updates=24, reward=count_a, data=DATA)
    else:
        parts = train(out="parts", updates=24, resume=True, **options)
    assert [line["lr"] for line in parts.metrics] == [line["lr"] for line in whole.metrics]
    weights = [load_file(run.model / "model.safetensors") for run in (whole, parts)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("change", [{"lr": 1e-5}, {"reuse": 2}])
def test_a_resumed_run_may_take_the_rate_from_auto(change, caplog):
    default = train(out="run", updates=2).info["options"]["lr"]
    reroll.resume("run", updates=4, reward=count_a, data=DATA, **change)
    run = reroll.resume("run", updates=6, reward=count_a, data=DATA)
    assert {line["lr"] for line in run.metrics[2:]} == {change.get("lr", default)}
    assert run.info["options"]["ratio"] == "token"
    assert ("pass it as --lr" in caplog.text) == ("reuse" in change)


@pytest.mark.parametrize(
    ("budget", "drift", "lr_share", "factor"),
    [
        (5e-4, 5e-4 / 4, 1, 8),  # a pass should spend the least budget
        (5e-4, 5e-4 / 4, 0.5, 4),  # or what the schedule leaves of it
        (0.064, 4e-3, 1, 2),  # eight passes should spend a large one
        (5e-4, 0, 1, 10),  # the limit
        (5e-4, 1, 1, 4 / 3),  # the most that one round may change
        (5e-4, float("nan"), 1, 4 / 3),
    ],
)
def test_worked_boosts_of_a_given_rate(budget, drift, lr_share, factor):
    spend(rule := EarnedReuse(16, budget=budget, lr_boost=10, lr_factor=4), drift, lr_share)
    assert rule.lr_factor == pytest.approx(factor)


def test_only_lr_boost_moves_the_rate():
    assert set(of_rounds(train(rounds=3, lr=1e-6, max_reuse=2), "lr")) == {1e-6}
    boosted = train(rounds=4, lr=1e-6, max_reuse=2, lr_boost=20)
    assert of_rounds(boosted, "lr") == pytest.approx([1e-6, 3e-6, 9e-6, 2e-5])


def flat(completions):
    return [0] * len(completions)


@pytest.mark.parametrize("options", [{"lr_boost": 20, "replay": 2}, {"kl_coef": 0.1}])
def test_a_round_without_signal_gets_one_update_and_leaves_the_rate_as_it_is(options):
    assert of_rounds(train(flat, updates=3, lr=1e-6, **options), "lr") == [1e-6] * 3


def test_a_loss_of_ones_own_needs_no_advantages_to_be_reused():
    run = train(flat, loss=lambda inputs: -inputs.logp, updates=3, lr=1e-6)
    assert [line["inner_step"] for line in run.metrics] == [0, 1, 2]


@pytest.mark.parametrize(("change", "lr"), [({}, 9e-6), ({"lr": 5e-6}, 5e-6), ({"lr_boost": 2}, 2e-6)])
def test_a_resumed_run_takes_a_new_rate_as_it_is_given(change, lr):
    train(out="run", rounds=2, lr=1e-6, max_reuse=2, lr_boost=20)
    run = reroll.resume("run", rounds=3, reward=count_a, data=DATA, **change)
    assert of_rounds(run, "lr")[-1] == pytest.approx(lr)


@pytest.fixture
def stopped():
    shutil.copytree(Path(__file__).parent.parent / "fixtures/stopped-v1", ".", dirs_exist_ok=True)


def test_a_run_of_version_1_keeps_its_auto_through_every_resume(stopped):
    for resume in (
        lambda: reroll.train("rl.toml", out="rl", resume=True),
        lambda: reroll.train("rl.toml", out="rl", resume=True, updates=11, reuse="auto"),
        lambda: reroll.resume("rl", updates=13),
    ):
        run = resume()
        assert run.info["options"]["reuse"] == "auto:0.0004"
        assert "drift_budget" not in run.metrics[-1]
    assert {change["option"] for change in run.info["changes"]} == {"updates"}
    assert "drift_budget" in reroll.resume("rl", updates=20, reuse="auto").metrics[-1]


def test_a_study_of_version_1_keeps_its_auto_also_in_new_runs(stopped, trials_in_this_process):
    text = Path("study.toml").read_text().replace("thrice = { reuse = 3 }", "default = {}")
    for seeds, out, made, reuse in (
        ([0], "study", 1, "auto:0.0004"),
        ([0, 1], "study", 2, "auto:0.0004"),
        ([0], "new", 2, "auto"),
    ):
        Path("study.toml").write_text(text.replace("[0]", str(seeds)))
        assert reroll.study("study.toml", out=out)["made"] == made
        assert reroll.Run.open(f"{out}/runs/default_seed-{seeds[-1]}").info["options"]["reuse"] == reuse
