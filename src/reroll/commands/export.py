"""`reroll export`: a run's model in a folder of its own, with its card, and on the Hub on request."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from reroll.commands import hub
from reroll.commands.card_usage import sampling_of
from reroll.commands.export_folder import check_folder, files_in, filling
from reroll.commands.model_card import model_card
from reroll.commands.snapshots import restore_base, snapshot
from reroll.commands.starts import recorded_starts
from reroll.conversation.settings import SETTINGS_FILE, ChatSettings
from reroll.errors import InputError
from reroll.models.adapters import lora
from reroll.models.adapters.adapter_files import QUANTIZATION_FILE, write_quantized_from
from reroll.models.classifier import Classifier
from reroll.models.devices import PRECISIONS, Placement
from reroll.models.language_model import LanguageModel
from reroll.models.loading.source import ModelSource, open_source
from reroll.models.saving.folders import save_converted, save_model
from reroll.models.saving.originals import Originals
from reroll.models.weights.quantization import precision_of_run
from reroll.options.runs import ExportOptions
from reroll.runs.advice import about_best
from reroll.runs.folder import Run
from reroll.runs.reading import held
from reroll.terminal import log

_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def export(options: ExportOptions) -> dict[str, Any]:
    """Write a run's model or adapter to a folder of its own, upload it if asked, and return what was done."""
    run = Run.open(Path(options.run).expanduser())
    out = Path(options.out).expanduser()
    _check(options, run, out)

    dtype = PRECISIONS[options.precision]
    with _holding_chosen(run, options.checkpoint, options.adapter) as (update, saved):
        restore_base(saved)
        if options.adapter:
            _export_adapter(run, update, saved, out, dtype)
        else:
            _export_model(run, update, saved, out, dtype)

    url = None
    if options.push:
        url = hub.push(out, options.push, options.private, is_explicit="private" in options.model_fields_set)
    return {
        "out": str(out),
        "update": update,
        "adapter": options.adapter,
        "precision": options.precision,
        "url": url,
    }


def _check(options: ExportOptions, run: Run, out: Path) -> None:
    """Refuse an export that cannot be made, or that would overwrite something, before any of it is written."""
    has_adapter = bool(run.info["options"]["lora_rank"])
    if options.adapter and not has_adapter:
        raise InputError(
            f"adapter: {run.path} trained all its weights, so it has no adapter. Remove the option."
        )
    check_folder(out, options.overwrite)

    # Only a finished run that trained all its weights can do without the model that it began from.
    needs_its_model = has_adapter or run.status != "finished"
    # The export must not overwrite a model that the run still needs, such as its base or its teacher.
    for name, folder in recorded_starts(run).items():
        is_needed = name != "model" or needs_its_model
        if is_needed and out.exists() and folder.resolve() == out.resolve():
            raise InputError(f"out: {out} is the {name} that {run.path} was given. Name another folder.")

    if options.push:
        hub.check_repository(options.push)


@contextmanager
def _holding_chosen(run: Run, checkpoint: str, adapter: bool) -> Iterator[tuple[int, Path]]:
    """Yield the update number and the folder of the model that `checkpoint` names.

    If the run is still training and could replace that folder, a temporary copy is yielded in its place.
    """
    update, folder = _choose(run, checkpoint, adapter)
    is_live = run.status == "running" and os.access(run.path, os.W_OK)
    if is_live and folder.parent == run.path:  # such as `best/`, which a better model replaces
        with held(folder, run.path) as files:
            yield update, files
    else:
        yield update, folder


def _choose(run: Run, checkpoint: str, adapter: bool) -> tuple[int, Path]:
    """Return the update that `checkpoint` names, and the folder of its model or adapter, which is built if need be.

    `checkpoint` is `best`, `last`, or the number of an update.
    """
    if checkpoint == "best":
        update, best = _best(run, adapter)
        if best is not None:
            return update, best
        # The run kept no adapter of its best update, so one is built from that update's checkpoint.
        checkpoint = str(update)

    subfolder = "adapter" if adapter else "model"
    is_last = checkpoint in ("last", str(run.info.get("updates")))
    if run.status == "finished" and is_last and (run.path / subfolder).is_dir():
        return run.info["updates"], run.path / subfolder

    folder = snapshot(run, None if checkpoint == "last" else int(checkpoint))
    return int(folder.name.removeprefix("update-")), folder / subfolder


