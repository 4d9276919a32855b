"""Checking the prompts and the groups that a user's loop hands to a `Policy`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from reroll.algorithms.batch import trained_sequences
from reroll.data.examples import Data
from reroll.data.layouts.config import DataConfig
from reroll.errors import InputError, excerpt
from reroll.models.setup import ModelSetup
from reroll.records import Episode, Group, Sequence
from reroll.rewards.verifiers.builtin import load_data


def read_prompts(prompts: Iterable[Any], sees_images: bool) -> Data:
    """Read texts, chats or rows as `train` reads its data. Dropping one is an error, since each gets a group."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts: {excerpt(prompts)} is not a list of prompts. Put a single one in a list.")
    rows = [prompt if isinstance(prompt, Mapping) else {"prompt": prompt} for prompt in prompts]
    are_messages = all(row.keys() == {"role", "content"} for row in rows)
    if rows and are_messages:
        raise InputError("prompts: these are the messages of one chat. Put the chat in a list.")
    data = load_data(rows, DataConfig(sees_images=lambda: sees_images), "prompt", "prompts")
    if len(data.examples) < len(rows):
        raise InputError(
            f"prompts: some cannot be sampled from, since {', '.join(data.dropped)}. Leave those out."
        )
    return data


def check_prompts_fit(data: Data, setup: ModelSetup) -> None:
    """Refuse a prompt that is too long, unless the user asked for such prompts to be truncated.

    This holds under `overlong="drop"` too: the caller pairs prompts with groups by position, so none may go missing.
    """
    limit = setup.max_prompt_tokens
    if limit is None or (setup.config.overlong == "truncate" and not data.has_images):
        return
    for example, ids in zip(data.examples, setup.encoder.prompts(data.examples), strict=True):
        may_be_cut = setup.config.overlong == "truncate" and not example.images
        if len(ids) > limit and not may_be_cut:
            raise InputError(
                f"{example.where}: the prompt has {len(ids):,} tokens, and at most {limit:,} fit. `sample` returns a "
                'group for each prompt, so it drops none. Leave this one out, load with overlong="truncate", or make '
                "room with max_prompt_tokens or max_new_tokens."
            )


def checked_groups(groups: Iterable[Group]) -> list[Group]:
    """The groups as a list, once it is certain that they can be trained on. Their rewards become floats."""
    listed = list(groups) if isinstance(groups, Iterable) else []
    if not listed or not all(isinstance(group, Group) for group in listed):
        raise InputError(
            f"groups: {excerpt(groups)} is not a list of groups. Pass those that `sample` returned."
        )

    episodes = [episode for group in listed for episode in group.episodes]
    for episode in episodes:
        episode.reward = _as_reward(episode)
        for sequence in episode.sequences:
            _check_lengths(sequence)
    if all(episode.reward is None for episode in episodes):
        raise InputError("groups: no episode has a reward. Set `episode.reward` before calling `backward`.")
    _check_temperatures(episodes)
    return listed


def _check_temperatures(episodes: list[Episode]) -> None:
    """Refuse episodes that were not all sampled at one temperature above 0."""
    temperatures = {sequence.temperature for sequence in trained_sequences(episodes)}
    if 0 in temperatures:
        raise InputError(
            "groups: greedy samples give a biased gradient. Sample at a temperature above 0 to train."
        )
    if len(temperatures) > 1:
        raise InputError("groups: they were drawn at different temperatures. Call `backward` once for each.")


def _as_reward(episode: Episode) -> float | None:
    """An episode's reward as a float, or None if it could not be scored, which a user says with None or NaN."""
    if episode.reward is None:
        return None
    if not hasattr(episode.reward, "__float__") or math.isinf(episode.reward):
        raise InputError(f"groups: the reward {excerpt(episode.reward)} is not a finite number, or None.")
    return None if math.isnan(episode.reward) else float(episode.reward)


def _check_lengths(sequence: Sequence) -> None:
    """Refuse a sequence whose mask, or whose sampler's log-probs if it has any, do not match its tokens in number."""
    tokens = len(sequence.completion_ids)
    if len(sequence.loss_mask) != tokens or len(sequence.sampler_logp) not in (0, tokens):
        raise InputError(
            f"groups: an episode has {tokens} completion_ids and a loss_mask of {len(sequence.loss_mask)}, or was "
            "changed in place. To train on other tokens, assign a new list to `episode.completion_ids`."
        )
