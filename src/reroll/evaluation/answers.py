"""A model's answers to one set of problems: a group that was sampled for each, and one greedy episode.

RL often only moves probability onto the answer that the model already liked best. The sampled score then rises, and
the greedy one does not. So every evaluation, in training and in `reroll eval`, takes both.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from reroll.evaluation.statistics import count_correct, summarise
from reroll.records import Group, Prompt
from reroll.rewards.base import RunState
from reroll.rollouts.scoring import require_scores
from reroll.rollouts.summaries import group_record, mean, thumbnails
from reroll.rollouts.task import Task
from reroll.sampling.interface import Sampler
from reroll.transcripts import transcript

_SHOWN_PROBLEMS = 6  # of an evaluation, in the report
_NOT_TRAINING = RunState()


@dataclass(frozen=True)
class Answers:
    sampled: list[Group]
    greedy: list[Group]  # One episode for each problem. It is empty where there is no reward to score it.
    has_verifier: bool  # If so, a score is the share that is correct. If not, it is the mean reward.

    @classmethod
    def draw(
        cls,
        task: Task,
        sampler: Sampler,
        prompts: list[Prompt],
        samples: int,
        seed: int,
        state: RunState = _NOT_TRAINING,
        on_progress: Callable[[float], None] | None = None,
    ) -> Self:
        """Sample and score `samples` episodes for each prompt, and then a greedy one."""
        # A task with only a teacher has a placeholder reward called `none`.
        has_reward = "none" not in task.rewards.names
        needs_greedy_pass = has_reward and task.params.temperature > 0
        # This is the part of the progress bar that the sampled episodes take up.
        sampled_share = samples / (samples + 1) if needs_greedy_pass else 1.0

        first_part = _part_of(on_progress, start=0.0, end=sampled_share)
        sampled = task.rollouts(sampler, prompts, samples, seed, state, first_part)
        require_scores(sampled)

        if needs_greedy_pass:
            second_part = _part_of(on_progress, start=sampled_share, end=1.0)
            greedy = task.greedy_rollouts(sampler, prompts, seed, state, second_part)
        elif has_reward:  # At a temperature of 0, every sample is greedy.
            greedy = [replace(group, episodes=group.episodes[:1]) for group in sampled]
        else:
            greedy = []
        return cls(sampled, greedy, task.rewards.has_verifier)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the answers to several sets of one task's problems as the answers to one set."""
        sampled = [group for part in parts for group in part.sampled]
        greedy = [group for part in parts for group in part.greedy]
        return cls(sampled, greedy, parts[0].has_verifier)

    def only(self, indices: Sequence[int]) -> Self:
        """Return the answers to the problems at these indices."""
        sampled = [self.sampled[index] for index in indices]
        greedy = [self.greedy[index] for index in indices] if self.greedy else []
        return replace(self, sampled=sampled, greedy=greedy)

    def by_source(self) -> dict[str, Self]:
        """Split the answers by the sources of a mixture. It is empty where the problems have one source."""
        indices: dict[str, list[int]] = {}
        for index, group in enumerate(self.sampled):
            if group.prompt.source:
                indices.setdefault(group.prompt.source, []).append(index)
        return {source: self.only(source_indices) for source, source_indices in indices.items()}

    def figures(self, ks: Sequence[int]) -> dict[str, Any]:
        """Return `score` and `greedy` with their standard errors, pass@k for each of `ks`, and the other figures."""
        measure = "pass@1" if self.has_verifier else "reward"
        sampled = summarise(self.sampled, [1])
        figures = {"score": sampled[measure], "score_stderr": sampled[f"{measure}_stderr"]}
        if self.greedy:
            greedy = summarise(self.greedy, [1])
            figures["greedy"] = greedy[measure]
            figures["greedy_stderr"] = greedy[f"{measure}_stderr"]
            if self.has_verifier:
                figures["greedy_interval"] = greedy["pass@1_interval"]
            figures["greedy_truncated"] = greedy["truncated"]
        return figures | summarise(self.sampled, ks)

    def score_of(self, group: Group) -> float | None:
        """Return one problem's score, or None if no reward scored any of its episodes."""
        if self.has_verifier:
            return count_correct(group) / len(group.episodes)
        return mean(group.rewards)

    def records(self) -> list[dict[str, Any]]:
        """Return a line of completions.jsonl for each problem, with its greedy episode under `greedy`."""
        records = [{"where": group.prompt.example.where, **group_record(group)} for group in self.sampled]
        for record, group in zip(records, self.greedy, strict=False):
            record["greedy"] = {key: value for key, value in group_record(group).items() if key != "prompt"}
        return records


def describe_answers(sets: dict[str, Answers]) -> dict[str, Any]:
    """Return a line of answers.jsonl, from which two evaluations can be compared problem by problem.

    `scores` and `greedy` have every problem's score, set after set. `shown` has the answers to the first few of each.
    """
    shown_from_each = math.ceil(_SHOWN_PROBLEMS / len(sets))
    scores: list[float | None] = []
    greedy_scores: list[float | None] = []
    shown = []
    for name, answers in sets.items():
        count = len(answers.sampled)
        scores += map(answers.score_of, answers.sampled)
        greedy_scores += map(answers.score_of, answers.greedy) if answers.greedy else [None] * count
        shown += [_shown_problem(name, answers, index) for index in range(min(count, shown_from_each))]
    return {"scores": scores, "greedy": greedy_scores, "shown": shown}


def _shown_problem(set_name: str, answers: Answers, index: int) -> dict[str, Any]:
    """Return one problem's prompt, with its first sampled answer and its greedy one."""
    group = answers.sampled[index]
    shown = {"prompt": group.episodes[0].dialogue.prompt, **_first_answer(group)}
    if answers.greedy:
        shown["greedy"] = _first_answer(answers.greedy[index])
    if set_name:
        shown["task"] = set_name
    return shown | thumbnails(replace(group, episodes=group.episodes[:1]))


def _first_answer(group: Group) -> dict[str, Any]:
    """Return the text and the reward of a group's first episode."""
    episode = group.episodes[0]
    text = transcript(episode.dialogue.messages) if group.is_interactive else episode.text
    return {"text": text, "reward": episode.reward}


def _part_of(
    on_progress: Callable[[float], None] | None, start: float, end: float
) -> Callable[[float], None] | None:
    """Return a function that reports the progress of one part of a job, as lying between `start` and `end` of it."""
    if on_progress is None:
        return None
    return lambda done: on_progress(start * (1 - done) + end * done)
