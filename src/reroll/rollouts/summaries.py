"""What is logged about groups: their figures for metrics.jsonl, and their text for samples.jsonl."""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from reroll.images.marks import images_in
from reroll.records import Ending, Episode, Group

_WORDS_IN_AN_NGRAM = 3
_CHARACTERS_IN_AN_NGRAM = 12
# A text whose words are longer than this on average is taken to be in a script that has no spaces.
_LONGEST_WORD = 20
_MOST_THUMBNAILS = 12  # of one group


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def groups_by_task(groups: list[Group]) -> dict[str, list[Group]]:
    """Sort groups under the names of their tasks. A run without the option `tasks` has one, named ""."""
    by_task: dict[str, list[Group]] = {}
    for group in groups:
        by_task.setdefault(group.task, []).append(group)
    return by_task


def groups_by_name(groups: list[Group]) -> dict[str, list[Group]]:
    """Sort groups under the names by which their figures are logged: `TASK`, `SOURCE` or `TASK/SOURCE`."""
    by_name: dict[str, list[Group]] = {}
    for group in groups:
        if group.task:
            by_name.setdefault(group.task, []).append(group)
        if group.prompt.source:
            by_name.setdefault(under(group.task, group.prompt.source), []).append(group)
    return by_name


def under(name: str, key: str) -> str:
    """Join a name and a key as `maths/reward`. Where either is empty, the other stands alone."""
    if name and key:
        return f"{name}/{key}"
    return name or key


def named(name: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    """Return the figures with a task's or a set's name before each key."""
    return {under(name, key): value for key, value in figures.items()}


def describe_rollouts(groups: list[Group]) -> dict[str, Any]:
    """Return the mean rewards of scored groups, followed by the figures of `describe_episodes`."""
    episodes = [episode for group in groups for episode in group.episodes]
    figures: dict[str, Any] = {"reward": mean(episode.reward for episode in episodes)}
    for name, scores in _by_name([episode.reward_parts for episode in episodes]).items():
        figures[f"reward/{name}"] = mean(scores)
    figures["unscored"] = sum(episode.reward is None for episode in episodes)
    return figures | describe_episodes(groups)


def describe_episodes(groups: list[Group]) -> dict[str, float]:
    """Return figures on how long the episodes were, how they ended, and how they used their tools."""
    episodes = [episode for group in groups for episode in group.episodes]
    figures = {
        "completion_length": fmean(_tokens_written(episode) for episode in episodes),
        "truncated": fmean(episode.truncated for episode in episodes),
        "repetition": fmean(repetition(episode.text) for episode in episodes),
    }

    interactive_episodes = []
    for group in groups:
        if group.is_interactive:
            interactive_episodes += group.episodes
    if interactive_episodes:
        figures |= _describe_turns(interactive_episodes)
    return figures


def _tokens_written(episode: Episode) -> int:
    """Count the tokens of the model's own turns in an episode, without any observations."""
    return sum(turn.length for turn in episode.turns)


def _describe_turns(episodes: list[Episode]) -> dict[str, float]:
    """Return figures on how many turns the episodes took, how they used their tools, and how many failed."""
    calls = sum(episode.tool_use.calls for episode in episodes)
    mistakes = sum(episode.tool_use.mistakes for episode in episodes)
    return {
        "turns": fmean(len(episode.turns) for episode in episodes),
        "forks": fmean(len(episode.sequences) > 1 for episode in episodes),
        "tool_calls": calls / len(episodes),
        "tool_errors": mistakes / max(1, calls),
        "out_of_turns": fmean(episode.ending is Ending.OUT_OF_TURNS for episode in episodes),
        "episode_failures": sum(episode.has_failed for episode in episodes),
    }


def repetition(text: str) -> float:
    """Return the share of a text's n-grams of words that repeat an earlier one.

    A text in a script without spaces is cut into n-grams of characters instead.
    """
    words = text.split()
    has_spaces = len(text) <= _LONGEST_WORD * len(words)
    if has_spaces:
        units = words
        size = _WORDS_IN_AN_NGRAM
    else:
        units = list(text)
        size = _CHARACTERS_IN_AN_NGRAM

    ngrams = [tuple(units[start : start + size]) for start in range(len(units) - size + 1)]
    if not ngrams:
        return 0.0
    return 1 - len(set(ngrams)) / len(ngrams)


def group_record(group: Group) -> dict[str, Any]:
    """Return a group as one line of a log of samples. A field that would say nothing is left out."""
    episodes = group.episodes
    prompts = [episode.dialogue.prompt for episode in episodes]
    record: dict[str, Any] = {
        "prompt": prompts[0],
        "completions": [episode.text for episode in episodes],
        "rewards": group.rewards,
        "truncated": [episode.truncated for episode in episodes],
    }
    task = group.task or group.prompt.source
    if task:
        record = {"task": task} | record

    if isinstance(prompts[0], str) and group.prompt.example.images:
        record["images"] = list(group.prompt.example.images)
    if episodes[0].is_correct is not None:
        record["correct"] = [episode.is_correct for episode in episodes]
    parts = _by_name([episode.reward_parts for episode in episodes])
    if parts:
        record["parts"] = parts
    extras = _by_name([episode.extras for episode in episodes])
    if extras:
        record["extras"] = extras

    if group.is_interactive:
        record["transcripts"] = [episode.dialogue.messages for episode in episodes]
    if any(prompt != prompts[0] for prompt in prompts):
        record["prompts"] = prompts
    if any(episode.has_failed for episode in episodes):
        record["failures"] = [episode.failure for episode in episodes]
    return record


def thumbnails(group: Group) -> dict[str, Any]:
    """Return the field of a log's line that has small copies of a group's first images, by name, if it has any."""
    images = list(group.prompt.example.images)
    for episode in group.episodes:
        images += images_in(episode.dialogue.prompt) + images_in(episode.dialogue.messages)
    by_name = {str(image): image for image in images}
    shown = {name: by_name[name].thumbnail() for name in list(by_name)[:_MOST_THUMBNAILS]}
    return {"thumbnails": shown} if shown else {}


def _by_name(per_episode: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turn one dict for each episode into one list for each name, with None where an episode lacks the name."""
    columns: dict[str, list[Any]] = {}
    for index, values in enumerate(per_episode):
        for name, value in values.items():
            if name not in columns:
                columns[name] = [None] * len(per_episode)
            columns[name][index] = value
    return columns
