"""Any state of a run as a model folder. A checkpoint has only the trained weights, so its model is built on demand."""

import json
import re
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from reroll.commands.starts import recorded_starts, run_of_snapshot
from reroll.configs import model_config
from reroll.errors import InputError
from reroll.models.classifier import Classifier
from reroll.models.config import LoraSettings
from reroll.models.devices import seed_everything
from reroll.models.language_model import LanguageModel
from reroll.models.setup import ModelSetup
from reroll.options.stage import TrainingOptions
from reroll.runs.folder import INFO, Run, snapshot_folder
from reroll.runs.migrations import weight_rules_of
from reroll.runs.reading import held
from reroll.terminal import log
from reroll.training.checkpoints import Checkpoints, check_checkpoint, read_checkpoint, update_of
from reroll.training.session.model_folders import ModelFolders
from reroll.training.setup import saved_options
from reroll.training.setup.weights import resolve_quantization


def model_at(path: Path) -> Path:
    """Return a folder from which to load the model that `path` names.

    For a checkpoint or an unfinished run, that is a snapshot: a whole model that is built from the checkpoint. Any
    other path is returned as it is. A deleted snapshot is built again, also where it is an adapter's base.
    """
    is_run = (path / INFO).exists() and not (path / "config.json").exists()
    is_checkpoint = re.fullmatch(r"update-\d+", path.name) and path.absolute().parent.name == "checkpoints"
    if is_run:
        run = Run.open(path)
        if run.status == "finished" and run.model.is_dir():
            restore_base(run.model)
            return path
        path = snapshot(run) / "model"
    elif is_checkpoint:
        run = Run.open(path.absolute().parents[1])
        path = snapshot(run, update_of(path)) / "model"
    restore(path)
    restore_base(path)
    return path


def restore(model: Path) -> None:
    """If `model` is the path of a deleted snapshot of some run, build it again from that run's checkpoint."""
    run = run_of_snapshot(model)
    if run is None or model.exists():
        return
    try:
        snapshot(Run.open(run), update_of(model.parent))
    except InputError as error:
        raise InputError(f"{model} was deleted, and cannot be built again. {error}") from None


def restore_base(adapter: Path) -> None:
    """Build an adapter's base model again, if that was a snapshot and has been deleted."""
    try:
        config = json.loads((adapter / "adapter_config.json").read_bytes())
        base = Path(config["base_model_name_or_path"])
    except (OSError, ValueError, KeyError, TypeError):
        return  # It is no adapter, or loading it will say what is wrong.
    restore(base)


def snapshot(run: Run, update: int | None = None) -> Path:
    """Return the folder with a run's `model/`, and under LoRA its `adapter/`, after `update` updates.

    If it is not there, it is built from that update's checkpoint. The default is the last checkpoint.
    """
    while True:
        # The checkpoints are only listed, so `keep` and `sharded` have no effect.
        paths = Checkpoints(run.path / "checkpoints", keep=0, sharded=False).newest_first()
        checkpoints = {update_of(path): path for path in paths}
        if update is None and not checkpoints:
            raise InputError(
                f"The run in {run.path} has no checkpoint, so it has no model yet. `reroll resume` goes on."
            )
        wanted = max(checkpoints) if update is None else update
        folder = snapshot_folder(run.path, wanted)
        if (folder / "model").is_dir():
            return folder
        if wanted not in checkpoints:
            raise InputError(
                f"{run.path} has no checkpoint of update {wanted}. It keeps {sorted(checkpoints) or 'none'}."
            )
        if _try_to_build(run, checkpoints[wanted], folder):
            return folder
        # A live run has just deleted that checkpoint, and has a newer one, so look again.


def _try_to_build(run: Run, checkpoint: Path, folder: Path) -> bool:
    """Build a snapshot from a checkpoint, unless another process does. Return False if the checkpoint is gone."""
    with ExitStack() as stack:
        try:
            held_checkpoint = stack.enter_context(held(checkpoint, run.path))
        except OSError:
            if checkpoint.exists():
                raise
            return False
        with FileLock(run.path / ".snapshot.lock"):  # Every rank of a launch asks at once.
            if not (folder / "model").is_dir():
                _build(run, held_checkpoint, folder)
    return True


