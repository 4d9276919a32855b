"""Results for a person to read. Nothing from a model or a file is taken as markup or as a control code."""

import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from reroll.reports.tables import Table as Figures
from reroll.runs.advice import about_dry_run
from reroll.runs.folder import Run
from reroll.terminal import printable
from reroll.transcripts import transcript

Result = dict[str, Any]

_GROUP_KINDS = ("all_wrong", "all_low", "all_same", "mixed", "all_right", "all_high")
_WIDTH_OF_A_FILE = 200  # in columns, for output that goes to no terminal
_SHOWN_REWARDS = 20
_SHOWN_ANSWERS = 5


def summarise_run(run: Run) -> Result:
    """Return what a training command prints: run.json, the last update and evaluation, and the verdict."""
    summary = {"out": str(run.path), **run.info}
    if run.status == "dry-run":
        return summary

    # The verdict needs SciPy, which would slow the start of every other command.
    from reroll.reports.results import Result as RunResult
    from reroll.reports.verdict.verdict import verdict_of

    verdict = verdict_of(RunResult(run.path, arm=run.path.name), best_folder=f"{run.path}/best")
    evaluations = run.evaluations
    return summary | {
        "model": str(run.model),
        "last_update": run.metrics[-1],
        "held_out": evaluations[-1] if evaluations else None,
        "verdict": asdict(verdict) if verdict else None,
    }


def show(command: str, result: Result) -> None:
    """Print a command's result. All the training commands share one view."""
    view = _VIEWS.get(command, _run)
    view(result)


def _line(text: str = "") -> None:
    print(printable(text))


def _number(value: Any) -> str:
    """Write a float with three decimals, a whole number with commas, None as a dash, and anything else as it is."""
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)


def _table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print a table. Its first column is aligned to the left, and the others to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        justify: JustifyMethod = "left" if index == 0 else "right"
        table.add_column(Text(printable(name)), justify=justify, overflow="fold")
    for row in rows:
        cells = [Text(printable(_number(cell))) for cell in row]
        table.add_row(*cells)

    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    console.print(table)


def _with_interval(value: float | None, interval: list[float] | None) -> str:
    """Write a value, followed by its interval in brackets if it has one."""
    if not interval:
        return _number(value)
    low, high = interval
    return f"{_number(value)} ({low:.3f}–{high:.3f})"


def _dropped(result: Result) -> None:
    """Print how many rows were dropped, for each reason."""
    for reason, count in result["dropped"].items():
        _line(f"Dropped {count:,}: {reason}.")


def _run(result: Result) -> None:
    """Print the end of a training command: where its files are, and then its verdict."""
    if result["status"] == "dry-run":
        if result["options"]["quiet"]:  # Otherwise the run itself has printed this.
            _line(about_dry_run(result))
        return
    early = ", stopping early" if result.get("stopped_early") else ""
    _line(f"Made {result['updates']:,} updates{early}. The model is in {result['model']}")
    _line(f"The report is in {result['out']}/report.html")
    if result["held_out"]:
        _last_evaluation(result["held_out"])
    if result["verdict"]:
        _verdict(result["verdict"])


def _last_evaluation(figures: Result) -> None:
    """Print the main figures of a run's last evaluation, unless they are means over sets, which could hide a fall."""
    has_named_sets = any(key.endswith("/score_stderr") for key in figures)
    has_only_a_teacher = "reward/none" in figures
    if has_named_sets or has_only_a_teacher:
        return
    # Under a graded reward, pass@k counts only perfect answers, and would read as a failure beside the verdict.
    is_graded = "pass@1" in figures and figures.get("score") != figures["pass@1"]
    if is_graded and "greedy" in figures:
        return
    names = [key for key in figures if re.fullmatch(r"pass@\d+|reward|loss|accuracy", key)]
    shown = ", ".join(f"{name} {_number(figures[name])}" for name in names)
    _line(f"Held out: {shown}.")


def _verdict(verdict: Result) -> None:
    """Print a run's verdict: what happened, each held-out score, the alarms, and what to try next."""
    _line(f"\n{verdict['headline']} {verdict['evidence']}".rstrip())
    if verdict["scores"]:
        _line()
        _table(["held out", "before", "after", "change", ""], _rows_under_sets(verdict["scores"]))
        _line()

    for note in verdict["notes"]:
        _line(note)
    for alarm in verdict["alarms"]:
        if alarm["answer"]:
            _line(f"Answered: {alarm['name']}, at update {alarm['update']}. {alarm['answer']}")
        else:
            _line(f"Alarm at update {alarm['update']}: {alarm['message']} ({alarm['name']})")
    if verdict["next_step"]:
        _line(f"Next: {verdict['next_step']}")


