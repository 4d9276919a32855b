"""The RL loop: sample a round (a batch of rollouts), update on it as often as `reuse` allows, and sample again."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from reroll import seeds
from reroll.algorithms.batch import Batch
from reroll.algorithms.schedules import LrSchedule
from reroll.algorithms.shaping import RewardShaping
from reroll.distributed import ranks
from reroll.models.devices import seed_everything
from reroll.models.language_model import StartingWeights
from reroll.options.training import TrainOptions
from reroll.records import Group
from reroll.rewards.base import RunState
from reroll.rollouts.scoring import require_scores
from reroll.rollouts.source import RolloutSource
from reroll.rollouts.summaries import group_record, thumbnails
from reroll.runs import storage
from reroll.runs.progress import Progress
from reroll.sampling.interface import Sampler
from reroll.training.checkpoints import Checkpoint
from reroll.training.policy import Policy
from reroll.training.rl.held_out_tasks import HeldOutTasks
from reroll.training.rl.round import Round
from reroll.training.rl.round_log import RoundLog, shown_groups
from reroll.training.rl.schedule import UpdateSchedule
from reroll.training.session.session import Session
from reroll.training.session.state import Trainer
from reroll.training.update.method import Method


@dataclass(frozen=True)
class RLTrainer(Trainer):
    """The loop of an RL run, and all of its state that a checkpoint holds besides the weights and the optimiser."""

    options: TrainOptions
    policy: Policy
    method: Method
    sampler: Sampler
    rollouts: RolloutSource
    shapings: Mapping[str, RewardShaping]  # by task
    round_log: RoundLog
    schedule: UpdateSchedule
    lr_schedule: LrSchedule
    held_out: HeldOutTasks
    progress: Progress
    prompt_count: int  # in one epoch

    def run(self, session: Session) -> None:
        """Train until the run is finished, on one round (a batch of rollouts) after another.

        A round may be reused for several updates. The schedule sets its `round` to None when a new one is needed.
        """
        while not self.progress.finished:
            new_round = None
            if self.schedule.round is None:  # A resumed run may begin in the middle of a round.
                new_round = self._next_round(session)
                if not session.begin_round(new_round.metrics):
                    break

            started = time.perf_counter()
            if new_round:
                self._begin(new_round)
            round = self.schedule.current_round()
            metrics = self._update()
            metrics["update_seconds"] = time.perf_counter() - started

            # A round's samples are logged once, with its first update.
            samples = round.samples_with_advantages() if round.updates == 1 else []
            session.record(metrics, samples, ends_round=self.schedule.round is None)

    def _update(self) -> dict[str, Any]:
        """Make one update on the schedule's next batch, and return all that is logged for it."""
        update = self.progress.updates + 1
        self._seed_user_loss()
        metrics = self.policy.differentiate(self.schedule.next_batch(), self.method)
        self.schedule.see_gradient()  # `reuse="auto"` looks at the gradient before the step.

        lr_share = self.lr_schedule.share(update, self.progress.fraction())
        lr = self.lr_schedule.peak * lr_share * self.schedule.lr_factor
        metrics |= self.policy.step(lr=lr)
        return self.schedule.count_update(metrics, update, lr_share)

    def _next_round(self, session: Session) -> Round:
        """Sample and score the next batch of rollouts, and return it as tensors, with its metrics and its samples."""
        started = time.perf_counter()
        rollouts = self.rollouts.next_round(self.schedule.position, self._run_state())
        require_scores(rollouts.drawn)
        session.see_groups(rollouts.drawn)
        metrics = self.round_log.metrics(rollouts) | self.sampler.round_metrics(rollouts.lag)
        shown = shown_groups(rollouts.groups)
        return Round(
            batch=Batch.of(rollouts.groups, self.shapings),
            position=rollouts.position,
            lag=rollouts.lag,
            run_fraction=self.progress.fraction(to_last=True),
            metrics=metrics | {"sample_seconds": time.perf_counter() - started},
            samples=[_sample(rollouts.groups[index]) for index in shown],
            shown_groups=shown,
        )

    def _begin(self, round: Round) -> None:
        """Start training on a new batch of rollouts.

        Every `reference_every` rounds, the KL reference is first reset to the present weights.
        """
        options = self.options
        round_number = round.position.rounds
        reference = self._moving_reference()
        if reference and options.reference_every and (round_number - 1) % options.reference_every == 0:
            reference.refresh()
        self.schedule.begin(round)

        # Once, warn if rounding alone would make the importance ratios of whole completions noisy.
        is_corrected = options.is_off_policy and options.correction != "none"
        if round_number == 1 and is_corrected and self.method.objective.ratio == "sequence":
            self.schedule.meter().note_noisy_ratios()

    def _seed_user_loss(self) -> None:
        """Seed the global generators for a user's loss, which may draw from them and must repeat in a resumed run."""
        if self.method.user_loss:
            seed_everything(seeds.derive(self.options.seed, "loss", self.progress.updates))

    def _moving_reference(self) -> StartingWeights | None:
        """Return the KL reference if `reference_every` resets it during the run, and else None."""
        reference = self.policy.reference
        if self.options.reference_every and isinstance(reference, StartingWeights):
            return reference
        return None

    def _run_state(self) -> RunState:
        """Return what a reward function is told of the run: how far it has come, and how far it will go."""
        updates_a_round = self._updates_a_round()
        update_limits = []
        if self.progress.max_updates:
            update_limits.append(self.progress.max_updates)
        if self.progress.max_rounds:
            update_limits.append(round(self.progress.max_rounds * updates_a_round))
        max_updates = min(update_limits)

        max_prompts = max_updates / updates_a_round * self.options.prompts_per_round
        epochs_so_far = self.schedule.position.prompts / self.prompt_count
        epochs_in_all = math.ceil(max_prompts / self.prompt_count)
        return RunState(self.progress.updates, max_updates, epochs_so_far, epochs_in_all)

    def _updates_a_round(self) -> float:
        """Estimate how many updates each batch of rollouts gets: the mean so far, or at first the least possible."""
        finished_rounds = self.schedule.position.rounds
        if finished_rounds == 0:
            return self.schedule.least_updates_a_round
        return max(1.0, self.progress.updates / finished_rounds)

    def evaluate(self, update: int) -> dict[str, Any]:
        """Evaluate on the held-out prompts, and return the metrics with the number of rollouts trained on so far."""
        # The schedule's position counts only finished rounds. The present one counts too, once it has had an update.
        round = self.schedule.round
        position = round.position if round and round.updates else self.schedule.position
        rollouts = position.prompts * self.options.group_size
        return {"rollouts": rollouts} | self.held_out.evaluate(self._run_state())

    def state_dict(self, timeout: float | None) -> Checkpoint:
        """Return the loop's part of a checkpoint. `timeout` is how long to wait for a round that is sampled ahead."""
        state, tensors = self.schedule.state_dict()
        round = self.schedule.round
        drawn_so_far = round.position if round else self.schedule.position
        # `pending` is the stored name of the rollout source's state: its curricula, and any round sampled ahead.
        state["pending"] = self.rollouts.state_dict(drawn_so_far, timeout)

        if not ranks.is_main():
            tensors = {}  # The schedule's tensors are the same on every rank, so only the main one saves them.
        reference = self._moving_reference()
        if reference:  # It is no longer the starting model, so a resumed run could not rebuild it.
            tensors |= reference.state_dict()
        return Checkpoint(state, tensors)

    def load_state_dict(self, state: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Put the loop back as it was when `state_dict` was called."""
        reference = self._moving_reference()
        # The checkpoint has no reference if the run had no KL penalty until now.
        has_saved_reference = any(name.startswith("reference/") for name in tensors)
        if reference and has_saved_reference:
            reference.load_state_dict(tensors)
        self.schedule.load_state_dict(state, tensors)
        self.rollouts.load_state_dict(state["pending"])


def _sample(group: Group) -> dict[str, Any]:
    """Return a group's line of samples.jsonl."""
    return storage.json_ready(group_record(group) | thumbnails(group))
