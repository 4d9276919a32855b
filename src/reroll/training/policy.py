"""`reroll.Policy`: a model that samples, differentiates and steps. `train` is written on it, and so is your own loop.

policy = reroll.Policy.load("HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=16)
groups = policy.sample(prompts, group_size=8, max_new_tokens=64, seed=0)
for group in groups:
    for episode in group.episodes:
        episode.reward = score(episode.text)
policy.backward(groups, advantage="rloo")
policy.step(lr=1e-4)
policy.save("my-model")
"""

import os
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from reroll.algorithms.batch import Batch
from reroll.errors import InputError
from reroll.models.language_model import LanguageModel, StartingWeights
from reroll.models.memory.out_of_memory import MicroBatchSize
from reroll.models.memory.planning import Plan
from reroll.models.setup import ModelSetup
from reroll.options.policy import BackwardOptions, PolicyOptions, SampleOptions, StepOptions
from reroll.records import Group
from reroll.rollouts.single_turn import single_turn_groups
from reroll.sampling.builtin import BuiltinSampler
from reroll.sampling.interface import Sampler, SamplingParams, make_requests
from reroll.training.own_loop.checks import check_prompts_fit, checked_groups, read_prompts
from reroll.training.own_loop.loading import load_for_training, save_to
from reroll.training.own_loop.memory import ScoredSequences
from reroll.training.update.frozen import FrozenModel
from reroll.training.update.learner import Learner
from reroll.training.update.method import Method
from reroll.training.update.optimizer import Optimizer

# A loop often takes turns between two sets of sampling settings, one to train and one to evaluate.
_SAMPLERS_KEPT = 2


