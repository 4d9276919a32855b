"""What a training command is given, read and checked before any weights load."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from reroll.configs import model_config
from reroll.data.examples import Data
from reroll.data.layouts.config import Need
from reroll.distributed import ranks
from reroll.errors import InputError
from reroll.models.config import LoraSettings
from reroll.models.setup import ModelSetup
from reroll.options import paths
from reroll.options.stage import TrainingOptions
from reroll.options.tasks import specs_of
from reroll.rewards.combined import Rewards
from reroll.runs import storage, trackers
from reroll.runs.display import Display
from reroll.runs.folder import Run, is_replaced_by_run, lock_folder, previous_run
from reroll.runs.migrations import weight_rules_of
from reroll.terminal import log
from reroll.training.setup.sources import joined
from reroll.training.setup.tables import Tables, read_tables
from reroll.training.setup.weights import check_base_stays, check_weights, resolve_lora, resolve_quantization


class Start(NamedTuple):
    """The folder in which a run is written, and any earlier run there that it resumes."""

    out: Path
    previous: Run | None  # the run to resume


class TaskInputs(NamedTuple):
    tables: Tables
    setup: ModelSetup  # with the task's own prompt settings and lengths


@dataclass(frozen=True)
class Inputs:
    out: Path
    previous: Run | None  # the run to resume
    tasks: dict[str, TaskInputs]  # A run without the option `tasks` has one, named "".
    setup: ModelSetup
    lora: LoraSettings
    reward_metadata: dict[str, Any]

    @cached_property
    def data(self) -> Data:
        """The training rows of all tasks."""
        return joined([task.tables.training() for task in self.tasks.values() if task.tables.sources])

    @cached_property
    def held_out(self) -> Data | None:
        """The held-out rows of all tasks, if there are any."""
        parts = [part for task in self.tasks.values() for part in task.tables.held_out_parts.values()]
        return joined(parts) if parts else None


def read_start(options: TrainingOptions) -> Start:
    """Set up distributed training, and return the run's output folder with any run in it that is to be resumed."""
    ranks.init(options.device)
    if options.shard and ranks.world_size() == 1:
        log.warning("shard has no effect here: it needs several ranks, under torchrun.")
    start = ranks.on_main(lambda: _choose_folder(options))
    trackers.check_installed(options.track)
    Display(options.command, options.quiet or options.dry_run or not ranks.is_main()).say("reading the data")
    return start


def read_inputs(
    options: TrainingOptions, need: Need, rewards: Rewards | None = None, causal: bool = True
) -> Inputs:
    """Read and check the data and the model for SFT, preference training or a reward model.

    `need` says what each row must have, such as a completion or a pair. `causal` is false for a reward model.
    """
    start = read_start(options)
    tables = read_tables(options, need, start.previous).holding_out(options.holdout, options.seed, need)
    check_patience(options, [tables])

    rewarded_columns = None
    if rewards:
        for part in tables.parts:
            rewards.check(part.examples)
        rewarded_columns = rewards.named_columns()
    tables.training().note_unused(rewarded_columns or ())

    is_chat = any(part.is_chat for part in tables.parts)
    setup = ModelSetup.open(options.model, model_config(options), is_chat, causal=causal)
    reward_metadata = rewards.metadata() if rewards else {}
    tasks = {"": TaskInputs(tables, setup)}  # These stages have one task, with an empty name.
    return settle_inputs(options, start, tasks, setup, reward_metadata, causal)


def settle_inputs(
    options: TrainingOptions,
    start: Start,
    tasks: dict[str, TaskInputs],
    setup: ModelSetup,
    reward_metadata: dict[str, Any],
    causal: bool = True,
) -> Inputs:
    """Resolve and check the LoRA and quantisation settings, and return them with the run's other inputs.

    `start` has the output folder and any run to resume. `causal` is false for a reward model.
    """
    previous_info = start.previous.info if start.previous else None
    if previous_info:  # A resumed run loads its weights as the release that began it did.
        setup = replace(setup, source=replace(setup.source, rules=weight_rules_of(previous_info)))
    all_data = [part for task in tasks.values() for part in task.tables.parts]
    setup = setup.expecting_images(any(data.has_images for data in all_data))
    lora = resolve_lora(options, setup.source)
    setup = resolve_quantization(setup, lora.lora_rank, previous_info)

    keeps_adapter_apart = lora.lora_rank > 0 and not options.merge_adapter
    check_base_stays(setup.source, keeps_adapter_apart, start.out)
    check_weights(setup, lora, classifier=not causal)
    return Inputs(start.out, start.previous, tasks, setup, lora, reward_metadata)


def check_patience(options: TrainingOptions, tables_of_tasks: list[Tables]) -> None:
    """Refuse early stopping in a run that is never evaluated."""
    if options.patience and not any(tables.held_out_parts for tables in tables_of_tasks):
        raise InputError("patience: early stopping needs held-out data. Pass --eval-data or --holdout.")


def _choose_folder(options: TrainingOptions) -> Start:
    """Find the run's folder, and refuse one that holds the run's own input or that another process is using."""
    out = Path(options.out).expanduser() if options.out else storage.unused_folder(options.command)
    previous = previous_run(out, options.resume, options.overwrite)
    for spec in specs_of(options):
        for name, value in spec.options:
            for path in paths.paths_in(options.named_by(name), value):
                if is_replaced_by_run(path, out):
                    raise InputError(
                        f"out: the run would replace its own {name}, {path}. Name another folder."
                    )
    if out.is_dir():
        lock_folder(out).release()  # If another process holds it, that fails now, before the model loads.
    return Start(out, previous)
