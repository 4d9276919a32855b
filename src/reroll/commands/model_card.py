"""The model card of an export: its method, its data and its scores. It holds no path of the machine that trained it."""

import html
import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from huggingface_hub import ModelCardData

from reroll.commands.card_usage import usage_section
from reroll.options.facts import Fact
from reroll.options.listing import by_topic
from reroll.reports.verdict import wording
from reroll.reports.verdict.answered import answer_to
from reroll.reports.verdict.findings import Findings
from reroll.runs.advice import about_new_reward, about_rate
from reroll.runs.folder import Run
from reroll.runs.held_out.scores import Evaluation, read_evaluations
from reroll.runs.migrations import migrated_options
from reroll.terminal import printable
from reroll.training.setup.saved_options import options_class

MARK = "<!-- written by reroll export -->"
_ABOUT_4BIT = (
    "It was trained on that model in 4 bits (NF4, with double quantisation), and fits it less well unquantised. "
    "reroll loads it so by itself; elsewhere, load the base with bitsandbytes.\n"
)
_STAGES = {
    "train": "reinforcement learning",
    "sft": "SFT",
    "prefer": "preference training",
    "reward-model": "reward modelling",
}


def model_card(run: Run, update: int, is_adapter: bool, needs_4bit: bool = False) -> str:
    """Return the README of a run's model after `update` updates, in Markdown.

    `needs_4bit` is for an adapter that was trained on its base in 4 bits.
    """
    options = _options_at_start(run.info)
    base_on_hub = options["model"] if run.info.get("is_hub_model") else None
    metadata = ModelCardData(
        base_model=base_on_hub,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-classification" if run.info["command"] == "reward-model" else "text-generation",
        tags=["reroll"],
    )
    title = _as_code(options.get("run_name") or run.path.resolve().name)
    base = f"`{base_on_hub}`" if base_on_hub else _as_code(options["model"])
    stage = _STAGES[run.info["command"]]
    version = run.info["versions"]["reroll"]
    form = ", as a LoRA adapter" if is_adapter else ""

    lines = [
        f"---\n{metadata.to_yaml()}\n---\n{MARK}\n\n# {title}\n",
        f"{base} after {update:,} updates of {stage} with reroll {version}{form}.\n",
    ]
    if needs_4bit:
        lines.append(_ABOUT_4BIT)
    lines += _scores_section(run, update)
    lines += usage_section(run)
    lines += _method_section(run, options, update)
    lines += _tasks_section(run)
    lines += _data_section(run.info)
    return "\n".join(lines)


def _options_at_start(info: dict[str, Any]) -> dict[str, Any]:
    """Return a run's options as it began, by undoing the changes that were made when it was resumed."""
    options = migrated_options(info)
    if "lr" in info.get("auto_chooses", []):
        options["lr"] = about_rate(info)
    for change in reversed(info.get("changes", [])):
        options[change["option"]] = change["from"]
    return options


def _method_section(run: Run, options: dict[str, Any], update: int) -> list[str]:
    """Return the card's lines on the main options, and on the changes to options before `update`."""
    kind = options_class(run)
    names = by_topic(kind, kind.having(Fact.IN_MODEL_CARD))
    rows = [[name, _as_code(options[name])] for name in names if options.get(name) not in (None, [])]
    lines = ["## Method\n", _table(["Option", "Value"], rows)]
    for change in run.info.get("changes", []):
        if change["update"] < update:
            subject = html.escape(
                printable(change["option"])
            )  # It may hold a reward's name, such as `<lambda>`.
            lines.append(f"At update {change['update']}, {subject} became {_as_code(change['to'])}.\n")
    return lines


def _tasks_section(run: Run) -> list[str]:
    """Return the card's lines on each task: its weight, its rows, and the main options that it set itself."""
    if "tasks" not in run.info:
        return []
    main_options = options_class(run).having(Fact.IN_MODEL_CARD)
    rows = []
    for task, described in run.info["tasks"].items():
        table = run.info["options"]["tasks"][task]
        settings = [f"{name} {_as_code(table[name])}" for name in main_options if table.get(name)]
        # A task with a weight of 0 is "watched": it is evaluated, and never trained on.
        weight = f"{described['weight']:g}" if described["weight"] else "watched"
        data = described["data"] or described["eval_data"]
        rows.append([_as_code(task), weight, _as_code(data["name"]), "; ".join(settings)])
    return ["## Tasks\n", _table(["Task", "Weight", "Data", "Its own options"], rows)]