def _best(run: Run, adapter: bool) -> tuple[int, Path | None]:
    """Return a run's best update, and the folder of its model or adapter. That is None if no adapter was kept."""
    best = run.info.get("best")
    if not best or not (run.path / "best").is_dir():
        raise InputError(
            f"checkpoint: {run.path} has no best model, since it had no held-out data. Use `last`."
        )
    log.warning("%s", about_best(run.info))

    if not adapter:
        return best["update"], run.path / "best"
    for name in ("best-adapter", "best"):
        if (run.path / name / _ADAPTER_WEIGHTS).exists():
            return best["update"], run.path / name
    return best["update"], None


def _export_adapter(run: Run, update: int, saved: Path, out: Path, dtype: torch.dtype) -> None:
    """Copy the adapter in `saved` to `out`, in `dtype` and with a card. Its base need not be on this machine."""
    quantized_from = precision_of_run(run.info, config=None)
    card = model_card(run, update, is_adapter=True, needs_4bit=quantized_from is not None)
    with filling(out, card) as folder:
        _copy_files(saved, folder, exclude=["*.safetensors*"])
        tensors = {name: values.to(dtype) for name, values in load_file(saved / _ADAPTER_WEIGHTS).items()}
        save_file(tensors, folder / _ADAPTER_WEIGHTS, metadata={"format": "pt"})
        write_quantized_from(folder, quantized_from)
        _record_sampling(run, folder)


def _export_model(run: Run, update: int, saved: Path, out: Path, dtype: torch.dtype) -> None:
    """Write the model in `saved` to `out`, in `dtype` and with a card. An adapter is merged into its base."""
    source = open_source(str(saved), trust_remote_code=run.info["options"].get("trust_remote_code", False))
    with filling(out, model_card(run, update, is_adapter=False)) as folder:
        _copy_files(saved, folder, exclude=["*.safetensors*", "adapter_config.json", QUANTIZATION_FILE])
        if source.adapter:
            save_model(_load_as_trained(source, run), folder, dtype)
        else:
            save_converted(source, folder, dtype)
        Originals.of(source).restore(folder)
        _record_sampling(run, folder)


def _record_sampling(run: Run, folder: Path) -> None:
    """Add the run's sampling settings to the export's chat settings, where `reroll chat` finds them."""
    file = folder / SETTINGS_FILE
    settings = ChatSettings.read(file) if file.exists() else ChatSettings()
    replace(settings, sampling=sampling_of(run)).save(folder)


def _load_as_trained(source: ModelSource, run: Run) -> LanguageModel | Classifier:
    """Load an adapter, unmerged, on its base as the run held that: in the run's precision, and in 4 bits if it was."""
    assert source.adapter is not None
    rank = lora.rank_of(source.adapter.config)
    quantized_from = precision_of_run(run.info, source.config)
    if quantized_from:
        source = replace(source, quantize="4bit", quantized_from=quantized_from)
    placement = Placement(torch.device("cpu"), PRECISIONS[run.info.get("precision", "fp32")])
    network_class = Classifier if source.is_classifier else LanguageModel
    return network_class(source, placement, trainable=True, lora_rank=rank)


def _copy_files(saved: Path, folder: Path, exclude: list[str]) -> None:
    """Copy a model's tokenizer, configs and the like, but no hidden file and none that matches `exclude`."""
    for name in files_in(saved):
        is_excluded = name.startswith(".") or any(fnmatchcase(name, pattern) for pattern in exclude)
        if not is_excluded:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(saved / name, folder / name)
