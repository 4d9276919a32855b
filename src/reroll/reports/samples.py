"""What the model wrote, for a run's page: held-out answers before and after, and groups from training."""

import math
from collections import defaultdict

import numpy as np

from reroll.images.image import THUMBNAIL_PREFIX
from reroll.reports.results import Record, Result
from reroll.runs import storage
from reroll.runs.folder import ANSWERS
from reroll.transcripts import transcript

_SHOWN_PROBLEMS = 6
_SHOWN_ROUNDS = 40
# These limits are in characters.
_LONGEST_ANSWER = 1500
_LONGEST_SAMPLE = 4000
_SHORTEST_SAMPLE = 40
_ALL_SAMPLES = 1_000_000
_ALL_THUMBNAILS = 600


def before_and_after(run: Result) -> list[Record]:
    """Return some held-out problems, each with its answers at the run's first evaluation and at its last."""
    lines = list(storage.read_lines(run.path / ANSWERS))
    if len(lines) < 2:
        return []
    problems_by_set = defaultdict(list)
    for before, after in zip(lines[0]["shown"], lines[-1]["shown"], strict=False):
        problem = _shown_problem(before, after)
        problems_by_set[problem["set"]].append(problem)

    problems = []
    for set_problems in problems_by_set.values():
        problems += set_problems[: math.ceil(_SHOWN_PROBLEMS / len(problems_by_set))]
    return problems


def sampled_rounds(run: Result) -> list[Record]:
    """Return the groups of evenly spaced rounds, from first to last, with no more text than a page can carry."""
    round_count = run.last("round") or 0
    evenly_spaced = np.linspace(1, round_count, min(round_count, _SHOWN_ROUNDS))
    shown_rounds = set(evenly_spaced.round().astype(int).tolist())
    all_groups = storage.read_lines(run.path / "samples.jsonl")
    groups = [group for group in all_groups if group["round"] in shown_rounds]

    # Each prompt and each completion gets an equal part of the page's budget of characters.
    text_count = sum(1 + len(group["completions"]) for group in groups)
    characters_each = _ALL_SAMPLES // max(1, text_count)
    limit = max(_SHORTEST_SAMPLE, min(_LONGEST_SAMPLE, characters_each))

    most_images = max(1, _ALL_THUMBNAILS // max(1, len(groups)))

    groups_by_round = defaultdict(list)
    for group in groups:
        shown_group = _shown_group(group, limit) | {"images": _thumbnails(group)[:most_images]}
        groups_by_round[group["round"]].append(shown_group)
    rewards = {line["round"]: line["reward"] for line in run.rounds}
    return [
        {"number": number, "reward": rewards.get(number), "groups": shown_groups}
        for number, shown_groups in groups_by_round.items()
    ]


def _shown_problem(before: Record, after: Record) -> Record:
    """Set one problem's answers from two lines of answers.jsonl side by side, with any greedy ones first."""
    answers = []
    if "greedy" in before and "greedy" in after:
        answers += [_answer("before, greedy", before["greedy"]), _answer("after, greedy", after["greedy"])]
    answers += [_answer("before, sampled", before), _answer("after, sampled", after)]
    prompt = _shortened(transcript(before["prompt"]), _LONGEST_ANSWER)
    return {"set": after.get("task", ""), "prompt": prompt, "images": _thumbnails(before), "answers": answers}


def _answer(label: str, logged: Record) -> Record:
    """Return one answer from answers.jsonl as the page shows it."""
    return {"label": label, "text": _shortened(logged["text"], _LONGEST_ANSWER), "reward": logged["reward"]}


def _shown_group(group: Record, limit: int) -> Record:
    """Return a line of samples.jsonl as the page shows it, with each text cut to `limit` characters."""
    texts = [_shortened(text, limit) for text in _episode_texts(group)]
    rows = zip(texts, group["rewards"], group["advantages"], group["truncated"], strict=True)
    prompt = _shortened(transcript(group["prompt"]), limit)
    return {"task": group.get("task", ""), "prompt": prompt, "rows": list(rows)}


def _thumbnails(logged: Record) -> list[tuple[str, str]]:
    """Return the name and the `data:` URL of each picture that was logged with a sample."""
    return [
        (name, url) for name, url in logged.get("thumbnails", {}).items() if url.startswith(THUMBNAIL_PREFIX)
    ]


def _episode_texts(group: Record) -> list[str]:
    """Return the text of each episode in a group. A multi-turn one is a transcript, with any cause of failure."""
    if "transcripts" not in group:
        return list(group["completions"])
    failures = group.get("failures") or [None] * len(group["transcripts"])
    texts = []
    for messages, failure in zip(group["transcripts"], failures, strict=True):
        cause = f"\n\n[{failure}]" if failure else ""
        texts.append(transcript(messages) + cause)
    return texts


def _shortened(text: str, limit: int) -> str:
    """Cut the middle out of a text that has more than `limit` characters."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} […] {text[-half:]}"
