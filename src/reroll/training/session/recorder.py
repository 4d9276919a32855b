"""Where a run's figures go: its logs, the alarms, the trackers and the terminal. Only the main rank writes."""

from collections.abc import Sequence
from typing import Any

from reroll.reports.verdict.findings import Findings
from reroll.reports.verdict.wording import headline
from reroll.runs.alarms import Monitor
from reroll.runs.display import Display
from reroll.runs.folder import RunWriter
from reroll.runs.held_out.scores import Evaluation
from reroll.runs.progress import Progress
from reroll.runs.trackers import Trackers
from reroll.terminal import log


class Recorder:
    """Hands each update's and each evaluation's figures to all that want them."""

    def __init__(self, writer: RunWriter, monitor: Monitor, trackers: Trackers, display: Display) -> None:
        self._writer = writer
        self._monitor = monitor
        self._trackers = trackers
        self._display = display

    def update(self, metrics: dict[str, Any], samples: Sequence[dict[str, Any]]) -> None:
        """Write an update's figures and samples to the logs and the trackers, and check them for alarms."""
        self._writer.append("metrics.jsonl", [metrics])
        self._writer.append("samples.jsonl", samples)
        self._announce(self._monitor.see_update(metrics))
        self._trackers.log(metrics)
        self._trackers.log_samples(metrics["update"], samples)

    def show(self, metrics: dict[str, Any], samples: Sequence[dict[str, Any]], progress: Progress) -> None:
        """Move the progress display on by one update."""
        self._display.watch(metrics, samples)
        total = f"/{progress.max_updates}" if progress.max_updates else ""
        position = f"update {progress.updates}{total}"
        if "round" in metrics:
            total_rounds = f"/{progress.max_rounds}" if progress.max_rounds else ""
            position = f"round {metrics['round']}{total_rounds}  {position}"
        self._display.advance(progress.fraction(), position, metrics)

    def evaluation(self, figures: dict[str, Any], answers: dict[str, Any] | None, is_final: bool) -> None:
        """Log an evaluation, check it for alarms and for a new best, and show each set's main figures."""
        self._writer.append("evaluations.jsonl", [figures])
        self._trackers.log(figures, prefix="held_out/")
        alarms = self._monitor.see_evaluation(figures, answers, is_final)
        self._writer.update_info(best=self._monitor.best)
        for line in _describe_evaluation(figures, self._monitor.evaluations[-1]):
            self._display.say(line)
        self._announce(alarms)

    def conclude(self) -> None:
        """Print one line that says how an RL run changed the held-out scores. Other kinds of run print nothing."""
        is_rl = self._writer.info.get("command") == "train"
        findings = Findings.of(self._monitor.evaluations) if is_rl else None
        if findings:
            self._display.say(headline(findings))

    def _announce(self, alarms: list[dict[str, Any]]) -> None:
        """Warn the user of each new alarm, and note them in run.json."""
        for alarm in alarms:
            log.warning("Alarm at update %d: %s (%s)", alarm["update"], alarm["message"], alarm["name"])
        if alarms:
            self._writer.update_info(alarms=self._monitor.alarms)


def _describe_evaluation(figures: dict[str, Any], evaluation: Evaluation) -> list[str]:
    """Return a line for each held-out set with its greedy and sampled scores, or one for a supervised stage."""
    start = f"held out, at update {evaluation.update}:"
    if "loss" in figures:
        shown = [f"{name} {figures[name]:.3g}" for name in ("loss", "accuracy") if name in figures]
        return [f"{start} {'  '.join(shown)}"]

    lines = []
    for name, scores in evaluation.sets.items():
        subject = f"{name} {scores.measure}".strip()
        shown = [f"{score.mean:.3g} {decoding}" for decoding, score in scores.by_decoding.items()]
        lines.append(f"{start} {subject} {', '.join(shown) or 'is missing'}")
    return lines
