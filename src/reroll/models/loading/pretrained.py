"""Reading a model's weights, as a causal language model or as a sequence classifier.

In what comes back, `requires_grad` marks the weights that may be trained.
"""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from reroll.errors import InputError
from reroll.kernels.tensors import full_precision
from reroll.models.adapters import lora
from reroll.models.loading import heads
from reroll.models.loading.messages import loading, quietly
from reroll.models.loading.source import ModelSource
from reroll.models.weights import quantization, towers
from reroll.runs.reading import read_whole

CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def load_causal(source: ModelSource, dtype: torch.dtype) -> Any:
    """Load a language model on the host, with any adapter that it comes with. A caller's own model is copied."""
    if source.loaded is not None:
        return _copy_of_loaded(source, dtype)
    model_class = heads.causal_class(source.config, with_towers=source.rules.sets_towers_aside)
    module, report = _read(model_class, source, dtype=_dtype_to_read(source, dtype))
    _refuse_missing(report["missing_keys"], source, "causal language model")
    return _with_saved_adapter(module, source, trains_head=False)


def load_classifier(source: ModelSource, dtype: torch.dtype, trainable: bool) -> Any:
    """Load a reward model on the host. One that will be trained gets a new head if its checkpoint has none."""
    check_classifier(source)
    if not trainable:
        return _read_trained_classifier(source, dtype)
    if source.loaded is None:
        module = _read_classifier_to_train(source, dtype)
    else:
        module = _copy_of_loaded(source, dtype)
    _pad_like_tokenizer(module, source)
    return module


def check_classifier(source: ModelSource) -> None:
    """Refuse a reward model that was passed as an object, and has no classifier's head."""
    if source.loaded is not None and not source.is_classifier:
        raise InputError(
            "model: a loaded reward model must be a sequence classifier. Or pass its name or folder."
        )


def output_layers(classifier: Any) -> list[nn.Linear]:
    """A classifier's linear layers that have one output for each label."""
    linears = (layer for layer in classifier.modules() if isinstance(layer, nn.Linear))
    return [layer for layer in linears if layer.out_features == classifier.config.num_labels]


def output_weights(classifier: Any) -> list[nn.Parameter]:
    """The weights and the biases of the layers that give a classifier's scores."""
    return [weight for layer in output_layers(classifier) for weight in layer.parameters()]


def cast(module: nn.Module, dtype: torch.dtype, keep: Iterable[nn.Parameter] = ()) -> None:
    """Cast a model's weights in place, except for those in `keep`.

    Quantised weights keep their precision too, and so do buffers, such as rotary frequencies.
    """
    for weight in set(module.parameters()).difference(keep):
        if weight.dtype in CASTABLE and not quantization.is_4bit_weight(weight):
            weight.data = weight.data.to(dtype)


def prepare_copy(module: Any, source: ModelSource) -> Any:
    """Make a copy of the caller's model ready to train. The layers that the caller froze stay frozen."""
    module = lora.as_peft_model(module)
    if any(vars(layer).get("merged_adapters") for layer in module.modules()):
        module.unmerge_adapter()  # A merged adapter would get no gradient.
    # A model that is frozen throughout was loaded for inference, so that says nothing about what to train.
    is_all_frozen = not any(weight.requires_grad for weight in module.parameters())
    if is_all_frozen or not source.rules.keeps_frozen_layers:
        _unfreeze(module)
    _clear_negative_pad(module)
    return module


def _unfreeze(module: Any) -> None:
    """Let a model's adapter be trained, or all its unquantised weights if it has no adapter."""
    if lora.is_adapted(module):
        module.set_adapter(module.active_adapter)  # This also turns the adapter's gradients on.
        return
    for weight in module.parameters():
        weight.requires_grad = weight.is_floating_point() and not quantization.is_4bit_weight(weight)


def _copy_of_loaded(source: ModelSource, dtype: torch.dtype) -> Any:
    """A copy of the model that the caller passed, in `dtype`. The caller's own stays as it is."""
    module = prepare_copy(copy.deepcopy(source.loaded), source)
    adapter_weights = []
    if lora.is_adapted(module) and source.rules.keeps_adapter_precision:
        adapter_weights = [weight for weight in module.parameters() if weight.requires_grad]
    cast(module, dtype, keep=adapter_weights)
    return module


