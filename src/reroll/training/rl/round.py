"""A round in use: its batch, and all else that stays fixed while the batch is reused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reroll.algorithms.batch import TOKEN_FIELDS, Batch, indices
from reroll.records import Position, TokenGroup, Turn
from reroll.training.rl.stored_images import store_images, with_stored_images


@dataclass(eq=False)
class Round:
    """One batch of rollouts, on which one or more updates are made."""

    batch: Batch
    position: Position  # in the data, once the round was drawn
    lag: int  # updates that were made between its sampling and its first update
    run_fraction: float  # how far the run was when the round began
    metrics: dict[str, Any]  # logged with each of its updates
    samples: list[dict[str, Any]]  # a few of its groups, as text
    shown_groups: list[int]  # the index of each sample's group
    updates: int = 0  # made since it began

    def samples_with_advantages(self) -> list[dict[str, Any]]:
        """Return the groups to log in samples.jsonl, with each episode's advantage averaged over its tokens."""
        batch = self.batch
        assert batch.advantages is not None
        by_episode = batch.episodes.mean(batch.advantages)
        by_group = batch.padded(by_episode, fill=0.0).tolist()
        lines = []
        for index, sample in zip(self.shown_groups, self.samples, strict=True):
            advantages = by_group[index][: batch.group_sizes[index]]
            lines.append({"round": self.position.rounds, **sample, "advantages": advantages})
        return lines

    def state_dict(self, prefix: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return this batch of rollouts for a checkpoint, as JSON and as tensors whose names begin with `prefix`."""
        batch = self.batch
        # These keys are the stored format, which `runs/migrations.py` knows too.
        rollouts = {
            "groups": [[group.prompt, group.completions, group.loss_mask] for group in batch.token_groups],
            "episode_of_sequence": batch.episode_of_sequence.tolist(),
            "group_of_episode": batch.group_of_episode.tolist(),
            "place_of_episode": batch.place_of_episode.tolist(),
            "group_sizes": batch.group_sizes,
            "task_of_group": batch.task_of_group,
            "rewards": batch.rewards,
            "masked": batch.masked,
            "turns": batch.turns,
            "sampler_logp": [] if batch.sampler_logp is None else batch.sampler_logp.tolist(),
            "position": self.position.state_dict(),
            "metrics": self.metrics,
            "samples": self.samples,
            "shown_groups": self.shown_groups,
            "lag": self.lag,
        }
        images, image_tensors = store_images(batch.token_groups, prefix)
        state = {
            "run_fraction": self.run_fraction,
            "metrics": {},  # Older checkpoints kept some metrics here. All are now under `rollouts`.
            "updates": self.updates,
            "rollouts": rollouts | images,
        }
        tensors = {
            f"{prefix}/advantages": batch.advantages,
            f"{prefix}/reference_logp": batch.reference_logp,
            f"{prefix}/behavior_logp": batch.behavior_logp,
        }
        copies = {name: values.clone() for name, values in tensors.items() if values is not None}
        return state, copies | image_tensors

    @classmethod
    def from_state_dict(
        cls, state: dict[str, Any], tensors: Mapping[str, Tensor], prefix: str, temperature: float
    ) -> "Round":
        """Rebuild a batch of rollouts from the JSON and the tensors that `state_dict` gave to a checkpoint."""
        stored = state["rollouts"]
        token_groups = [TokenGroup(*group) for group in stored["groups"]]
        batch = Batch(
            token_groups=with_stored_images(token_groups, stored, tensors, prefix),
            episode_of_sequence=indices(stored["episode_of_sequence"]),
            group_of_episode=indices(stored["group_of_episode"]),
            place_of_episode=indices(stored["place_of_episode"]),
            group_sizes=stored["group_sizes"],
            task_of_group=stored["task_of_group"],
            rewards=stored["rewards"],
            masked=stored["masked"],
            turns=[[Turn(*turn) for turn in turns] for turns in stored["turns"]],
            temperature=temperature,
        )
        if stored["sampler_logp"]:
            batch.sampler_logp = torch.tensor(stored["sampler_logp"], dtype=torch.float64)
        for name in TOKEN_FIELDS:
            if f"{prefix}/{name}" in tensors:
                setattr(batch, name, tensors[f"{prefix}/{name}"].clone())
        return cls(
            batch=batch,
            position=Position.from_state_dict(stored["position"]),
            lag=stored["lag"],
            run_fraction=state["run_fraction"],
            metrics=stored["metrics"] | state["metrics"],
            samples=stored["samples"],
            shown_groups=stored["shown_groups"],
            updates=state["updates"],
        )
