"""Which of a model's weights are trained, and that same model without values, to check and plan a run with."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from reroll.models.adapters import lora
from reroll.models.adapters.head_adapter import untrained_tokens
from reroll.models.adapters.targets import ALL_LINEAR, matches
from reroll.models.config import LoraSettings
from reroll.models.loading import heads
from reroll.models.loading.messages import loading
from reroll.models.loading.pretrained import check_classifier, prepare_copy
from reroll.models.loading.source import ModelSource
from reroll.models.weights import towers
from reroll.terminal import log


def with_trained_weights(
    module: Any, source: ModelSource, settings: LoraSettings, trainable: bool, classifier: bool
) -> Any:
    """Add, keep or merge a model's adapters, and leave `requires_grad` on just the weights that are trained."""
    if settings.lora_rank:
        settings = _with_head_if_needed(module, source, settings)
        return lora.add_adapters(module, settings, classifier, source.rules)
    # Over 4-bit weights an adapter stays apart, as it was in training: quantising the sum would round it away.
    if lora.is_adapted(module) and not source.quantize:
        module = lora.merged(module).requires_grad_(trainable)
    if not trainable:
        module.requires_grad_(False)
    return module


def _with_head_if_needed(module: Any, source: ModelSource, settings: LoraSettings) -> LoraSettings:
    """Add the output head to the LoRA targets, if the data teaches a token that the model was never trained on.

    Adapters on the layers alone cannot teach such a token. If the user chose the targets, this only warns.
    """
    if not settings.taught_tokens:
        return settings
    head = lora.inner(module).get_output_embeddings()
    untrained = untrained_tokens(head, settings.taught_tokens)
    if not untrained:
        return settings
    head_name = next(name for name, layer in lora.inner(module).named_modules() if layer is head)
    if any(matches(head_name, target) for target in settings.lora_targets):
        return settings

    token_names = ", ".join(source.tokenizer.convert_ids_to_tokens(untrained))
    cause = f"{source.name} was never trained on {token_names}"
    are_targets_fixed = bool(settings.lora_targets) or lora.is_adapted(module)
    if are_targets_fixed:
        log.warning(
            "%s, and adapters on its layers cannot teach it to write that. "
            "Train a new adapter with %s among lora_targets, or train all weights.",
            cause,
            head_name,
        )
        return settings
    log.warning("%s, so its head gets an adapter too. --lora-targets all-linear leaves it out.", cause)
    return replace(settings, lora_targets=(ALL_LINEAR, head_name))


def meta_model(
    source: ModelSource,
    lora_rank: int = 0,
    lora_targets: tuple[str, ...] = (),
    *,
    classifier: bool = False,
    trainable: bool = True,
) -> Any:
    """Build what `Network.module` will be, on the meta device: with its head and adapters, and without its towers.

    Its weights have their unquantised shapes, and their dtypes mean nothing. Where `source.quantize` is set,
    `quantization.quantized_layers` names the layers that will be in 4 bits.
    """
    if classifier:
        check_classifier(source)
    with loading(source.name, "model"), torch.random.fork_rng(devices=[]), torch.device("meta"):
        if source.loaded is None:
            module = _meta_from_config(source, classifier, trainable)
        else:
            module = _meta_from_object(source)
        will_be_merged = lora.is_adapted(module) and not lora_rank and not source.quantize
        if will_be_merged:
            # Merging needs values. Dropping the adapter gives the same shapes.
            module = module.unload().requires_grad_(True)
        settings = LoraSettings(lora_rank, lora_targets=lora_targets)
        module = lora.inner(with_trained_weights(module, source, settings, trainable, classifier))
    if source.rules.sets_towers_aside:
        towers.detach(module, source.rules)
    return module


def count_tower_weights(source: ModelSource) -> int:
    """Count the weights of a language model's towers, without loading them."""
    with loading(source.name, "model"), torch.random.fork_rng(devices=[]), torch.device("meta"):
        module = heads.causal_class(source.config, with_towers=True).from_config(copy.deepcopy(source.config))
    parts = towers.detach(module, source.rules).values()
    return sum(weight.numel() for part in parts for weight in part.parameters())


def _meta_from_config(source: ModelSource, classifier: bool, trainable: bool) -> Any:
    """Build a model and any saved adapter from their configs. The caller has made meta the default device."""
    config = copy.deepcopy(source.config)
    trains_head = classifier and trainable
    if trains_head:
        config.num_labels = 1
    if classifier:
        model_class = heads.classifier_class(config)
    else:
        model_class = heads.causal_class(config, with_towers=source.rules.sets_towers_aside)
    module = model_class.from_config(config, trust_remote_code=source.trust_remote_code)
    if source.adapter is None:
        return module
    return source.adapter.inject(module, trains_head, is_meta=True)


def _meta_from_object(source: ModelSource) -> Any:
    """Copy the caller's model without its values. The caller has made meta the default device."""
    # `deepcopy` takes these in place of the tensors that have these ids, so no values are ever copied.
    replacements: dict[int, Any] = {}
    for buffer in source.loaded.buffers():
        replacements[id(buffer)] = buffer.to("meta")
    for weight in source.loaded.parameters():
        replacements[id(weight)] = _empty_weight(weight)
    module = copy.deepcopy(source.loaded, replacements)

    # Unmerging an adapter needs values, so the copy is only marked as unmerged.
    for layer in module.modules():
        if "merged_adapters" in vars(layer):
            layer.merged_adapters.clear()
    return prepare_copy(module, source)


def _empty_weight(weight: nn.Parameter) -> nn.Parameter:
    """An empty weight of the same shape. A 4-bit one gets its unpacked shape, and still counts as quantised."""
    quant_state = getattr(weight, "quant_state", None)
    shape = quant_state.shape if quant_state else weight.shape
    empty: Any = nn.Parameter(torch.empty(shape), requires_grad=weight.requires_grad)
    if quant_state:
        empty.quant_state = None  # It is the presence of this attribute that marks a weight as quantised.
    return empty