def _read_trained_classifier(source: ModelSource, dtype: torch.dtype) -> Any:
    """Read a classifier whose head is in its files. The head is held in full precision, and the rest in `dtype`."""
    head_options: dict[str, Any] = {}
    if source.adapter:  # The adapter may bring a head of another size than its base's.
        head_options = {"num_labels": source.config.num_labels, "ignore_mismatched_sizes": True}
    module, report = _read(heads.classifier_class(source.config), source, dtype="auto", **head_options)

    head_weights = output_weights(module)
    cast(module, dtype, keep=head_weights)
    for weight in head_weights:
        weight.data = weight.data.to(full_precision(dtype))
    if source.is_our_adapter:
        # An adapter has no config.json to record the padding token that it was trained with.
        _pad_like_tokenizer(module, source)

    mismatched = [key for key, *_shapes in report["mismatched_keys"]]
    _refuse_missing([*report["missing_keys"], *mismatched], source, "sequence classifier")
    return _with_saved_adapter(module, source, trains_head=False)


def _read_classifier_to_train(source: ModelSource, dtype: torch.dtype) -> Any:
    """Read a model as a classifier with one output. Its files must have the backbone, but may lack the head."""
    module, report = _read(
        heads.classifier_class(source.config),
        source,
        num_labels=1,
        ignore_mismatched_sizes=True,
        dtype=_dtype_to_read(source, dtype),
    )
    missing = report["missing_keys"]
    if "score.weight" in missing:
        nn.init.zeros_(module.score.weight)  # Every pair then starts level, at a loss of ln 2.
    in_backbone = [key for key in missing if key.startswith(module.base_model_prefix) and "pooler" not in key]
    _refuse_missing(in_backbone, source, "sequence classifier")
    return _with_saved_adapter(module, source, trains_head=True)


def _dtype_to_read(source: ModelSource, dtype: torch.dtype) -> torch.dtype | str:
    """The `dtype` argument for `from_pretrained`.

    Weights that will be quantised stay mapped from their files, as stored. Cast, they would fill the host's memory.
    """
    return "auto" if source.quantize else dtype


def _pad_like_tokenizer(module: Any, source: ModelSource) -> None:
    """Give a classifier the tokenizer's padding token, which is the end-of-text token if there is no other.

    transformers needs it to score a padded batch: it reads each text's score at the last token that is not padding.
    """
    source.tokenizer.pad_token = source.tokenizer.pad_token or source.tokenizer.eos_token
    module.config.get_text_config().pad_token_id = source.tokenizer.pad_token_id


def _read(model_class: Any, source: ModelSource, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Read the base model's weights. Returns the model, and transformers' report of those that its files lack."""
    options |= quantization.expanding(source.config) | source.hub_options
    options |= {"output_loading_info": True, "generation_config": source.generation}
    with loading(source.name, "model"):
        module, report = read_whole(
            Path(source.base), lambda: model_class.from_pretrained(source.base, **options)
        )
        module = lora.as_peft_model(module)  # transformers applies an adapter that lies beside the weights.
    _unfreeze(module)
    _clear_negative_pad(module)
    return module, report


def _clear_negative_pad(module: Any) -> None:
    """Replace a negative padding token by None. Some checkpoints write -1 to say that they have none."""
    for config in (module.config, module.config.get_text_config()):
        with quietly():  # Some configs with a tower warn whenever this is read.
            pad_token_id = getattr(config, "pad_token_id", None)
        if pad_token_id is not None and pad_token_id < 0:
            config.pad_token_id = None


def _refuse_missing(missing_from_base: Iterable[str], source: ModelSource, kind: str) -> None:
    """Raise an error if a weight that the base's files lack is not in the adapter's either."""
    missing = set(missing_from_base)
    if source.adapter:
        missing -= source.adapter.shapes.keys()
    if missing:
        examples = ", ".join(sorted(missing)[:3])
        raise InputError(
            f"{source.name} has no weights for {examples}, so they would be random. Name a trained {kind}."
        )


def _with_saved_adapter(module: Any, source: ModelSource, trains_head: bool) -> Any:
    """Load the adapter that `source` names onto its base model, `module`. Without one, return the model as it is.

    The base is first given the vocabulary size that the adapter was trained with.
    """
    if source.adapter is None:
        return module
    with loading(source.name, "model"):
        if source.is_resized:
            _resize_vocabulary(module, source.vocab_size)
        adapted = source.adapter.apply(
            module, trains_head, keeps_precision=source.rules.keeps_adapter_precision
        )
    if source.quantized_from and not source.quantize:
        # The adapter was trained on a 4-bit base, so the base is rounded to those values, though it stays in floats.
        base = lora.inner(adapted)
        with towers.detached(base, source.rules):
            quantization.round_to_4bit(base, source.quantized_from)
    return adapted


@torch.no_grad()
def _resize_vocabulary(module: Any, size: int) -> None:
    """Resize the embeddings and the head. A new row is the mean of the old ones, and so the same at every load."""
    old_size = module.get_input_embeddings().num_embeddings
    module.resize_token_embeddings(size, mean_resizing=False)
    for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
        if layer is not None:
            layer.weight[old_size:] = layer.weight[:old_size].mean(0)
