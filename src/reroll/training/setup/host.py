"""What a run will take of the host's memory and of the disk, worked out before any weights load."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from reroll.errors import InputError
from reroll.models.loading.trained import meta_model
from reroll.models.memory.footprint import GIB
from reroll.models.saving.folders import saved_together
from reroll.models.saving.shards import shard_limit
from reroll.options.stage import TrainingOptions
from reroll.terminal import log
from reroll.training.setup.inputs import Inputs

_FP32 = 4  # bytes
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Need:
    """Bytes of one resource. The run fails with less than `least`, and may with less than `most`."""

    least: int
    most: int
    free: int | None  # None where the system does not say


@dataclass(frozen=True)
class HostPlan:
    memory: Need
    disk: Need
    memory_limit: int  # with swap, and whatever other processes hold now
    out: Path
    can_stay_unmerged: bool
    activations: int = 0  # the bytes that the longest sequence keeps on the host during an update

    def in_gib(self) -> dict[str, float]:
        """Return the needs and what is free, in GiB, as a dry run shows them."""
        sizes = {
            "activations": self.activations or None,
            "saving": self.memory.most,
            "free_memory": self.memory.free,
            "disk": self.disk.most,
            "free_disk": self.disk.free,
        }
        return {f"{name}_gib": round(size / GIB, 2) for name, size in sizes.items() if size is not None}

    def check(self, may_refuse: bool) -> None:
        """Refuse a run that surely cannot save its model, if `may_refuse`, and warn of any other that might not."""
        refusals = self._check_memory() + self._check_disk()
        self._check_activations()
        if refusals and may_refuse:
            raise InputError("\n".join(refusals))
        for refusal in refusals:
            log.warning("%s", refusal)

    def _check_memory(self) -> list[str]:
        """Return a refusal if the memory can never be enough to save the model, and warn if it is not enough now."""
        memory = self.memory
        remedy = self._with_other_remedy("Give it more memory")
        if memory.least > self.memory_limit:
            return [
                f"model: saving it takes at least {_shown(memory.least)} of the host's memory, and this process "
                f"may use {_shown(self.memory_limit)}. {remedy}"
            ]
        if memory.free is not None and memory.most > memory.free:
            message = "Saving the model may take %s of the host's memory, and %s is free. %s"
            log.warning(message, _shown(memory.most), _shown(memory.free), remedy)
        return []

    def _check_activations(self) -> None:
        """Warn if the longest sequence that the run allows would keep more on the host than is free there."""
        if self.memory.free is not None and self.activations > self.memory.free:
            log.warning(
                "A sequence of the greatest length keeps %s in the host's memory, and %s is free. Give it more "
                "memory, or shorten the sequences.",
                _shown(self.activations),
                _shown(self.memory.free),
            )

    def _check_disk(self) -> list[str]:
        """Return a refusal if the disk has no room for the model, and warn if it may have none for the whole run."""
        disk = self.disk
        if disk.free is None:
            return []
        remedy = self._with_other_remedy("Free some space, name an --out on another disk")
        if disk.least > disk.free:
            return [
                f"out: the model takes {_shown(disk.least)}, and the disk of {self.out} has {_shown(disk.free)} "
                f"free. {remedy}"
            ]
        if disk.most > disk.free:
            message = "The run's models and checkpoints may take %s, and the disk of %s has %s free. %s"
            log.warning(message, _shown(disk.most), self.out, _shown(disk.free), remedy)
        return []

    def _with_other_remedy(self, remedy: str) -> str:
        """Finish a sentence of advice. If the run would merge a LoRA adapter, suggest saving that alone as well."""
        if self.can_stay_unmerged:
            return f"{remedy}, or pass --no-merge-adapter."
        return f"{remedy}."


class _Saving(NamedTuple):
    """The bytes of a saved model, and the least and the most memory that writing it takes."""

    file_bytes: int
    least_memory: int
    most_memory: int


def plan_host(
    options: TrainingOptions, inputs: Inputs, optimizer_bytes: int, activation_bytes: int
) -> HostPlan:
    """Work out how much of the host's memory and disk a run needs for its models and checkpoints.

    `optimizer_bytes` is the optimiser's state on all ranks, which a checkpoint holds beside the trained weights.
    `activation_bytes` is what an update keeps on the host at most.
    """
    lora = inputs.lora
    is_classifier = options.command == "reward-model"
    module = meta_model(inputs.setup.source, lora.lora_rank, lora.lora_targets, classifier=is_classifier)
    trained_bytes = _FP32 * sum(weight.numel() for weight in module.parameters() if weight.requires_grad)

    merges_adapter = lora.lora_rank > 0 and options.merge_adapter
    if lora.lora_rank > 0 and not merges_adapter:
        saving = _Saving(trained_bytes, least_memory=trained_bytes, most_memory=trained_bytes)
    else:
        saving = _saving_whole_model(module, inputs)

    memory_limit, free_memory = _host_memory()
    memory = _memory_need(saving, module, inputs, free_memory)
    checkpoint_bytes = trained_bytes + optimizer_bytes
    adapter_bytes = trained_bytes if lora.lora_rank else 0
    disk = _disk_need(options, inputs, saving.file_bytes, adapter_bytes, checkpoint_bytes)
    return HostPlan(memory, disk, memory_limit, inputs.out, merges_adapter, activation_bytes)


def _saving_whole_model(module: Any, inputs: Inputs) -> _Saving:
    """Return what it takes to save all of a model's weights, which are written a shard at a time."""
    weights = dict(module.named_parameters())
    saved_names = list(weights)
    if inputs.lora.lora_rank:  # An adapter's weights are saved only in their sums with the model's own.
        saved_names = [name for name in weights if not weights[name].requires_grad]

    piece_bytes = []
    for names in saved_together(module, saved_names):
        piece_bytes.append(_FP32 * sum(weights[name].numel() for name in names))
    file_bytes = sum(piece_bytes)
    largest_piece = max(piece_bytes)

    # The memory holds one shard, and the piece that is being made for the next.
    shard_bytes = min(file_bytes, shard_limit(inputs.setup.source.base))
    most_memory = max(largest_piece, shard_bytes) + largest_piece
    return _Saving(file_bytes, least_memory=largest_piece, most_memory=most_memory)