def _data_section(info: dict[str, Any]) -> list[str]:
    """Return the card's lines on the name and size of the training data and of the held-out data."""
    lines = ["## Data\n"]
    for label, key in (("Training", "data"), ("Held out", "eval_data")):
        data = info.get(key)
        if data:
            lines.append(f"- {label}: {_as_code(data['name'])}, {data['rows']:,} rows")
    return [*lines, ""]


def _scores_section(run: Run, update: int) -> list[str]:
    """Return the card's lines on the held-out scores and the alarms, up to `update`."""
    lines = ["## Scores\n"]
    logged = [figures for figures in run.evaluations if figures["update"] <= update]
    evaluations = [evaluation for evaluation in read_evaluations(run.path) if evaluation.update <= update]
    is_rl = run.info["command"] == "train"
    findings = Findings.of(evaluations) if is_rl else None

    if is_rl:
        lines += _verdict_lines(run, evaluations)
    if not logged:
        lines.append("It was not evaluated on held-out data.\n")
    else:
        if is_rl:
            averaged = ", and averaged over the sets" if len(evaluations[-1].sets) > 1 else ""
            lines.append(f"Sampled at temperature {run.info['options']['temperature']:g}{averaged}:\n")
        lines.append(_scores_table(first=logged[0], last=logged[-1]))

    for alarm in run.info.get("alarms", []):
        if alarm["update"] <= update:
            raised = f"The alarm {alarm['name']} was raised at update {alarm['update']}."
            lines.append(f"{raised} {answer_to(alarm, findings, evaluations)}".rstrip() + "\n")
    return lines


def _verdict_lines(run: Run, evaluations: list[Evaluation]) -> list[str]:
    """Return the card's lines on what RL did to each held-out set, in words and as a table."""
    findings = Findings.of([_with_names_as_code(evaluation) for evaluation in evaluations])
    if findings is None:
        return []
    temperature = run.info["options"]["temperature"]
    rows = []
    for row in wording.score_rows(findings, temperature):
        label = f"{row.set}: {row.score}" if row.set else row.score
        rows.append([label, row.before, row.after, f"{row.change}, {row.reading}"])

    new_reward = about_new_reward(run.info, evaluations[0].update, findings.update)
    summary = f"**{wording.headline(findings)}** {wording.evidence(findings, temperature)}"
    if run.info["options"].get("teacher") and findings.lead.change.measure == "score":
        summary += f" {wording.ABOUT_TEACHER}"
    return [
        f"{summary}\n",
        _table(["Held out", "Before", "After", "Change"], rows),
        f"{wording.ABOUT_INTERVALS} {new_reward}".rstrip() + "\n",
    ]


def _with_names_as_code(evaluation: Evaluation) -> Evaluation:
    """Turn the name of each held-out set into Markdown code, so that nothing in it is markup."""
    sets = {}
    for name, scores in evaluation.sets.items():
        safe_name = re.sub(r"[`|\n]", "_", printable(name))
        sets[f"`{safe_name}`" if name else ""] = scores
    return replace(evaluation, sets=sets)


def _scores_table(first: dict[str, Any], last: dict[str, Any]) -> str:
    """Return a table with a row for each main metric, and a column for the first and for the last evaluation."""
    evaluations = [last] if first["update"] == last["update"] else [first, last]
    header = ["Held out", *(f"At update {evaluation['update']}" for evaluation in evaluations)]

    metrics = [key for key in first if re.fullmatch(r"pass@\d+|reward|loss|accuracy|kl_teacher", key)]
    if "reward/none" in first and "reward" in metrics:
        metrics.remove("reward")  # A run with only a teacher logs a reward called `none`, which is always 0.

    rows = []
    for metric in metrics:
        scores = [evaluation.get(metric) for evaluation in evaluations]
        cells = ["" if score is None else f"{score:.3f}" for score in scores]
        rows.append([metric, *cells])
    return _table(header, rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table."""
    separator = ["---"] * len(header)
    lines = ["| " + " | ".join(cells) + " |\n" for cells in (header, separator, *rows)]
    return "".join(lines)


def _as_code(value: Any) -> str:
    """Show an option's value, or each item of a list, as Markdown code, so that nothing in it is markup.

    A path is cut to its last part, and a judge's address is left out.
    """
    items = value if isinstance(value, list) else str(value).split(", ")
    shown = []
    for item in items:
        name = "judge" if str(item).startswith("judge:") else PurePath(str(item)).name
        # A backtick would end the code, and a bar the table's cell. Only printable ASCII is kept.
        safe_name = re.sub(r"[`|]|[^ -~]", "_", name)
        shown.append(f"`{safe_name}`")
    return ", ".join(shown)
