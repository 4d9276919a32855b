"""The one thing to try after an RL run, given what it did to the held-out scores."""

from statistics import fmean

from reroll.reports.results import Result
from reroll.reports.verdict.findings import Findings, Kind
from reroll.reports.verdict.wording import listed
from reroll.runs.held_out.changes import AVERAGE, SetChange
from reroll.runs.held_out.scores import GREEDY, SAMPLED
from reroll.runs.trend_alarms import task_names

# These are rules of thumb.
_SOLVED_ACCURACY = 0.9
_FEW_PROBLEMS = 100
_MOSTLY_FLAT = 0.7  # the share of groups whose rewards are all equal

_HARDER_PROBLEMS = "Train on harder problems, which the model gets wrong even with greedy decoding."


def next_step(run: Result, findings: Findings, standing_alarms: list[str]) -> str:
    """Return one piece of advice for the user, from how an RL run changed its held-out scores.

    `standing_alarms` names the run's alarms that later held-out scores have not shown to be harmless.
    """
    lead = findings.lead
    if findings.falls:
        return _after_a_fall(run, findings)
    if standing_alarms:
        return (
            f"Follow the advice of the alarm {standing_alarms[0]}, which the held-out score has not answered."
        )
    if run.info["status"] == "running":
        return "Let the run finish."
    if lead.kind in (Kind.ONLY_SHARPENED, Kind.MOSTLY_SHARPENED):
        return _after_sharpening(lead.change)
    if all(_is_solved(finding.change) for finding in findings.sets):
        return f"There is little left to gain here. {_HARDER_PROBLEMS}"
    if lead.kind is Kind.ROSE_WHEN_SAMPLED:
        return "Run `reroll eval` on more problems, for this model and the starting one, and compare the greedy scores."
    if lead.kind is Kind.UNCLEAR:
        return _after_no_change(run, lead.change)
    return _after_a_gain(run, findings)


def _after_a_fall(run: Result, findings: Findings) -> str:
    """Advise on a run in which a held-out score fell.

    If no other set rose, the run went wrong as a whole. If one did, the model traded one skill for another, and the
    advice depends on whether the set that fell was trained on.
    """
    fallen = [fall.name for fall in findings.falls]
    others = [finding.change for finding in findings.sets if finding.change.name not in fallen]
    if AVERAGE in fallen or not any(change.rose for change in others):
        if run.has_only_a_teacher:
            return "Train again with a lower lr."
        return "Train again with a lower lr or a higher kl_coef, after a look in samples.jsonl for a gamed reward."

    trained = _trained_names(run)
    untrained = [name for name in fallen if name not in trained]
    if untrained:
        return (
            f"Add rows like those of {listed(untrained)} to the training data, so that they are not forgotten. "
            "Or stay nearer to the starting model, with a higher kl_coef or a lower lr."
        )
    return (
        f"Give {listed(fallen)} more weight, and check in samples.jsonl that the tasks' rewards do not pull "
        "against each other."
    )


def _trained_names(run: Result) -> set[str]:
    """Return the names of the tasks, or of the sources in a mixture of data, that a run has trained on."""
    names = {name for name, task in run.info.get("tasks", {}).items() if task["weight"] > 0}
    for metrics in run.rounds:
        names.update(task_names(metrics))
    return names


def _after_sharpening(change: SetChange) -> str:
    """Advise on a run whose sampled score rose while its greedy score gained little."""
    if _is_solved(change):
        return _HARDER_PROBLEMS
    return (
        "If you will sample from the model, keep it. For better greedy answers, train for longer, raise group_size "
        "so that more good answers are found, or start from SFT."
    )


def _after_no_change(run: Result, change: SetChange) -> str:
    """Advise on a run whose held-out score did not clearly change, by naming the likeliest cause."""
    # `no_signal` is the share of a round's groups whose rewards were all equal.
    flat_shares = [line["no_signal"] for line in run.rounds if line.get("no_signal") is not None]
    if flat_shares and fmean(flat_shares) > _MOSTLY_FLAT:
        return (
            f"In {fmean(flat_shares):.0%} of the groups all rewards were equal, and those teach nothing. "
            "`reroll eval` on the training rows, with --samples 8, says why."
        )
    problems = min(score.problems for score in change.by_decoding.values())
    # Giving `lr` would end auto's choice of the rate, while `lr_boost` only lifts its limit.
    rate = "lr_boost" if "lr" in run.info.get("auto_chooses", []) else "lr"
    advice = f"Train for longer, as with `reroll resume RUN --rounds {3 * len(run.rounds)}`, or raise {rate}."
    if problems < _FEW_PROBLEMS:
        return f"{advice} In a new run, hold out more problems: {problems} can show only a large change."
    return advice


def _after_a_gain(run: Result, findings: Findings) -> str:
    """Advise on a run that worked: go on if its last evaluation was its best, and else take the best model."""
    best = run.info.get("best")
    if not best or best["update"] == 0:
        # The best model is chosen by the mean sampled score, which need not rise when a greedy score does.
        return "Take the last model, and train for longer with `reroll resume` to see whether the gain holds."
    if best["update"] == findings.update:
        return "The last evaluation was the best, so train for longer with `reroll resume`."
    return "The score has stopped rising, so take the best model: `reroll export RUN --checkpoint best --out DIR`."


def _is_solved(change: SetChange) -> bool:
    """Whether a set's accuracy ended near 1: the greedy accuracy, or the sampled one if there is no other."""
    if change.measure != "accuracy":
        return False
    score = change.by_decoding.get(GREEDY) or change.by_decoding[SAMPLED]
    return score.after >= _SOLVED_ACCURACY