def _memory_need(saving: _Saving, module: Any, inputs: Inputs, free: int) -> Need:
    """Return the host's memory that saving takes, which depends on where the weights are."""
    placement = inputs.setup.placement
    has_adapter = inputs.lora.lora_rank > 0
    least = saving.least_memory
    most = saving.most_memory
    if not has_adapter and placement.device.type == "cpu":  # The weights are written from where they are.
        least = 0
        most = 0
    if placement.shard:  # The main rank gathers all of them.
        bytes_a_weight = placement.dtype.itemsize if has_adapter else _FP32
        gathered_bytes = bytes_a_weight * module.num_parameters()
        least = max(least, gathered_bytes)
        most += gathered_bytes
    return Need(least, most, free)


def _disk_need(
    options: TrainingOptions, inputs: Inputs, model_bytes: int, adapter_bytes: int, checkpoint_bytes: int
) -> Need:
    """Return the disk space that a run takes: at least its model, and at most all its models and checkpoints."""
    free = _free_disk(inputs.out)
    if inputs.previous:  # Its checkpoints are there already, and it writes its model only at the end.
        return Need(least=0, most=model_bytes + checkpoint_bytes, free=free)

    checkpoint_count = options.keep_checkpoints + 1  # A new checkpoint is whole before the oldest goes.
    model_count = 1 if inputs.held_out is None else 2  # With held-out rows, the best model is kept too.
    most = model_count * (model_bytes + adapter_bytes) + checkpoint_count * checkpoint_bytes
    return Need(least=model_bytes, most=most, free=free)


def _host_memory() -> tuple[int, int]:
    """Return the most bytes of memory that this process could ever get, and about how many it can get now."""
    machine = psutil.virtual_memory()
    limit = min([machine.total, *container_limits()])
    used_by_process = psutil.Process().memory_info().rss
    free = min(machine.available, limit - used_by_process)
    return limit + psutil.swap_memory().total, max(free, 0)


def container_limits() -> list[int]:
    """Read the memory limits of this process's control group and of those above it, as Docker and Slurm set them."""
    if not _OWN_CGROUPS.exists():
        return []
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        for file in _limit_files(line):
            with suppress(OSError, ValueError):  # A level may be hidden from a container, or say `max`.
                limits.append(int(file.read_text()))
    return limits


def _limit_files(membership: str) -> list[Path]:
    """Return the files that may hold a memory limit, for a line of /proc/self/cgroup such as `0::/docker/abc`."""
    _, controllers, path = membership.split(":", 2)
    group = Path(path.lstrip("/"))
    levels = [group, *group.parents]
    if not controllers:  # Version 2 of control groups names none.
        return [_CGROUPS / level / "memory.max" for level in levels]
    if "memory" in controllers.split(","):
        return [_CGROUPS / "memory" / level / "memory.limit_in_bytes" for level in levels]
    return []


def _free_disk(out: Path) -> int | None:
    """Return the free bytes on the disk of a folder, which need not exist yet, or None if the disk does not say."""
    folder = out.resolve()
    while not folder.exists():
        folder = folder.parent
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else None  # A mounted bucket may report no size at all.


def _shown(size: int) -> str:
    """Write a number of bytes in GiB, or in MiB if it is less than one."""
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.3g} MiB"