def _rows_under_sets(scores: list[Result]) -> list[list[str]]:
    """Turn held-out scores into table rows. A named set gets a heading row, with its scores indented below it."""
    rows = []
    for name, scores_of_set in groupby(scores, key=lambda score: score["set"]):
        indent = "  " if name else ""
        if name:
            rows.append([name])
        for score in scores_of_set:
            rows.append(
                [indent + score["score"], score["before"], score["after"], score["change"], score["reading"]]
            )
    return rows


def _evaluation(result: Result) -> None:
    """Print the result of `eval`: the scores, any breakdown, and whether each data set can teach."""
    benchmarks = result.get("benchmarks") or {"all": result}
    has_several = len(benchmarks) > 1
    _score_table("data", benchmarks | {"mean": result} if has_several else benchmarks)
    for name, figures in benchmarks.items():
        if "by" in figures:
            _line()
            _score_table(name if has_several else "", figures["by"])
    _line(
        f"\nAll but `greedy` is sampled at temperature {result['temperature']:g}. Brackets hold 95% intervals."
    )
    # Only an accuracy has an interval.
    if any("greedy" in figures and "greedy_interval" not in figures for figures in benchmarks.values()):
        _line("Without a verifier, `greedy` is a mean reward.")

    for name, figures in benchmarks.items():
        _line(f"\n{name}:" if has_several else "")
        _teaching(figures)
    _line(f"\nThe completions are in {result['out']}/completions.jsonl")


def _score_table(label: str, results: dict[str, Result]) -> None:
    """Print a row for each named result, with its pass@k, its greedy score, its reward and its lengths."""
    names = dict.fromkeys(name for figures in results.values() for name in figures)
    scores = [name for name in names if re.fullmatch(r"pass@\d+", name)]
    if "greedy" in names:
        scores.append("greedy")

    rows = []
    for name, figures in results.items():
        cells = [_with_interval(figures.get(score), figures.get(f"{score}_interval")) for score in scores]
        others = [figures.get(key) for key in ("reward", "completion_length", "truncated")]
        rows.append([name, figures.get("problems"), *cells, *others])
    _table([label, "problems", *scores, "reward", "tokens", "truncated"], rows)


def _teaching(figures: Result) -> None:
    """Print how many prompts' groups of samples were all wrong, mixed or all right, and the advice that follows."""
    shares = [f"{figures[kind]:.0%} {kind.replace('_', ' ')}" for kind in _GROUP_KINDS if kind in figures]
    if shares:
        _line(f"Groups: {', '.join(shares)}.")
    conclusion, *remedies = figures["advice"]
    _line(conclusion)
    for remedy in remedies:
        _line(f"- {remedy}")


def _comparison(result: Result) -> None:
    """Print the result of `compare`: the win rate, its counts, and how long each side's completions were."""
    win_rate = _with_interval(result["win_rate"], result["interval"])
    _line(f"Win rate {win_rate}, with its 95% interval, on {result['prompts']:,} prompts.")
    _line(
        f"{result['wins']} wins, {result['losses']} losses, {result['ties']} ties and {result['invalid']} invalid. "
        f"The two orders agree on {result['consistency']:.0%}.\n"
    )
    rows = []
    for side in ("model", "baseline"):
        figures = result[side]
        rows.append([side, figures["completion_length"], figures["repetition"], figures["truncated"]])
    _table(["", "tokens", "repetition", "truncated"], rows)
    _line(f"\nEach pair and its verdicts are in {result['out']}/comparisons.jsonl")


def _scores(result: Result) -> None:
    """Print the result of `score`: the mean reward, and the first rows' rewards."""
    correct = f", {result['correct']:,} correct" if "correct" in result else ""
    counts = f"{result['rows']:,} rows{correct}, {result['unscored']:,} unscored"
    _line(f"Mean reward {_number(result['mean'])} on {counts}.")
    first_rewards = ", ".join(_number(reward) for reward in result["rewards"][:_SHOWN_REWARDS])
    more = " … (--json gives all)" if result["rows"] > _SHOWN_REWARDS else ""
    _line(f"Rewards: {first_rewards}{more}")


