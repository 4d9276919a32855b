"""Groups of episodes, laid out flat for the learner.

The trained tokens lie end to end: group by group, episode by episode, and sequence by sequence. Index tensors say which
belongs to which, so groups may differ in size, and an episode may have any number of sequences.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, pairwise
from os.path import commonprefix
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from reroll.algorithms.ragged import Ragged
from reroll.algorithms.shaping import RewardShaping
from reroll.records import Episode, Group, Sequence, TokenGroup, Turn

# The fields of a batch that have a value for each trained token.
TOKEN_FIELDS = ("advantages", "reference_logp", "behavior_logp", "sampler_logp")
_UNSHAPED = RewardShaping()


@dataclass(eq=False)
class Batch:
    """The episodes of some groups as flat tensors on the CPU.

    An episode with nothing to train, such as one that failed, is left out.
    """

    token_groups: list[TokenGroup]  # their completions are the sequences, in order
    episode_of_sequence: Tensor
    group_of_episode: Tensor
    place_of_episode: Tensor  # its index among all the episodes that its group was drawn with
    group_sizes: list[int]  # as they were drawn
    task_of_group: list[str]
    rewards: list[float | None]  # of each episode, where None is unscored
    masked: list[bool]  # whether each episode is left out of the loss
    turns: list[list[Turn]] = field(default_factory=list)  # of each episode, under credit by turn
    temperature: float = 1.0

    # Each of these is [tokens], in float64.
    advantages: Tensor | None = None
    reference_logp: Tensor | None = None
    behavior_logp: Tensor | None = None  # under the policy that drew the tokens
    sampler_logp: Tensor | None = None

    # Whether a group has a gradient even when its advantages are all zero, as under a KL penalty.
    is_dense: bool = True
    # The learner keeps its micro-batches here, by their size.
    micro_batches: dict[int, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, groups: list[Group], shapings: Mapping[str, RewardShaping] | None = None) -> "Batch":
        """Flatten groups of episodes into a batch. An episode with no token to train is left out.

        `shapings` has each task's length penalties and masking. Without it, the rewards stay as they are.
        """
        token_groups: list[TokenGroup] = []
        episodes: list[Episode] = []
        episode_of_sequence, group_of_episode, place_of_episode = [], [], []
        for group_index, group in enumerate(groups):
            token_groups += _share_prompts(trained_sequences(group.episodes))
            for place, episode in enumerate(group.episodes):
                sequence_count = len(trained_sequences([episode]))
                if sequence_count:
                    episode_of_sequence += [len(episodes)] * sequence_count
                    group_of_episode.append(group_index)
                    place_of_episode.append(place)
                    episodes.append(episode)

        shaping_of_group = [shapings[group.task] if shapings else _UNSHAPED for group in groups]
        shaped = [
            (shaping_of_group[group_index], episode)
            for group_index, episode in zip(group_of_episode, episodes, strict=True)
        ]
        # The turns of each episode are kept only if some task gives every turn an advantage of its own.
        credits_turns = any(shaping.credits_turns for shaping in shaping_of_group)
        sequences = trained_sequences(episodes)
        return cls(
            token_groups=token_groups,
            episode_of_sequence=indices(episode_of_sequence),
            group_of_episode=indices(group_of_episode),
            place_of_episode=indices(place_of_episode),
            group_sizes=[len(group.episodes) for group in groups],
            task_of_group=[group.task for group in groups],
            rewards=[shaping.reward(episode) for shaping, episode in shaped],
            masked=[shaping.is_masked(episode) for shaping, episode in shaped],
            turns=[shaping.credited_turns(episode) for shaping, episode in shaped] if credits_turns else [],
            temperature=sequences[0].temperature if sequences else 1.0,  # All sequences share one.
            sampler_logp=_sampler_logp(sequences),
        )

    @cached_property
    def sequences(self) -> Ragged:
        """Says which sequence each of the batch's trained tokens belongs to."""
        return Ragged.of([length for group in self.token_groups for length in group.lengths])

    @cached_property
    def episodes(self) -> Ragged:
        """Says which episode each of the batch's trained tokens belongs to, for sums and ratios by episode."""
        lengths = torch.zeros(len(self.rewards), dtype=torch.long)
        lengths.index_add_(0, self.episode_of_sequence, self.sequences.lengths)
        return Ragged(lengths, self.episode_of_sequence[self.sequences.row_of_token])

    @property
    def token_count(self) -> int:
        return len(self.sequences.row_of_token)

    @property
    def has_split_episodes(self) -> bool:
        """Whether some episode has several sequences, which may fall in different micro-batches."""
        return len(self.episode_of_sequence) > len(self.rewards)

    def reward_tensor(self) -> Tensor:
        """Each episode's reward, with NaN where it is unscored."""
        values = [math.nan if reward is None else reward for reward in self.rewards]
        return torch.tensor(values, dtype=torch.float64)

    def group_rewards(self) -> dict[str, list[float]]:
        """For each task, the mean reward of each of its groups that has any."""
        scored: list[list[float]] = [[] for _ in self.group_sizes]
        for group, reward in zip(self.group_of_episode.tolist(), self.rewards, strict=True):
            if reward is not None:
                scored[group].append(reward)
        means: dict[str, list[float]] = {}
        for task, rewards in zip(self.task_of_group, scored, strict=True):
            if rewards:
                means.setdefault(task, []).append(fmean(rewards))
        return means

    def task_masks(self) -> list[Tensor]:
        """For each task in the batch, a [groups] mask of the groups that are its own."""
        tasks = dict.fromkeys(self.task_of_group)
        return [torch.tensor([owner == task for owner in self.task_of_group]) for task in tasks]

    def padded(self, per_episode: Tensor, fill: float = math.nan) -> Tensor:
        """Lay out one value for each episode as [groups, largest group], with `fill` where there is no episode."""
        table = per_episode.new_full((len(self.group_sizes), max(self.group_sizes)), fill)
        table[self.group_of_episode, self.place_of_episode] = per_episode
        return table

    def unpadded(self, table: Tensor) -> Tensor:
        """Read each episode's value from a table that is laid out as `padded` lays it out."""
        return table[self.group_of_episode, self.place_of_episode]

    def group_of_token_groups(self) -> list[int]:
        """Return, for each of `token_groups`, the index of the group of episodes that it belongs to.

        A token group is a run of sequences with a common prompt prefix. One problem's episodes may make several.
        """
        group_of_sequence = self.group_of_episode[self.episode_of_sequence].tolist()
        owners = []
        first_sequence = 0
        for token_group in self.token_groups:
            owners.append(group_of_sequence[first_sequence])
            first_sequence += len(token_group.completions)
        return owners

    def split(self, count: int) -> list["Batch"]:
        """Cut the batch into `count` batches of consecutive whole groups, as evenly as possible."""
        if count == 1:
            return [self]
        group_count = len(self.group_sizes)
        bounds = [index * group_count // count for index in range(count + 1)]
        return [self.select(start, stop) for start, stop in pairwise(bounds)]

    def select(self, start: int, stop: int) -> "Batch":
        """A batch of the groups from `start` up to `stop`."""
        # Episodes and tokens lie in the order of their groups, so the wanted ones are one slice of each.
        first_episode = int((self.group_of_episode < start).sum())
        end_episode = int((self.group_of_episode < stop).sum())
        episodes = slice(first_episode, end_episode)
        is_kept = (self.episode_of_sequence >= first_episode) & (self.episode_of_sequence < end_episode)

        first_token = int(self.episodes.lengths[:first_episode].sum())
        end_token = int(self.episodes.lengths[:end_episode].sum())
        tokens = slice(first_token, end_token)
        per_token = {name: getattr(self, name) for name in TOKEN_FIELDS}

        owners = zip(self.token_groups, self.group_of_token_groups(), strict=True)
        return replace(
            self,
            token_groups=[token_group for token_group, owner in owners if start <= owner < stop],
            episode_of_sequence=self.episode_of_sequence[is_kept] - first_episode,
            group_of_episode=self.group_of_episode[episodes] - start,
            place_of_episode=self.place_of_episode[episodes],
            group_sizes=self.group_sizes[start:stop],
            task_of_group=self.task_of_group[start:stop],
            rewards=self.rewards[episodes],
            masked=self.masked[episodes],
            turns=self.turns[episodes],
            micro_batches={},
            **{name: values[tokens] for name, values in per_token.items() if values is not None},
        )


def trained_sequences(episodes: Iterable[Episode]) -> list[Sequence]:
    """The episodes' sequences that have a token to train, in the order in which a batch holds them."""
    return [sequence for episode in episodes for sequence in episode.sequences if any(sequence.loss_mask)]


def indices(values: list[int]) -> Tensor:
    """A tensor that can index another, even if the list is empty."""
    return torch.tensor(values, dtype=torch.long)


def _sampler_logp(sequences: list[Sequence]) -> Tensor | None:
    """The sampler's log-prob of every trained token, or None if some sequence has none."""
    if not all(sequence.sampler_logp for sequence in sequences):
        return None
    values = [logp for sequence in sequences for logp in sequence.trained_logp]
    return torch.tensor(values, dtype=torch.float64)


def _share_prompts(sequences: list[Sequence]) -> list[TokenGroup]:
    """Group neighbouring sequences by the common prefix of their prompts, so that the model runs it only once.

    An environment may give each episode a prompt of its own. The part after the common prefix then moves to the front
    of the completion, where it is masked from the loss.
    """
    token_groups = []
    # A common prefix needs at least one token, so a different first token starts a new group.
    for _, run in groupby(sequences, key=lambda sequence: sequence.prompt_ids[0]):
        alike = list(run)
        shared = len(commonprefix([sequence.prompt_ids for sequence in alike]))
        completions, masks = [], []
        for sequence in alike:
            rest_of_prompt = sequence.prompt_ids[shared:]
            completions.append(rest_of_prompt + sequence.completion_ids)
            masks.append([False] * len(rest_of_prompt) + sequence.loss_mask)
        is_all_trained = all(all(mask) for mask in masks)
        token_groups.append(
            TokenGroup(alike[0].prompt_ids[:shared], completions, None if is_all_trained else masks)
        )
    return token_groups
