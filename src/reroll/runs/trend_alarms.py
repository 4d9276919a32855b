"""Alarms that set a run's latest rounds against its first ones, for the whole run and for each of its tasks."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

Summary = dict[str, float]  # some metrics of one round

WINDOW = 5  # rounds: the first ones are the baseline, and the latest are compared with it
TASK_WINDOW = 10  # A task has only some of each round's groups, so its figures are noisier.
ENTROPY_LEFT = 0.2  # The reuse paper's collapse left 0.12 of the entropy.
# Entropy above this is mostly doubt about an answer's form, which learning should remove. It does not count as a peak.
MOST_PEAK_ENTROPY = 1.0
MIN_TOOL_CALLS = 0.05  # an episode, at the start
TOOL_CALLS_LEFT = 0.2  # as a share of those at the start
MAX_TRUNCATED = 0.5
MAX_NO_SIGNAL = 0.9

# Checkpoints hold these metrics, so a resumed run may lack one that is added later.
_TASK_METRICS = ("reward", "completion_length", "repetition", "truncated", "no_signal")
_RUN_METRICS = ("entropy", *_TASK_METRICS)


@dataclass
class Trend:
    """The first rounds and the latest rounds of a run, or of one task."""

    first: list[Summary] = field(default_factory=list)
    latest: list[Summary] = field(default_factory=list)

    def add(self, summary: Summary, window: int) -> None:
        """Add one round's metrics, keeping only the first `window` rounds and the latest `window` rounds."""
        self.first = [*self.first, summary][:window]
        self.latest = [*self.latest, summary][-window:]

    def at_first(self, metric: str) -> float:
        """Return a metric's mean over the first rounds."""
        return fmean(summary.get(metric, 0) for summary in self.first)

    def now(self, metric: str) -> float:
        """Return a metric's mean over the latest rounds."""
        return fmean(summary.get(metric, 0) for summary in self.latest)


@dataclass
class Trends:
    """The trend of a whole run, and that of each named task or source."""

    of_run: Trend = field(default_factory=Trend)
    by_task: dict[str, Trend] = field(default_factory=dict)

    def see_round(self, metrics: dict[str, Any]) -> None:
        """Add the metrics of a new batch of rollouts to the run's trend, and to that of each task that has them all."""
        summary = _summary(metrics, prefix="", names=_RUN_METRICS)
        if summary:
            self.of_run.add(summary, WINDOW)
        for task in task_names(metrics):
            summary = _summary(metrics, f"{task}/", _TASK_METRICS)
            if summary:
                self.by_task.setdefault(task, Trend()).add(summary, TASK_WINDOW)

    def alarms_of_run(self) -> dict[str, str]:
        """Return the message of each alarm that the whole run's trend calls for, by the alarm's name."""
        if len(self.of_run.latest) < WINDOW:
            return {}
        return _about_entropy(self.of_run) | _about_completions(self.of_run)

    def alarms_by_task(self) -> dict[str, dict[str, str]]:
        """Return, for each task, the message of each alarm that its own metrics raise, by the alarm's name.

        An alarm that every task raises is left out, since it is reported for the whole run.
        """
        found = {}
        for task, trend in self.by_task.items():
            found[task] = _about_completions(trend) if len(trend.latest) == TASK_WINDOW else {}

        by_task = {}
        for task, messages in found.items():
            shared = [name for name in messages if all(name in others for others in found.values())]
            by_task[task] = {name: message for name, message in messages.items() if name not in shared}
        return by_task


def task_names(metrics: dict[str, Any]) -> list[str]:
    """Return the names of the tasks, or else data sources, that have metrics of their own.

    Each of those logs `NAME/no_signal`. A source within a task, which is named `TASK/SOURCE`, is left out.
    """
    names = [key.removesuffix("/no_signal") for key in metrics if key.endswith("/no_signal")]
    return [name for name in names if "/" not in name or name.partition("/")[0] not in names]


def _summary(metrics: dict[str, Any], prefix: str, names: tuple[str, ...]) -> Summary | None:
    """Return the metric `prefix + name` under each of `names`, and `tool_calls` if it was logged.

    Return None if any of `names` is missing or not finite, so that such a round stays out of the averages.
    """
    summary = {}
    for name in names:
        value = metrics.get(prefix + name)
        if value is None or not math.isfinite(value):
            return None
        summary[name] = value
    if f"{prefix}tool_calls" in metrics:
        summary["tool_calls"] = metrics[f"{prefix}tool_calls"]
    return summary


def _about_entropy(trend: Trend) -> dict[str, str]:
    """Return the alarm `entropy_collapse` if little is left of the entropy's early peak."""
    peak = max(summary["entropy"] for summary in trend.first)
    entropy = trend.now("entropy")
    if entropy >= ENTROPY_LEFT * min(peak, MOST_PEAK_ENTROPY):
        return {}
    message = (
        f"Entropy fell from {peak:.3g} to {entropy:.3g}: the model has all but stopped exploring. "
        "Unless the held-out score is still good, lower lr, or raise entropy_coef or kl_coef."
    )
    return {"entropy_collapse": message}


def _about_completions(trend: Trend) -> dict[str, str]:
    """Return the alarms for completions that repeat, are cut off, stop calling tools, or all score the same."""
    found = _about_repetition(trend)
    if trend.now("truncated") > MAX_TRUNCATED:
        found["mostly_truncated"] = (
            f"{trend.now('truncated'):.0%} of completions reach max_new_tokens, so the reward sees unfinished text. "
            "Raise max_new_tokens, set a stop text, or teach the model to end with SFT."
        )

    early_calls = trend.at_first("tool_calls")
    late_calls = trend.now("tool_calls")
    if early_calls >= MIN_TOOL_CALLS and late_calls < TOOL_CALLS_LEFT * early_calls:
        found["no_tool_calls"] = (
            f"Tool calls fell from {early_calls:.2g} to {late_calls:.2g} an episode: the policy has stopped using "
            "its tools. Read samples.jsonl: failing calls, or a small max_new_tokens, can make a guess pay better."
        )

    if trend.now("no_signal") > MAX_NO_SIGNAL:
        found["no_signal"] = (
            f"In {trend.now('no_signal'):.0%} of groups every completion has the same reward, and those teach "
            "nothing. The task is too hard or too easy: start from SFT, raise group_size, "
            "or set curriculum or refill."
        )
    return found


def _about_repetition(trend: Trend) -> dict[str, str]:
    """Return the alarm `length_and_repetition` if repetition has risen a lot, or a little as completions grew."""
    early_length = trend.at_first("completion_length")
    late_length = trend.now("completion_length")
    is_longer = late_length > 1.25 * early_length
    allowed_rise = 0.1 if is_longer else 0.3
    if trend.now("repetition") <= trend.at_first("repetition") + allowed_rise:
        return {}

    message = f"Repetition went from {trend.at_first('repetition'):.0%} to {trend.now('repetition'):.0%}"
    if is_longer:
        message += f", and completions from {early_length:.0f} to {late_length:.0f} tokens"
    message += ": the reward may pay for padding. Read samples.jsonl; raise kl_coef, or try --advantage gprs."
    return {"length_and_repetition": message}