def _inspection(result: Result) -> None:
    """Print the result of `inspect`: how the data is read, and each part of its first example."""
    form = "chats" if result["chat"] else "plain text"
    _line(f"{result['data']}: {result['format']}, in the {result['layout']} layout, as {form}.")
    _line(f"{result['rows']:,} rows, {result['kept']:,} kept, with {result['problems']:,} distinct problems.")
    _dropped(result)
    _line(f"Columns: {', '.join(result['columns'])}.")
    for part, value in result["example"].items():
        source = f" (from {result['uses'][part]})" if part in result["uses"] else ""
        _line(f"\nFirst {part}{source}:")
        text = str(value) if part == "answer" else transcript(value)
        for line in text.split("\n"):
            _line(f"  {line}")


def _parts(result: Result) -> None:
    """Print the result of `split`: each part's size and file."""
    rows = [[name, part["rows"], part["problems"], part["file"]] for name, part in result["parts"].items()]
    _table(["part", "rows", "problems", "file"], rows)
    _dropped(result)


def _demo(result: Result) -> None:
    """Print the result of `demo`: pass@k after each stage, and some problems that the final model solved."""
    passes = [name for name in result if name.startswith("pass@")]
    rows = []
    for stage in result["pass@1"]:
        scores = [result[name][stage] for name in passes]
        rows.append([stage.upper(), *scores])
    _line(f"\nOn {result['problems']} held-out problems, with {result['samples']} samples each:\n")
    _table(["after", *passes], rows)

    _line("\nSome that the final model solved:")
    for solved in result["solved"]:
        numbers = ", ".join(str(number) for number in solved["nums"])
        _line(f"  {solved['target']} from {numbers}:  {solved['answer']}")
    _line(
        f"\nRL made {result['updates']} updates on {result['rounds']} rounds. The report is in {result['report']}"
    )


def _quickstart(result: Result) -> None:
    """Print the result of `quickstart`: held-out answers from before and after, the score, and what to do next."""
    for answers in result["answers"][:_SHOWN_ANSWERS]:
        _line(f"\n{transcript(answers['prompt'])}")
        for moment in ("before", "after"):
            text = " ".join(answers[moment]["text"].split())
            _line(f"  {moment:<7} {text}")

    before = result["greedy"]["before"]
    after = result["greedy"]["after"]
    _line(
        f"\nFull reward on {result['problems']} held-out questions: {before:.0%} before, and {after:.0%} after."
    )
    _line(f"The report is in {result['run']}/report.html")
    _line(f"Talk to it:  reroll chat {result['run']} --compare")
    _line(f"Edit its data or reward in {result['out']}, and then:  reroll train {result['out']}/recipe.toml")


def _report(result: Result) -> None:
    """Print the result of `report` or `study`: a row for each arm, and any run that failed."""
    if result.get("status") == "dry-run":
        for folder in result["runs"]:
            _line(folder)
        _line("\nThe study is in order. Nothing was written.")
        return
    header, rows = Figures("", result["arms"]).cells()
    _table(header, rows)
    for folder, error in result.get("failed", {}).items():
        _line(f"Failed: {folder}: {error}")
    _line(f"The report is in {result['report']}")


def _diagnosis(result: Result) -> None:
    """Print the result of `doctor`: the machine, each tuned part's check and speed, and how a tiny run went."""
    for name, value in result["machine"].items():
        _line(f"{name}: {value}")
    _line()

    rows = []
    for part in result["parts"]:
        gain = f"{part['gain']:.2f}x" if part["gain"] else None
        rows.append([part["name"], part["check"], part["tokens_per_second"], gain])
    _table(["part", "check", "tokens a second", "gain"], rows)
    _line("\nEach speed is with the parts above it that are on, and each gain is over the line before.")
    for part, reason in result["notes"].items():
        _line(f"{part}: {reason}.")

    run = result["training"]
    if run:
        _line(
            f"A tiny model's reward went from {run['first_reward']:.2f} to {run['last_reward']:.2f} in "
            f"{run['updates']} updates and {run['seconds']:.0f} s, with a sampler_gap of at most "
            f"{run['sampler_gap']:.1g}."
        )
    if result["failed"]:
        _line(f"Failed: {', '.join(result['failed'])}.")
    else:
        _line("Nothing failed.")


def _export(result: Result) -> None:
    _line(f"The model of update {result['update']} is in {result['url'] or result['out']}")


_VIEWS: dict[str, Callable[[Result], None]] = {
    "eval": _evaluation,
    "chat": lambda result: None,
    "export": _export,
    "compare": _comparison,
    "score": _scores,
    "inspect": _inspection,
    "split": _parts,
    "demo": _demo,
    "quickstart": _quickstart,
    "doctor": _diagnosis,
    "study": _report,
    "report": _report,
    "serve-command": lambda result: _line(result["command"]),
    "countdown": lambda result: _line(f"Wrote {result['rows']:,} problems to {result['file']}"),
}
