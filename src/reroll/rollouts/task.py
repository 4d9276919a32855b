"""A task: how its rows become prompts, how an episode is run, and how it is rewarded."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from reroll import seeds
from reroll.data.examples import Data
from reroll.distributed import ranks
from reroll.models.setup import ModelSetup
from reroll.records import Completion, Episode, Group, Prompt
from reroll.rewards.base import RunState
from reroll.rewards.combined import Rewards
from reroll.rollouts.interaction import Interaction, planned_prompts
from reroll.rollouts.runner import EpisodeRunner
from reroll.rollouts.scoring import GroupScorer
from reroll.rollouts.single_turn import single_turn_groups
from reroll.sampling.interface import Request, Sampler, SamplingParams, make_requests
from reroll.sampling.narrowed import NarrowedSampler, narrowed

_NOT_TRAINING = RunState()
_COMPLETIONS_AT_ONCE = 4096
_IMAGE_PROMPTS_AT_ONCE = 256  # A reward may decode the images of all that it is given.


class Task:
    """A kind of problem. Training, evaluation and the making of preference pairs get their scored groups from it."""

    def __init__(
        self,
        setup: ModelSetup,
        params: SamplingParams,
        rewards: Rewards,
        interaction: Interaction | None = None,
        in_lockstep: bool = False,
        name: str = "",
    ) -> None:
        """Set up a task, whose episodes have one turn unless there is an `interaction`.

        With `in_lockstep`, all episodes take each turn together, so that even the sampler's rounding repeats.
        """
        self.name = name
        self.params = params
        self.rewards = rewards
        self._setup = setup
        self._interaction = interaction
        self._runner = interaction.runner(setup, params, in_lockstep) if interaction else None

    @property
    def is_single_turn(self) -> bool:
        return self._runner is None

    def prompts(self, data: Data, source: str = "") -> list[Prompt]:
        """Tokenize rows as prompts, with any tools' schemas. `source` names their data set, if the task has several."""
        if self._interaction:
            data = self._interaction.with_tools(data)
        prompts = self._setup.prompts(data)
        if self.name or source:
            prompts = [replace(prompt, task=self.name, source=source) for prompt in prompts]
        return prompts

    def requests(self, prompts: list[Prompt], group_size: int, seed: int) -> list[Request]:
        """Return what a sampler is asked for these prompts, with the task's own length and stop texts."""
        return [narrowed(request, self.params) for request in make_requests(prompts, group_size, seed)]

    def planned_prompts(self, prompts: list[Prompt]) -> list[Prompt]:
        """Return the prompts that memory is planned for: these, and the longest that an agent may send."""
        return planned_prompts(prompts, self._setup, self._interaction)

    def rollouts(
        self,
        sampler: Sampler,
        prompts: list[Prompt],
        group_size: int,
        seed: int,
        state: RunState = _NOT_TRAINING,
        on_progress: Callable[[float], None] | None = None,
        drawn: list[list[Completion]] | None = None,
    ) -> list[Group]:
        """Return a scored group for each prompt. `drawn` has the completions, if they were sampled ahead of time.

        The sampler may be one that tasks share, which allows longer completions than this task does.
        """
        sampler = NarrowedSampler(sampler, self.params)
        requests = make_requests(prompts, group_size, seed)

        # The prompts go in chunks, so that a large evaluation does not hold all its episodes open together.
        episodes_at_once = self._runner.episodes_at_once if self._runner else _COMPLETIONS_AT_ONCE
        prompts_at_once = max(1, episodes_at_once // group_size)
        if any(prompt.example.images for prompt in prompts):
            prompts_at_once = min(prompts_at_once, _IMAGE_PROMPTS_AT_ONCE)

        groups: list[Group] = []
        for start in range(0, len(prompts), prompts_at_once):
            chunk = slice(start, start + prompts_at_once)
            reward_seed = seeds.derive(seed, "reward", start)
            scorer = GroupScorer(self.rewards, self._setup.encoder, state, reward_seed)
            if self._runner:
                scored = self._several_turns(self._runner, sampler, prompts[chunk], requests[chunk], scorer)
            else:
                completions = drawn[chunk] if drawn else sampler.sample(requests[chunk])
                scored = self._single_turns(prompts[chunk], completions, scorer)

            logged = scorer.logged_on_all_ranks()
            groups += [replace(group, logged=logged) for group in scored]
            if on_progress:
                on_progress(len(groups) / len(prompts))
        return groups

    def greedy_rollouts(
        self,
        sampler: Sampler,
        prompts: list[Prompt],
        seed: int,
        state: RunState = _NOT_TRAINING,
        on_progress: Callable[[float], None] | None = None,
    ) -> list[Group]:
        """Return a scored group of one greedy episode for each prompt.

        Its environment starts as it does in `rollouts` with the same `seed`.
        """
        # A greedy reply that breaks an environment may do so on every row. That is a result, and must not end a run.
        unwatched = self._runner.failures.paused() if self._runner else nullcontext()
        with sampler.decoding_greedily(), unwatched:
            return self.rollouts(sampler, prompts, 1, seed, state, on_progress)

    def _single_turns(
        self, prompts: list[Prompt], completions: list[list[Completion]], scorer: GroupScorer
    ) -> list[Group]:
        """Turn completions into scored groups. The ranks divide the scoring by token count, and all get every group."""

        def score_share(indices: list[int]) -> list[list[Episode]]:
            own_prompts = [prompts[index] for index in indices]
            own_completions = [completions[index] for index in indices]
            groups = single_turn_groups(
                self._setup.encoder, own_prompts, own_completions, self.params.temperature
            )
            scorer.score(groups)
            return [group.episodes for group in groups]

        costs = []
        for completions_of_prompt in completions:
            costs.append(sum(len(completion.ids) for completion in completions_of_prompt))
        with self.rewards.unsharded():
            episodes_by_prompt = ranks.map_balanced(costs, score_share)
        return [Group(prompt, episodes) for prompt, episodes in zip(prompts, episodes_by_prompt, strict=True)]

    def _several_turns(
        self,
        runner: EpisodeRunner,
        sampler: Sampler,
        prompts: list[Prompt],
        requests: list[Request],
        scorer: GroupScorer,
    ) -> list[Group]:
        """Run and score the episodes. A group is scored on the rank that ran it, where its environments are."""
        if scorer.state.global_step > 0:  # An update has been made, perhaps before a resume.
            runner.failures.note_earlier_success()
        with self.rewards.unsharded():
            groups = runner.run(sampler, prompts, requests, scorer.score)
        scorer.logged["wait_seconds"] = runner.waited_seconds
        return groups
