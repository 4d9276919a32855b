"""The built-in sampler, which draws from the very weights that are being trained.

It shares the requests out among the ranks, has its model's `Decoder` draw the tokens, and turns them into text.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from reroll.distributed import ranks
from reroll.images.tokens import has_images
from reroll.kernels.interface import Distribution
from reroll.models.devices import Placement
from reroll.models.language_model import LanguageModel
from reroll.models.memory.planning import Overrides, Plan, make_plan
from reroll.models.memory.workload import Workload
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.models.setup import ModelSetup
from reroll.records import Completion, Prompt
from reroll.sampling.engine.decoder import choose_decoder
from reroll.sampling.engine.graphs import MAX_ROWS
from reroll.sampling.first_image import LeftFastPath, WatchedTurns
from reroll.sampling.interface import Groups, OpenTurns, Request, Sampler, SamplingParams, T, Turns
from reroll.sampling.rows import DecodeRow
from reroll.sampling.stopping import PARTIAL_CHARACTER, StopCriteria


class BuiltinSampler(Sampler):
    def __init__(self, policy: LanguageModel, params: SamplingParams, plan: Plan) -> None:
        self.policy = policy
        self._params = params
        is_fp16 = policy.compute_dtype == torch.float16
        self._criteria = StopCriteria(policy.source.tokenizer, policy.source.stop_ids, params, is_fp16)
        self._plan = plan
        self._is_greedy = False
        self._choose_decoder()

    @classmethod
    def load(
        cls, setup: ModelSetup, params: SamplingParams, prompts: Sequence[Prompt], samples: int
    ) -> "BuiltinSampler":
        """Load a model that will not be trained, with its memory planned for `samples` completions of each prompt."""
        if any(has_images(prompt.ids) for prompt in prompts):
            setup = setup.expecting_images(True)
        lengths = [(len(prompt.ids), params.max_new_tokens) for prompt in prompts]
        batches = math.ceil(len(prompts) * samples / MAX_ROWS)
        prompts_per_batch = max(1, len(prompts) // batches)
        workload = Workload(lengths, prompts_per_batch, samples, samples=True, batches=batches)
        config = setup.config
        overrides = Overrides(
            config.device.given_micro_batch_tokens, config.compile, device_memory=config.device_memory
        )

        def plan_and_load(placement: Placement) -> tuple[Plan, LanguageModel]:
            plan = make_plan(setup.source, placement, overrides, workload, None)
            return plan, LanguageModel(
                setup.source, placement, long_sequences=plan.long_sequences, longest=workload.longest
            )

        plan, policy = setup.placement.load(plan_and_load)
        selfcheck_scoring(policy)
        return cls(policy, params, plan)

    def sample(self, requests: Sequence[Request]) -> Groups:
        """Draw a group of completions for each request. The ranks share the work, and each gets all the groups."""
        self._prepare_for(requests)

        def complete_share(indices: list[int]) -> Groups:
            return self._complete([requests[index] for index in indices])

        return self._by_rank(requests, complete_share)

    def stream(self, request: Request, show: Callable[[str], None]) -> Completion:
        """Draw one completion, and call `show` with its text so far whenever that grows."""

        def show_so_far(row: DecodeRow) -> None:
            text = self._criteria.completion(row.prompt.ids, row.ids, logp=[]).text
            show(text.rstrip(PARTIAL_CHARACTER))

        self._prepare_for([request])
        self._criteria.watcher = show_so_far
        try:
            (group,) = self._complete([request])
        finally:
            self._criteria.watcher = None
        (completion,) = group
        show(completion.text)
        return completion

    def in_turns(
        self, requests: Sequence[Request], work: Callable[[list[int], OpenTurns], list[T]]
    ) -> list[T]:
        """Run episodes of several turns, split among the ranks, and return a result for each request on every rank.

        `work` runs this rank's episodes. It gets their requests' indices, and a function that opens a decoding session.
        """
        self._prepare_for(requests)

        def run_share(indices: list[int]) -> list[T]:
            if self.policy.source.placeholder_id is None:
                return work(indices, self._decoder.open_turns)
            try:
                return work(indices, self._open_watched_turns)
            except LeftFastPath:
                self._choose_decoder()
                return work(indices, self._decoder.open_turns)

        return self._by_rank(requests, run_share)

    @contextmanager
    def decoding_greedily(self) -> Iterator[None]:
        """Within this, the decoder takes the likeliest token at every step."""
        self._set_greedy(True)
        try:
            yield
        finally:
            self._set_greedy(False)

    def _set_greedy(self, is_greedy: bool) -> None:
        self._is_greedy = is_greedy
        self._decoder.set_greedy(is_greedy)

    def _choose_decoder(self) -> None:
        """Make the decoder that suits what is now known of the model."""
        params = self._params
        distribution = Distribution(params.temperature, params.top_k, params.top_p)
        self._findings = self.policy.runtime.findings
        self._decoder = choose_decoder(self.policy, distribution, self._criteria, self._plan)
        self._decoder.set_greedy(self._is_greedy)

    def _prepare_for(self, requests: Sequence[Request]) -> None:
        """Check the model if these requests have its first images, and follow it if it has left the fast path."""
        if any(has_images(request.prompt) for request in requests):
            self.policy.expect_images()
        if self.policy.runtime.findings is not self._findings:
            self._choose_decoder()

    @contextmanager
    def _open_watched_turns(self, requests: Sequence[Request]) -> Iterator[Turns]:
        """Open a decoding session in which an image may come at any turn, and has the model checked first."""

        def check_model() -> None:
            self.policy.expect_images()
            if self.policy.runtime.findings is not self._findings:
                raise LeftFastPath

        with self._decoder.open_turns(requests) as turns:
            yield WatchedTurns(turns, on_image=check_model)

    def _by_rank(self, requests: Sequence[Request], work: Callable[[list[int]], list[T]]) -> list[T]:
        """Call `work` with the indices of this rank's share of the requests, and gather a result for each request.

        The weights are unsharded meanwhile, so no rank waits on another until all are done.
        """
        costs = [len(request.prompt) + request.count * self._params.max_new_tokens for request in requests]
        with self.policy.unsharded():
            return ranks.map_balanced(costs, work)

    def _complete(self, requests: Sequence[Request]) -> Groups:
        """Draw all these requests on this rank, and return a group of completions for each."""
        return self._criteria.completions(self._decoder.generate(requests))
