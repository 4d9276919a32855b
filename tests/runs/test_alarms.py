import json

import pytest

from reroll.runs.alarms import Monitor

HEALTHY = {
    "inner_step": 0, "entropy": 0.42, "reward": 0.5, "completion_length": 100, "repetition": 0.05, "truncated": 0.1,
    "no_signal": 0.5, "kl_behavior": 25, "kl_token": 0.01,
}  # fmt: skip


def watched(changes):
    watch = Monitor()
    for update in range(1, 21):
        watch.see_update(HEALTHY | {"update": update} | (changes if update > 10 else {}))
    return watch


@pytest.mark.parametrize(
    ("changes", "alarms"),
    [
        ({"entropy": 0.2, "completion_length": 300}, []),
        ({"entropy": 0.05}, ["entropy_collapse"]),
        ({"kl_behavior": 1000}, ["runaway_drift"]),
        ({"completion_length": 200, "repetition": 0.3}, ["length_and_repetition"]),
        ({"truncated": 0.8}, ["mostly_truncated"]),
        ({"no_signal": 1.0}, ["no_signal"]),
        ({"rival_weight_median": 0.005}, ["vanishing_weights"]),
    ],
)
def test_each_alarm_is_raised_once_and_only_for_its_cause(changes, alarms):
    assert [alarm["name"] for alarm in watched(changes).alarms] == alarms


@pytest.mark.parametrize(("entropy", "alarms"), [(0.6, []), (0.15, ["entropy_collapse"])])
def test_a_base_model_that_learns_the_form_of_an_answer_has_not_collapsed(entropy, alarms):
    watch = Monitor()
    for update in range(1, 21):
        watch.see_update(HEALTHY | {"update": update, "entropy": 5.0 if update <= 10 else entropy})
    assert [alarm["name"] for alarm in watch.alarms] == alarms


def test_a_held_out_fall_must_be_beyond_noise():
    monitor = watched({"reward": 0.9})

    def see(update, score, stderr):
        figures = {"update": update, "score": score, "reward": score, "score_stderr": stderr, "problems": 100}
        return monitor.see_evaluation(figures)

    assert see(40, 0.525, 0.03) == see(60, 0.47, 0.03) == []
    (alarm,) = see(100, 0.08, 0.02)
    assert "fell from 0.525 at update 40 to 0.08" in alarm["message"]
    assert "training reward has gone from 0.5 to 0.9" in alarm["message"]
    assert (monitor.best["update"], monitor.evaluations_since_best) == (40, 2)


def test_one_task_raises_an_alarm_that_the_mean_would_hide_and_a_resumed_run_remembers_it():
    healthy_task = {f"maths/{name}": value for name, value in HEALTHY.items()}
    sick_task = {f"code/{name}": value for name, value in (HEALTHY | {"truncated": 0.9}).items()}
    monitor = Monitor()
    for update in range(1, 21):
        monitor.see_update(HEALTHY | healthy_task | sick_task | {"update": update})
        state = json.loads(json.dumps(monitor.state_dict()))
        monitor = Monitor()
        monitor.load_state_dict(state)
    (alarm,) = monitor.alarms
    assert (alarm["name"], alarm["task"], alarm["update"]) == ("mostly_truncated", "code", 10)
    assert alarm["message"].startswith("code: 90% of completions")
