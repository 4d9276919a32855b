"""The models that a run writes: `model/`, `best/` and `adapter/`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from reroll.conversation.encoder import Encoder
from reroll.distributed import ranks
from reroll.errors import InputError, RerollError, first_line
from reroll.models.network import Network
from reroll.models.saving.folders import save_adapter, save_model
from reroll.models.saving.originals import Originals
from reroll.runs import storage

Saver = Callable[[Network, Path], None]


class ModelFolders:
    """Writes a network into a run's folders, as a whole model, as an adapter, or as both."""

    def __init__(self, out: Path, network: Network, encoder: Encoder, merge_adapter: bool) -> None:
        self._out = out
        self._network = network
        self._encoder = encoder
        self._originals = Originals.of(network.source)

        # Each maps a folder's name to the function that fills it.
        keeps_adapter_apart = network.is_adapted and not merge_adapter
        save_result = save_adapter if keeps_adapter_apart else save_model
        self._final: dict[str, Saver] = {"model": save_result}
        self._best: dict[str, Saver] = {"best": save_result}
        if network.is_adapted:
            self._final["adapter"] = save_adapter
        if network.is_adapted and merge_adapter:
            self._best["best-adapter"] = save_adapter

    def write_best(self) -> None:
        """Write the present weights to `best/`, and to `best-adapter/` if `best/` has an adapter merged in."""
        self._write(self._out, self._best)

    def write_final(self) -> None:
        """Write the present weights to `model/`, and under LoRA to `adapter/` too."""
        self._write(self._out, self._final)

    def write_to(self, folder: Path) -> None:
        """Write the final folders inside another. `model/` comes last, since it is the sign that all are whole."""
        storage.make_folder(folder)
        model_last = dict(reversed(self._final.items()))
        self._write(folder, model_last)

    def rehearse(self) -> None:
        """Save the model to scratch folders and delete them, so that a failure to save shows before training."""
        with self._network.unsharded(to_save=True) as network:
            ranks.on_main(partial(self._try_saving, network))

    def _try_saving(self, network: Network) -> None:
        """Save to scratch folders. Another library's error becomes one that names the model."""
        try:
            for name, save in self._final.items():
                with storage.writing(self._out), storage.scratch_folder(self._out / name) as folder:
                    self._fill(folder, network, save)
        except RerollError:
            raise
        except Exception as error:
            raise InputError(
                f"model: {network.source.name} could be trained, but not saved: {first_line(error)}. "
                "Mend its files, or save it again with this version of transformers."
            ) from error

    def _write(self, parent: Path, savers: Mapping[str, Saver]) -> None:
        """Write each of these folders in `parent`, with the tokenizer. Every rank must call this, to gather weights."""
        with self._network.unsharded(to_save=True) as network:
            if not ranks.is_main():
                return
            for name, save in savers.items():
                with storage.atomic_folder(parent / name) as folder:
                    self._fill(folder, network, save)

    def _fill(self, folder: Path, network: Network, save: Saver) -> None:
        save(network, folder)
        self._encoder.save(folder)
        self._originals.restore(folder)
