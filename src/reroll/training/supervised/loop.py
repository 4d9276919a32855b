"""The loop of SFT, preference training and reward models. They differ only in their loss."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from reroll.data.order import Shuffled
from reroll.distributed import ranks
from reroll.models.forward.packing import MicroBatch
from reroll.models.memory.out_of_memory import MicroBatchSize
from reroll.models.memory.workload import Workload
from reroll.models.network import Network
from reroll.options.training import SupervisedOptions
from reroll.records import TokenGroup
from reroll.runs.folder import Run
from reroll.runs.progress import Progress
from reroll.training.session.session import Session
from reroll.training.session.state import Trainer
from reroll.training.setup.inputs import Inputs
from reroll.training.setup.job import Job

Sample = list[TokenGroup]  # one row of the data, as token ids. A chat may take several sequences.


@dataclass(frozen=True)
class Loss:
    """A supervised loss, as sums and a count, so that its mean does not depend on how a batch is cut."""

    # It gives `loss` and any other figures, each added up over a micro-batch.
    sums: Callable[[MicroBatch], dict[str, Tensor]]
    # It gives the number of terms that a group adds to those sums: its tokens, or one pair.
    count: Callable[[TokenGroup], int]


@dataclass(frozen=True)
class SupervisedTrainer(Trainer):
    """Measures a supervised loss on batches to train on, and on the held-out data."""

    network: Network
    loss: Loss
    held_out: Sequence[Sample]
    micro_batch_size: MicroBatchSize

    def measure(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Return the mean loss and its other metrics over `samples`. If gradients are enabled, also backpropagate."""
        groups = [group for sample in samples for group in sample]
        count = sum(self.loss.count(group) for group in groups)

        def run_micro_batches() -> dict[str, float]:
            return self.micro_batch_size.run(lambda max_tokens: self._add_up(groups, count, max_tokens))

        if torch.is_grad_enabled():
            own_totals = self.network.with_gradient(run_micro_batches)
        else:
            own_totals = run_micro_batches()

        totals_by_rank = ranks.all_gather(own_totals)
        means = {}
        for name in totals_by_rank[0]:
            # A rank that got no data has no totals.
            total = sum(totals.get(name, 0) for totals in totals_by_rank)
            means[name] = total / count
        return means

    def _add_up(self, groups: list[TokenGroup], count: int, max_tokens: int) -> dict[str, float]:
        """Add up the figures of this rank's micro-batches, and backpropagate the loss if gradients are on.

        `count` is the number of terms in the whole batch's loss, and `max_tokens` is the size of a micro-batch.
        """
        self.network.module.zero_grad()  # This may be a retry, after running out of memory.
        totals: dict[str, Any] = defaultdict(float)
        for batch in self.network.micro_batches(groups, max_tokens, keep_groups=True):
            sums = self.loss.sums(batch)
            # A padding micro-batch only keeps a sharded rank in step with the others.
            weight = 0.0 if batch.is_padding else 1 / count
            if torch.is_grad_enabled():
                self.network.backward(sums["loss"] * weight)
            for name, value in sums.items():
                totals[name] += 0.0 if batch.is_padding else value.detach()
        return {name: float(total) for name, total in totals.items()}

    @torch.no_grad()
    def evaluate(self, update: int) -> dict[str, Any]:
        """The loss's figures on the held-out data. The score is minus the loss, so that higher is better."""
        figures = self.measure(self.held_out)
        return {"score": -figures["loss"], "score_stderr": None, **figures, "rows": len(self.held_out)}


def make_job(
    options: SupervisedOptions,
    inputs: Inputs,
    groups: Sequence[TokenGroup],
    reference: bool = False,
    head: bool = True,
) -> Job:
    """Plan the memory and the length of a supervised run on the tokenised `groups`.

    `reference` says that the loss needs the starting weights too. `head` says that the model predicts tokens, as all
    but a reward model do, and so needs memory for logits.
    """
    workload = _workload(options, groups, head)
    if head:
        lora = replace(inputs.lora, taught_tokens=_taught_tokens(inputs, groups))
        inputs = replace(inputs, lora=lora)
    epochs = options.epochs
    if epochs is None and options.updates is None:
        epochs = 1
    return Job(options, inputs, workload, reference, epochs=epochs)


def _workload(options: SupervisedOptions, groups: Sequence[TokenGroup], head: bool) -> Workload:
    """Describe the batches that these groups will make, for the memory plan."""
    lengths = []
    longest_text = 0
    for group in groups:
        completion_lengths = [len(completion) for completion in group.completions]
        lengths.append((len(group.prompt), int(fmean(completion_lengths))))
        longest_text = max(longest_text, len(group.prompt) + max(completion_lengths))
    return Workload(
        lengths=lengths,
        prompts=options.batch_size,
        group_size=len(groups[0].completions),
        samples=False,
        batches=_count_updates(options, len(groups)),
        head=head,
        longest_text=longest_text,
    )


def _taught_tokens(inputs: Inputs, groups: Sequence[TokenGroup]) -> tuple[int, ...]:
    """Return the ids of the special tokens that the data trains the model to write, such as the end of a turn.

    They affect which weights get LoRA adapters, so a resumed run keeps the ids with which it began.
    """
    if inputs.previous:
        return tuple(inputs.previous.info.get("taught_tokens", ()))
    source = inputs.setup.source
    special = {*source.tokenizer.added_tokens_decoder, *source.stop_ids}
    trained: set[int] = set()
    for group in groups:
        for index, ids in enumerate(group.completions):
            trained.update(compress(ids, group.mask_of(index)))
    return tuple(sorted(special & trained))


def fit(
    job: Job,
    options: SupervisedOptions,
    network: Network,
    loss: Loss,
    samples: Sequence[Sample],
    held_out: Sequence[Sample],
) -> Run:
    """Train on shuffled batches of `samples` until the run's length is reached. An epoch's last batch may be short."""
    order = Shuffled(samples, options.seed)
    batches_per_epoch = math.ceil(len(samples) / options.batch_size)
    progress = Progress(_count_updates(options, len(samples)))
    trainer = SupervisedTrainer(network, loss, held_out, job.micro_batch)
    optimizer = job.optimizer_for(network)

    def loop(session: Session) -> None:
        while not progress.finished:
            started = time.perf_counter()
            epoch, batch_number = divmod(progress.updates, batches_per_epoch)
            start_in_epoch = batch_number * options.batch_size
            size = min(options.batch_size, len(samples) - start_in_epoch)
            batch = order.take(epoch * len(samples) + start_in_epoch, size)
            figures = trainer.measure(batch)  # This also leaves the gradient on the weights.

            lr_share = job.lr_schedule.share(progress.updates + 1, progress.fraction())
            figures |= optimizer.step(job.lr_schedule.peak * lr_share)._asdict()
            session.record({"epoch": epoch + 1, **figures, "update_seconds": time.perf_counter() - started})

    return Session(job, network, optimizer, trainer, progress).run(loop)


def _count_updates(options: SupervisedOptions, sample_count: int) -> int:
    """The run's length: `updates` or `epochs`, whichever ends first, and one epoch if neither is given."""
    updates_per_epoch = math.ceil(sample_count / options.batch_size)
    limits = []
    if options.updates:
        limits.append(options.updates)
    if options.epochs:
        limits.append(options.epochs * updates_per_epoch)
    return min(limits, default=updates_per_epoch)
