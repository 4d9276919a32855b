"""A run that is ready to start: its options, its plan, and the description of both that becomes run.json."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch

from reroll.algorithms.schedules import LrSchedule
from reroll.distributed import ranks
from reroll.errors import InputError
from reroll.models.devices import Placement, seed_everything
from reroll.models.memory.footprint import Footprint, MemoryModel
from reroll.models.memory.notices import describe_plan, what_would_be_faster
from reroll.models.memory.out_of_memory import MicroBatchSize
from reroll.models.memory.planning import make_plan
from reroll.models.memory.workload import Training, Workload
from reroll.models.network import Network
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.options.stage import TrainingOptions
from reroll.runs.advice import about_dry_run, about_settings, about_tasks
from reroll.runs.display import Display
from reroll.runs.folder import FORMAT_VERSION, Run
from reroll.terminal import log, printable
from reroll.training.callbacks import Callbacks
from reroll.training.setup.description import describe_run
from reroll.training.setup.host import HostPlan, plan_host
from reroll.training.setup.inputs import Inputs
from reroll.training.setup.resuming import check_same_run, kept_choices
from reroll.training.setup.weights import default_lr
from reroll.training.update.optimizer import Optimizer
from reroll.training.update.update_rules import check_optimizer

N = TypeVar("N", bound=Network)


class Job:
    """A checked and planned run whose weights have not loaded yet.

    `options` stay as the user gave them. What was chosen where they left it open is in `info["options"]`.
    """

    def __init__(
        self, options: TrainingOptions, inputs: Inputs, workload: Workload, reference: bool, **settled: Any
    ) -> None:
        """Describe a run, check that it may go on from any earlier one, and plan its memory.

        The data must already be tokenised. `reference` says whether the starting weights are kept for a KL, and
        `settled` has the values that the stage chose for options that were left open.
        """
        self.options = options
        self.inputs = inputs
        self._source = inputs.setup.source
        self._placement = inputs.setup.placement
        if inputs.previous and inputs.previous.info.get("precision") == "fp32":
            self._placement = self._placement.fallback  # A run keeps the precision that was chosen for it.
        self._reference = reference
        self._shards = ranks.world_size() if self._placement.shard else 1

        lora_rank = inputs.lora.lora_rank
        lr = options.lr
        if lr is None:
            lr = default_lr(options.base_lr, self._source.width, lora_rank)
        self.lr_schedule = LrSchedule(lr, options.lr_schedule, options.warmup_updates)

        settled |= {"out": str(inputs.out), "lr": lr, "lora_rank": lora_rank}
        self.info = describe_run(options, inputs, settled)
        check_same_run(inputs.previous, self.info, options.is_steered)
        self.callbacks = Callbacks(options.callbacks)
        check_optimizer(options, self._placement.shard)

        reward_model = inputs.reward_metadata.get("reward_model", {})
        frozen_weights = workload.reward_model_weights + reward_model.get("parameters", 0)
        self._workload = replace(workload, reward_model_weights=frozen_weights)
        self.micro_batch = MicroBatchSize(tokens=0, sharded=self._placement.shard)  # The plan sets its size.
        self._plan_memory()
        self._host = ranks.on_main(self._check_host)

    def _plan_memory(self) -> None:
        """Choose the micro-batch size, activation checkpointing and the cache, and record them for run.json."""
        options = self.options
        lora = self.inputs.lora
        training = Training(
            lora.lora_rank, self._reference, self._shards, lora.lora_targets, options.optimizer
        )
        placement = _placement_to_plan_for(self._placement, options)
        overrides = kept_choices(self.inputs.previous, options, placement.device.type)

        self.plan = make_plan(self._source, placement, overrides, self._workload, training)
        self._memory = MemoryModel(self._source, placement, self._workload, training, self.plan.compile)
        self.micro_batch.tokens = self.plan.micro_batch_tokens

        self.info["options"]["micro_batch_tokens"] = self.plan.micro_batch_tokens
        self.info["options"]["activation_checkpointing"] = self.plan.activation_checkpointing
        self.info["plan"] = {"cache_bytes": self.plan.cache_bytes, "compile": self.plan.compile}
        self.info["plan"] |= self.plan.long_sequences.in_use()
        if placement.device.type == "cuda" and ranks.is_main() and not options.quiet:
            log.warning(
                "%s", describe_plan(self.plan, self._workload.samples, self._memory_in_gib()["peak_gib"])
            )
            for advice in what_would_be_faster(self._memory, overrides, self.plan):
                log.warning("%s", advice)

    def _check_host(self) -> HostPlan:
        """Check that the host has the memory and the disk to save the run, and return what that takes.

        A dry run only warns, since it may be made on another machine than the run.
        """
        footprint = self._footprint()
        optimizer_bytes = self._shards * footprint.fixed["optimizer"]
        host = plan_host(self.options, self.inputs, optimizer_bytes, footprint.on_host)
        host.check(may_refuse=not self.options.dry_run)
        return host

    def _footprint(self) -> Footprint:
        plan = self.plan
        return self._memory.footprint(
            plan.micro_batch_tokens, plan.activation_checkpointing, plan.long_sequences
        )

    def _memory_in_gib(self) -> dict[str, float]:
        """Return the device memory that each part of the run takes under its plan."""
        return self._footprint().in_gib(self.plan.cache_bytes)

    def dry_run(self, prompt: list[int]) -> Run:
        """Show one prompt and the memory that the run needs, and return them as a run that was never written."""
        # A run without the option `tasks` has one, with an empty name.
        return self.dry_run_of_tasks({"": prompt})

    def dry_run_of_tasks(self, prompts: Mapping[str, list[int]]) -> Run:
        """Make a dry run that shows a prompt of each task. `prompts` has their token ids, by task."""
        shown = {
            task: {"prompt": self._source.tokenizer.decode(ids), "prompt_tokens": len(ids)}
            for task, ids in prompts.items()
        }
        info = self.info | next(iter(shown.values()))  # The first task's prompt also stands at the top level.
        info |= {"memory": self._memory_in_gib(), "host": self._host.in_gib()}
        if "tasks" in info:
            info["tasks"] = {task: described | shown[task] for task, described in info["tasks"].items()}
        if not self.options.quiet and ranks.is_main():
            print(printable(about_dry_run(info)))
        return Run(self.inputs.out, {"format_version": FORMAT_VERSION, "status": "dry-run"} | info)

    def load(self, kind: type[N]) -> N:
        """Load the model to train as a network of this kind, check its weights, and tune it for the device."""
        display = Display(self.options.command, self.options.quiet or not ranks.is_main())
        display.say(about_settings(self.info))
        for line in about_tasks(self.info):
            display.say(line)
        display.say(
            f"loading {self._source.name} on {self._placement.device}, in {self._placement.precision}"
        )

        network = self._placement.load(partial(self._load_with, kind))
        self.info |= {
            "start_weights": network.start_weights,
            "ranks": ranks.world_size(),
            "device": str(network.device),
            "precision": self._placement.precision,
            "fast_path": network.is_fast,
            "tuned": network.selfchecks,
        }

        self._check_ranks_agree()
        # This is checked again because the starting weights can be compared only now.
        check_same_run(self.inputs.previous, self.info, self.options.is_steered)
        selfcheck_scoring(network, self.plan.compile, self.plan.micro_batch_tokens)
        return network

    def _load_with(self, kind: type[N], placement: Placement) -> N:
        """Load the model with this placement, and plan again first if that is not the one which was planned for."""
        if placement != self._placement:
            self._placement = placement
            self._plan_memory()
        seed_everything(self.options.seed)
        return kind(
            self._source,
            placement,
            trainable=True,
            activation_checkpointing=self.plan.activation_checkpointing,
            long_sequences=self.plan.long_sequences,
            longest=self._workload.longest,
            **asdict(self.inputs.lora),
        )

    def _check_ranks_agree(self) -> None:
        """Refuse a launch whose ranks have not all read the same weights and the same rows."""
        fingerprints = (self.info["start_weights"], self.info["data"]["fingerprint"])
        if len(set(ranks.all_gather(fingerprints))) > 1:
            raise InputError(
                "The ranks have read different models or data. Put the same files on every node."
            )

    def optimizer_for(self, network: Network) -> Optimizer:
        return Optimizer(
            network.parameters(), self.options, self.lr_schedule.peak, network.ends(), network.loss_scale
        )


def _placement_to_plan_for(placement: Placement, options: TrainingOptions) -> Placement:
    """Return the device and the precision to plan for.

    With `device_memory`, a dry run asks about a card that need not be here, and that is taken to have bf16.
    """
    if not (options.dry_run and options.device_memory):
        return placement
    dtype = torch.bfloat16 if options.precision == "auto" else placement.dtype
    return replace(placement, device=torch.device("cuda"), dtype=dtype)