def _build(run: Run, checkpoint: Path, folder: Path) -> None:
    """Load the model that a run began from, put a checkpoint's trained weights in it, and write it to `folder`."""
    _check_buildable(run, checkpoint)
    restore(recorded_starts(run)["model"])
    log.warning("Writing the model of update %d to %s.", update_of(checkpoint), folder)

    options = _options_on_cpu(run)
    setup = _recorded_setup(run.info, options)
    network = _starting_network(run, options, setup)
    tensors = read_checkpoint(checkpoint).tensors
    with torch.no_grad():
        for name, weight in network.parameters().items():
            weight.copy_(tensors[f"weights/{name}"])

    merges_adapter = run.info["options"].get("merge_adapter", True)
    ModelFolders(run.path, network, setup.encoder, merges_adapter).write_to(folder)


def _check_buildable(run: Run, checkpoint: Path) -> None:
    """Raise an InputError if the run's starting model cannot be loaded again, or if the checkpoint is damaged."""
    if {"model", "tokenizer"} & set(saved_options.python_objects(run)):
        raise InputError(
            f"{run.path} began from a model in Python, so it has a model only where it stopped or finished. "
            "Name the run folder itself."
        )
    try:
        check_checkpoint(checkpoint)
    except (OSError, ValueError) as error:
        place = run.path / "checkpoints" / checkpoint.name
        raise InputError(f"The checkpoint {place} is damaged ({error}). Name an earlier one.") from None


def _options_on_cpu(run: Run) -> Any:
    """Return a run's options for one CPU process. They are not validated, since its data need not be here."""
    on_cpu = {"device": "cpu", "precision": run.info.get("precision", "fp32"), "shard": False}
    values = saved_options.options_of(run) | on_cpu
    return saved_options.options_class(run).model_construct(**values)


def _recorded_setup(info: dict[str, Any], options: TrainingOptions) -> ModelSetup:
    """Open a run's starting model with the chat settings, quantisation and rules that its run.json recorded."""
    chat = info.get("chat", {})
    config = model_config(options)
    recorded_chat = replace(
        config.chat,
        chat=chat.get("wraps_prompts", config.chat.chat),
        system_prompt=chat.get("system_prompt", config.chat.system_prompt),
        chat_template_kwargs=chat.get("template_kwargs", config.chat.chat_template_kwargs),
    )
    config = replace(config, chat=recorded_chat)

    model = options.model
    restore_base(Path(model))
    is_causal = info["command"] != "reward-model"
    setup = ModelSetup.open(model, config, chat_data=chat.get("is_chat", False), causal=is_causal)
    setup = resolve_quantization(setup, info["options"]["lora_rank"], info)

    stop_ids = frozenset(chat.get("stop_ids", setup.source.stop_ids))
    return replace(setup, source=replace(setup.source, stop_ids=stop_ids, rules=weight_rules_of(info)))


def _starting_network(run: Run, options: TrainingOptions, setup: ModelSetup) -> LanguageModel | Classifier:
    """Load the network as a run had it before its first update. Raise if its frozen weights have changed since."""
    info = run.info
    lora_settings = options.pick(LoraSettings, taught_tokens=info.get("taught_tokens", ()))
    network_class = Classifier if info["command"] == "reward-model" else LanguageModel
    seed_everything(info["options"]["seed"])
    network = network_class(setup.source, setup.placement.fallback, trainable=True, **asdict(lora_settings))

    # Quantising, sharding or another precision would change the digest, even of the same weights.
    is_comparable = "precision" in info and not setup.source.quantize and not info["options"]["shard"]
    if info["options"]["lora_rank"] and is_comparable and network.start_weights != info["start_weights"]:
        raise InputError(
            f"The weights of {setup.source.name} have changed since {run.path} was trained on them. Restore them."
        )
    return network
