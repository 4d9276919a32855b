"""Which batch each update is made on, and when a round is spent.

A round is gone through in passes, and a pass is one update on each of its mini-batches. After each pass the reuse rule
says whether the round is spent. With `replay`, every second pass is made over one of the rounds before. A spent round
keeps its behaviour log-probs, so the usual off-policy correction holds for it.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from reroll.algorithms.batch import Batch
from reroll.algorithms.drift import Drift
from reroll.algorithms.reuse import FreshRound, ReuseRule, ReuseState
from reroll.records import Position
from reroll.terminal import log
from reroll.training.policy import Policy
from reroll.training.rl.meter import DriftMeter
from reroll.training.rl.round import Round
from reroll.training.update.method import Method

_NO_DRIFT = Drift(ess=1.0, kl_behavior=0.0, kl_token=0.0)


@dataclass(frozen=True)
class ScheduleConfig:
    mini_batches: int
    replay: int
    lr: float
    kl_coef: float
    temperature: float


class UpdateSchedule:
    """Chooses the batch for each update, and says when a round (a batch of rollouts) has been reused enough."""

    def __init__(self, policy: Policy, method: Method, rule: ReuseRule, config: ScheduleConfig) -> None:
        self._policy = policy
        self._method = method
        self._rule = rule
        self._config = config
        self.round: Round | None = None  # None between two rounds
        self.position = Position()  # in the data, after the last finished round
        self._past_rounds: deque[Round] = deque(maxlen=config.replay)  # the newest first
        self._mini_batches_of: WeakKeyDictionary[Round, list[Batch]] = WeakKeyDictionary()
        self._gradient_sketches: tuple[Tensor, Tensor] | None = None
        # A round may have too few passes to replay every past round. The next then continues from where it stopped, so
        # that all are reached. This is False only in a run resumed from an earlier release, which began afresh.
        self._replay_continues_across_rounds = True

    @property
    def lr_factor(self) -> float:
        """What the reuse rule multiplies the learning rate by."""
        return self._rule.lr_factor

    @property
    def least_updates_a_round(self) -> int:
        """A first guess at how many updates a round gets."""
        return self._rule.planned_passes * self._config.mini_batches

    def begin(self, round: Round) -> None:
        """Start training on a new round of rollouts, and compute its advantages."""
        batch = round.batch
        if round.lag:
            # The round was sampled by older weights, which are gone, so the sampler's log-probs stand for theirs.
            batch.behavior_logp = batch.sampler_logp
        round.metrics |= self._policy.prepare(batch, self._method, self._config.mini_batches)
        self.round = round

    def next_batch(self) -> Batch:
        """Return the mini-batch for the next update, from the present round of rollouts or from a replayed past one."""
        round = self.current_round()
        age = self._replay_age(round)
        source = self._past_rounds[age - 1] if age else round
        return self._next_mini_batch(source)

    def see_gradient(self) -> None:
        """Keep sketches of the weights and the gradient, if this is the first update on new rollouts.

        Only `reuse="auto"` needs them. Call this between the backward pass and the optimiser's step.
        """
        is_wanted = self._rule.reads_gradients and self.current_round().updates == 0
        self._gradient_sketches = self._policy.optimizer.sketches() if is_wanted else None

    def count_update(self, metrics: dict[str, Any], update: int, lr_share: float) -> dict[str, Any]:
        """Count an update, and return all that is logged for it.

        If the present round of rollouts has now been reused enough, it ends, and is kept for replay. `metrics` are
        those of the backward pass and the step, `update` is its number in the run, and `lr_share` is the fraction of
        the peak learning rate that the schedule gave it.
        """
        round = self.current_round()
        age = self._replay_age(round)  # It is above 0 if this update replayed a past round.
        round.updates += 1
        if round.updates == 1:
            self._see_first_update(round, metrics)

        if self._is_spent(round, metrics, lr_share, is_replay=age > 0):
            self.round = None
            self.position = round.position
            # A round whose gradient was not finite is not worth replaying.
            if not metrics["skipped"]:
                self._past_rounds.appendleft(round)

        logged = {
            "round": round.position.rounds,
            "inner_step": round.updates - 1,
            "reuse": update / round.position.rounds / self._config.mini_batches,
            **round.metrics,
            **metrics,
        }
        if round.updates > 1:
            # The time that sampling took is logged once, with the round's first update.
            logged["sample_seconds"] = 0.0
        if self._config.replay:
            logged["replay_age"] = age
        return logged

    def meter(self) -> DriftMeter:
        """Return an object that can measure how far the policy has moved from the one that sampled the rollouts.

        It measures on the next mini-batch, which the last update did not train on if there are several.
        """
        return DriftMeter.of(self._policy, self._next_mini_batch(self.current_round()))

    def current_round(self) -> Round:
        """Return the round that is being trained on. There must be one."""
        assert self.round is not None
        return self.round

    def _next_mini_batch(self, source: Round) -> Batch:
        """Return the next mini-batch of the rollouts in `source`. They are cut into mini-batches once, and cached."""
        if source not in self._mini_batches_of:
            self._mini_batches_of[source] = source.batch.split(self._config.mini_batches)
        index = self.current_round().updates % self._config.mini_batches
        return self._mini_batches_of[source][index]

    def _replay_age(self, round: Round) -> int:
        """Return which round of rollouts the next update trains on: 0 for `round`, 1 for the one before, and so on.

        Every second pass replays a past round, and those are taken in a cycle.
        """
        passes = round.updates // self._config.mini_batches
        if passes % 2 == 0 or not self._past_rounds:
            return 0
        replays = passes // 2
        replays_a_round = self._rule.most_passes // 2
        if self._replay_continues_across_rounds and replays_a_round < self._config.replay:
            # Continue the cycle from where earlier rounds left it. Neither this round nor the first, which had nothing
            # to replay, is among those.
            replays += (round.position.rounds - 2) * replays_a_round
        return replays % len(self._past_rounds) + 1

    def _see_first_update(self, round: Round, metrics: dict[str, Any]) -> None:
        """After the first update on new rollouts, log the sampler's error, and let the reuse rule adapt."""
        batch = round.batch
        if batch.token_count and batch.sampler_logp is not None and batch.behavior_logp is not None:
            # This is how far the sampler's log-probs are from the trainer's, for the same tokens.
            gap = float((batch.behavior_logp - batch.sampler_logp).abs().mean())
            # A sampling server has already logged its own figure, since its rollouts may be from older weights.
            round.metrics.setdefault("sampler_gap", gap)
        if not self._method.objective.sampler_correction:
            batch.sampler_logp = None  # Nothing reads them again, so checkpoints need not store them.
        if self._gradient_sketches and not metrics["skipped"]:
            weights, gradient = self._gradient_sketches
            mean_length = max(1.0, batch.token_count / max(1, len(batch.rewards)))
            entropy = metrics["entropy"] or 0.0  # It is None if every episode failed.
            fresh_round = FreshRound(
                weights, gradient, mean_length, entropy, batch.group_rewards(), self._has_signal(round)
            )
            round.metrics |= self._rule.see_fresh_round(fresh_round)

    def _has_signal(self, round: Round) -> bool:
        """Whether some advantage of a round is not zero, or a user's loss may need none."""
        advantages = round.batch.advantages
        assert advantages is not None
        return self._method.user_loss is not None or bool(advantages.any())

    def _is_spent(self, round: Round, metrics: dict[str, Any], lr_share: float, is_replay: bool) -> bool:
        """Whether to stop training on `round` after this update. The reuse rule is asked only at the end of a pass.

        `is_replay` says that the update was on a past round, so that its `metrics` say nothing of this one.
        """
        passes, updates_into_pass = divmod(round.updates, self._config.mini_batches)
        if updates_into_pass:
            return False
        # After a skipped step, the same weights would give the same gradient again.
        if metrics["skipped"] or not round.batch.token_count:
            return True

        if is_replay:
            drift = _NO_DRIFT  # The update measured the drift from an earlier round, and not from this one.
        else:
            drift = Drift(metrics["ess"], metrics["kl_behavior"], metrics["kl_token"])
        state = ReuseState(
            passes=passes,
            drift=drift,
            run_fraction=round.run_fraction,
            meter=self.meter(),
            lag=round.lag,
            updates_a_pass=self._config.mini_batches,
            lr_share=lr_share,
            is_of_earlier_round=is_replay,
            has_signal=self._has_signal(round),
        )
        return self._rule.is_spent(state)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the schedule's part of a checkpoint, as JSON values and tensors.

        The key "reuse" has the reuse rule's state, "round" the rollouts in use, and "replay" the past rounds. `lr` and
        `kl_coef` are stored so that a resumed run can tell whether the user has changed them.
        """
        state: dict[str, Any] = {
            "lr": self._config.lr,
            "kl_coef": self._config.kl_coef,
            "position": self.position.state_dict(),
            "reuse": self._rule.state_dict(),
            "round": None,
            "replay": [],
            "replay_rotates": self._replay_continues_across_rounds,
        }
        tensors = self._rule.tensors()
        if self.round:
            state["round"], round_tensors = self.round.state_dict("round")
            tensors |= round_tensors
        for index, past_round in enumerate(self._past_rounds):
            past_state, past_tensors = past_round.state_dict(f"replay/{index}")
            state["replay"].append(past_state)
            tensors |= past_tensors
        return state, tensors

    def load_state_dict(self, state: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Restore the position in the data, the reuse rule ("reuse"), the rollouts in use and those kept for replay."""
        self.position = Position.from_state_dict(state["position"])
        self._replay_continues_across_rounds = state["replay_rotates"]
        self._rule.load_state_dict(state["reuse"])
        self._rule.load_tensors(tensors)
        # The rule had tuned its multiplier for the old learning rate, so a new rate starts without one.
        if state["lr"] != self._config.lr and self._rule.lr_factor > 1:
            log.warning("The rate starts again from lr, and may rise again. --lr-boost 1 holds it there.")
            self._rule.lr_factor = 1.0

        # A checkpoint of an earlier release has None here, which counts as unchanged.
        has_new_kl_coef = state["kl_coef"] not in (None, self._config.kl_coef)
        if state["round"]:
            self.round = self._restored(state["round"], tensors, "round", has_new_kl_coef)
        for index, past_state in enumerate(state["replay"]):
            self._past_rounds.append(self._restored(past_state, tensors, f"replay/{index}", has_new_kl_coef))

    def _restored(
        self, state: dict[str, Any], tensors: Mapping[str, Tensor], prefix: str, has_new_kl_coef: bool
    ) -> Round:
        """Rebuild a round of rollouts from a checkpoint, whose tensors for it have names that begin with `prefix`.

        If the resumed run turns the KL penalty on, the reference's log-probs are computed now. If the penalty is part
        of the advantages and has changed, those are computed again.
        """
        round = Round.from_state_dict(state, tensors, prefix, self._config.temperature)
        batch = round.batch
        method = self._method
        batch.is_dense = method.is_dense
        lacks_reference = method.needs_reference and batch.reference_logp is None
        if method.advantage.has_kl_penalty and (has_new_kl_coef or lacks_reference):
            self._policy.prepare(batch, method, self._config.mini_batches)
        elif lacks_reference:
            batch.reference_logp = self._policy.reference_log_probs(batch)
        return round