class Policy:
    """A language model that is being trained by RL. Make one with `Policy.load`."""

    def __init__(
        self,
        network: LanguageModel,
        setup: ModelSetup,
        plan: Plan,
        optimizer: Optimizer,
        micro_batch_size: MicroBatchSize,
        make_sampler: Callable[[SamplingParams], Sampler] | None = None,
    ) -> None:
        self.network = network
        self.setup = setup
        self.optimizer = optimizer
        # The model that the KL is measured from. It is made when a method first needs it.
        self.reference: StartingWeights | FrozenModel | None = None
        self._micro_batch_size = micro_batch_size
        self._learner = Learner(network, micro_batch_size)
        self._make_sampler = make_sampler or (lambda params: BuiltinSampler(network, params, plan))
        self._samplers: dict[SamplingParams, Sampler] = {}
        self._scored = ScoredSequences()
        self._id = uuid.uuid4().hex
        self._sample_calls = 0
        self._has_gradient = False
        self._seed = 0

    # The interface for a loop of your own.

    @classmethod
    def load(cls, model: Any, **options: Any) -> Self:
        """Load a model to train. It takes `train`'s options for the model, the hardware, LoRA and the optimiser."""
        resolved = PolicyOptions.resolve(None, {"model": model, **options})
        policy = cls(*load_for_training(resolved))
        policy._seed = resolved.seed
        if policy.network.is_adapted:
            # Only the adapters are kept twice, so this costs little even if no KL is ever asked for.
            policy.reference = StartingWeights(policy.network)
        return policy

    def sample(self, prompts: Iterable[Any], **options: Any) -> list[Group]:
        """Draw a group of episodes for each prompt, which is a text, a chat or a row of data.

        It takes `group_size`, `max_new_tokens`, `temperature`, `stop` and `seed`. Without a seed, each call draws anew.
        """
        resolved = SampleOptions.resolve(None, options)
        data = read_prompts(prompts, self.setup.encoder.images.sees_images)
        if self._sample_calls == 0:
            data.note_unseen_images()
        self._use_format_of(is_chat=data.is_chat)
        setup = self._setup_with_limit(resolved.max_new_tokens)
        params = resolved.pick(SamplingParams, max_new_tokens=setup.max_new_tokens, top_p=1.0, top_k=0)
        check_prompts_fit(data, setup)
        encoded = setup.prompts(data)

        self._sample_calls += 1
        if resolved.seed is None:
            # The number of this call enters the seed, so that each call draws anew and a rerun repeats them all.
            requests = make_requests(encoded, resolved.group_size, self._seed, "call", self._sample_calls)
        else:
            requests = make_requests(encoded, resolved.group_size, resolved.seed)
        completions = self.sampler(params).sample(requests)
        return single_turn_groups(setup.encoder, encoded, completions, params.temperature, self._weights_name)

    def backward(self, groups: Iterable[Group], **options: Any) -> dict[str, Any]:
        """Add the gradient of the RL loss on these groups to the weights, and return its metrics.

        It takes `train`'s options for the objective, but has no KL penalty unless one is asked for. Groups that were
        drawn before the last step are corrected from the policy that drew them.
        """
        resolved = BackwardOptions.resolve(None, options)
        method = Method.of(resolved, resolved.max_new_tokens or self._last_max_new_tokens())
        groups = checked_groups(groups)
        if resolved.compares_within_groups and all(len(group.episodes) < 2 for group in groups):
            raise InputError(
                "groups: a group of 1 has nothing to compare. Sample with a group_size of 2 or more."
            )

        batch = self._batch_with_known_log_probs(groups, method)
        metrics = self.prepare(batch, method)
        metrics |= self.differentiate(batch, method)
        self._scored.remember(groups, batch)

        rewards = [reward for reward in batch.rewards if reward is not None]
        mean_reward = sum(rewards) / len(rewards) if rewards else None
        return {"reward": mean_reward, **metrics}

    def step(self, lr: float | None = None) -> dict[str, Any]:
        """Update the weights with the accumulated gradient, and clear it. `lr` defaults to that of `load`."""
        lr = StepOptions.resolve(None, {"lr": lr}).lr
        if not self._has_gradient:
            raise InputError("step: there is no gradient to step with. Call `backward` first.")
        self._has_gradient = False
        return self.optimizer.step(lr)._asdict()

    def save(self, folder: str | os.PathLike[str], adapter: bool = False) -> Path:
        """Write the model and its tokenizer, for `from_pretrained`. With `adapter`, write the LoRA adapter alone."""
        return save_to(Path(folder).expanduser(), self.network, self.setup.encoder, adapter)

    # The same steps on a `Batch`, which `train` keeps between updates.

    def sampler(self, params: SamplingParams) -> Sampler:
        """The sampler that draws from the present weights, with these settings."""
        # The samplers are kept in the order of their last use, so this one is taken out and put back at the end.
        sampler = self._samplers.pop(params, None)
        if sampler is None:
            if len(self._samplers) == _SAMPLERS_KEPT:
                least_recent = next(iter(self._samplers))
                self._samplers.pop(least_recent).close()
            sampler = self._make_sampler(params)
        self._samplers[params] = sampler
        return sampler

    def prepare(self, batch: Batch, method: Method, parts: int = 1) -> dict[str, float]:
        """Give a batch its advantages, and any log-probs that they need. Returns the advantage's own metrics.

        `parts` is the number of mini-batches. Behaviour log-probs, those under the weights that sampled the batch,
        usually come from its first update. With several mini-batches they are computed now, before the weights move.
        """
        batch.is_dense = method.is_dense
        if not batch.token_count:
            batch.advantages = torch.zeros(0, dtype=torch.float64)
            return {}

        def score_by_parts(score: Callable[[Batch], Tensor]) -> Tensor:
            """Score each part in the micro-batches that its update will have, so that both round alike."""
            return torch.cat([score(part) for part in batch.split(parts)])

        if method.needs_reference and batch.reference_logp is None:
            batch.reference_logp = score_by_parts(self.reference_log_probs)
        behavior_logp = batch.behavior_logp
        if behavior_logp is None and method.advantage.needs_behavior:
            behavior_logp = score_by_parts(self.log_probs)
        batch.advantages, metrics = method.advantage.estimate(batch, behavior_logp)
        if parts > 1:
            if behavior_logp is None:
                behavior_logp = score_by_parts(self.log_probs)
            batch.behavior_logp = behavior_logp
        return metrics

    def differentiate(self, batch: Batch, method: Method) -> dict[str, Any]:
        """Add the gradient of a prepared batch's loss to the weights, and return its metrics."""
        metrics = self._learner.backward(batch, method)
        self._has_gradient = True
        return metrics

    def log_probs(self, batch: Batch) -> Tensor:
        """The present policy's log-prob of each trained token."""
        return self._learner.log_probs(batch)

    def reference_log_probs(self, batch: Batch) -> Tensor:
        """The reference's log-prob of each trained token."""
        if self.reference is None:
            self.reference = self._starting_model()
        if isinstance(self.reference, FrozenModel):
            return self.reference.log_probs(batch.token_groups, batch.temperature)
        with self.reference.in_place_of_policy():
            return self.log_probs(batch)

    def close(self) -> None:
        """Close all samplers, which ends any connection to a sampling server."""
        while self._samplers:
            _, sampler = self._samplers.popitem()
            sampler.close()

    @property
    def _weights_name(self) -> str:
        """A name that changes whenever the weights may have changed."""
        return f"{self._id}:{self.optimizer.steps}"

    def _starting_model(self) -> StartingWeights | FrozenModel:
        """Return the untrained model, as the KL's reference: a copy of the weights, or after any step a fresh load."""
        if self.optimizer.steps == 0:
            return StartingWeights(self.network)
        frozen = FrozenModel(self.setup.source, self.setup, longest=None)
        frozen.load(self._micro_batch_size)
        return frozen

    def _setup_with_limit(self, max_new_tokens: int | None) -> ModelSetup:
        """The model's setup with another limit on a completion's tokens. None keeps the limit that `load` got."""
        if max_new_tokens is None:
            return self.setup
        config = replace(self.setup.config, max_new_tokens=max_new_tokens)
        return replace(self.setup, config=config)

    def _batch_with_known_log_probs(self, groups: list[Group], method: Method) -> Batch:
        """Lay groups out as a batch, with the log-probs that earlier calls of `backward` have worked out for them."""
        batch = Batch.of(groups)
        if method.needs_reference:
            batch.reference_logp = self._scored.reference_logp(groups)
        score_now = partial(self.log_probs, batch)
        batch.behavior_logp = self._scored.behavior_logp(groups, self._weights_name, score_now)
        return batch

    def _last_max_new_tokens(self) -> int:
        """The limit on a completion's tokens in the last call of `sample`, or the model's default before any."""
        # The samplers are keyed by their settings, with the most recently used one last.
        latest = next(reversed(self._samplers), None)
        return latest.max_new_tokens if latest else self.setup.max_new_tokens

    def _use_format_of(self, is_chat: bool) -> None:
        """Switch to the chat template, and stop at the end of a turn, the first time that the prompts are chats."""
        if is_chat and not self.setup.encoder.is_chat:
            self.setup = self.setup.for_chats()
            self.network.source = replace(self.network.source, stop_ids=self.setup.source.stop_ids)
            self.close()  # The samplers that exist do not know the new stop token.
        if self._sample_calls == 0:
            self.setup.note_unused_template()
