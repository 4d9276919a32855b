"""LoRA through PEFT. PEFT is imported only where a run uses it, since importing it takes a second."""

import warnings
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from reroll.errors import InputError
from reroll.models import compat
from reroll.models.adapters.targets import ALL_LINEAR, FUSED_GATE_AND_UP, choose_targets, is_stacked_experts
from reroll.models.config import LoraSettings
from reroll.runs.weight_rules import WeightRules

LR_FACTOR = 10  # Adapters need a higher rate than full weights to move as far.
# These kinds of adapter, and any kind with one of these settings, work only through PEFT's own forward pass.
_UNMERGEABLE_KINDS = ("ADAPTION_PROMPT", "POLY", "XLORA")
_UNMERGEABLE_SETTINGS = ("alora_invocation_tokens", "layer_replication")


def is_adapted(module: Any) -> bool:
    """Whether this is a PEFT model, which wraps a transformers model."""
    return hasattr(module, "peft_config") and hasattr(module, "merge_and_unload")


def inner(module: Any) -> Any:
    """The transformers model inside a PEFT model, or else `module` itself. Any adapters are inside its layers."""
    return module.get_base_model() if is_adapted(module) else module


def own_layer(layer: Any) -> Any:
    """Return the layer that really runs: the trainable copy, if PEFT has made one, and else `layer` itself."""
    if hasattr(layer, "modules_to_save"):
        return layer.modules_to_save[layer.active_adapters[0]]
    return layer


def low_rank_factors(layer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return B and A if a layer computes just what its base layer would with B @ A added to its weight, else None."""
    from peft.tuners.lora import Linear

    if type(layer) is not Linear or layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        return None
    (name,) = layer.active_adapters
    # A variant, such as DoRA, does more than add a product.
    if name not in layer.lora_A or name in layer.lora_variant or layer.lora_B[name].bias is not None:
        return None
    return layer.lora_B[name].weight.detach() * layer.scaling[name], layer.lora_A[name].weight.detach()


def config_of(model: Any) -> Any:
    """The PEFT config of a model's active adapter, whether PEFT or transformers put it there. None without one."""
    if not getattr(model, "peft_config", None):
        return None
    # It is a method of a transformers model, and a property of a PEFT model.
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InputError(f"model: it has {len(active)} active adapters. Choose one with its `set_adapter`.")
    return model.peft_config[active[0]]


def rank_of(config: Any) -> int:
    """The rank in a PEFT config. Kinds of adapter that have none, such as IA3, count as 1."""
    return getattr(config, "r", None) or 1


def check_kind(config: Any, name: str) -> None:
    """Refuse an adapter that is not a change to the weights, since we sample and score without PEFT's forward pass."""
    kind = config.peft_type.value
    settings = [setting for setting in _UNMERGEABLE_SETTINGS if getattr(config, setting, None)]
    if config.is_prompt_learning or settings or kind in _UNMERGEABLE_KINDS:
        description = " with ".join([kind, *settings])
        raise InputError(
            f"{name} is a PEFT adapter of the kind {description}, which "
            "cannot be merged into a model's weights. Name a LoRA adapter, or its base model."
        )


def inject(module: Any, config: Any, name: str = "default") -> Any:
    """Put new adapters into a model's layers, and return the PEFT model around it."""
    from peft import get_peft_model

    # PEFT warns about tied weights and about targets, both of which we handle ourselves.
    with warnings.catch_warnings(action="ignore"):
        return get_peft_model(module, config, name)


def as_peft_model(module: Any) -> Any:
    """Wrap a transformers model that holds an adapter by itself in a PEFT model. Any other comes back as it is."""
    if is_adapted(module):
        return module
    config = config_of(module)
    if config is None:
        return module

    (adapter_name,) = module.active_adapters()
    weights_before = dict(module.named_parameters())
    compat.forget_loaded_adapter(module)
    adapted = inject(module, config, adapter_name)
    # PEFT has drawn the adapter's values anew, so the loaded ones are put back.
    for name, weight in module.named_parameters():
        weight.data = weights_before[name].data
        weight.requires_grad = weights_before[name].requires_grad
    return adapted


def add_adapters(module: Any, settings: LoraSettings, classifier: bool, rules: WeightRules) -> Any:
    """Return a PEFT model that trains adapters: new ones, or those that `module` already has."""
    if is_adapted(module):
        _check_same_rank(module, settings.lora_rank)
        return module
    if not rules.chooses_lora_targets:
        return inject(module, _lora_config(module, settings, classifier, layers=ALL_LINEAR, weights=[]))

    layers, weights = choose_targets(module, settings.lora_targets, rules)
    adapted = inject(module, _lora_config(module, settings, classifier, layers=layers, weights=weights))
    if expert_weights(module):
        # PEFT has shortened the names, and at the next load they would match experts too.
        adapted.active_peft_config.target_modules = set(layers)
    return adapted


def _check_same_rank(adapted: Any, wanted_rank: int) -> None:
    """Refuse to go on training a model's adapter under another rank than it has."""
    rank = rank_of(adapted.active_peft_config)
    if rank != wanted_rank:
        raise InputError(
            f"lora_rank: the model's adapter has rank {rank}. Pass --lora-rank {rank} to go on "
            "training it, or 0 to merge it and train all weights."
        )


def _lora_config(
    module: Any, settings: LoraSettings, classifier: bool, layers: list[str] | str, weights: list[str]
) -> Any:
    """PEFT's config for new adapters on these layers and on these bare weights."""
    from peft import LoraConfig

    rank = settings.lora_rank
    alpha = settings.lora_alpha or 2 * rank
    rank_pattern = {}
    alpha_pattern = {}
    if any(name.endswith(FUSED_GATE_AND_UP) for name in weights):
        # Such a weight holds two matrices, and each should have `rank`.
        pattern = rf".*\.{FUSED_GATE_AND_UP}"
        rank_pattern[pattern] = 2 * rank
        alpha_pattern[pattern] = 2 * alpha
    return LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=layers or None,
        target_parameters=weights or None,
        rank_pattern=rank_pattern,
        alpha_pattern=alpha_pattern,
        task_type="SEQ_CLS" if classifier else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in module.modules()),
    )


def merged(adapted: Any) -> Any:
    """Merge a PEFT model's adapters into its weights, and return the plain model. `adapted` cannot be used again.

    Tied embeddings and head stay tied only if they are still equal afterwards.
    """
    module = adapted.get_base_model()
    embeddings_and_head = [module.get_input_embeddings(), module.get_output_embeddings()]
    their_layers = []
    for outer_layer in embeddings_and_head:
        if outer_layer is not None:
            their_layers += outer_layer.modules()
    # A plain layer counts as one module, whereas PEFT's wrapper has further modules inside it.
    is_either_adapted = len(their_layers) > len(embeddings_and_head)
    if is_either_adapted:
        # An adapter on one of two tied layers leaves the other as it was, so each needs a weight of its own.
        _untie(their_layers)

    configs = (module.config, module.config.get_text_config())
    tied_configs = [config for config in configs if getattr(config, "tie_word_embeddings", False)]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        module = adapted.merge_and_unload()
    if is_either_adapted and tied_configs:
        _tie_again_if_equal(module, tied_configs)
    return module


def _untie(layers: list[Any]) -> None:
    """Give each layer that shares its weight with an earlier one a copy of its own."""
    seen = set()
    for layer in layers:
        weight = compat.own_weight(layer)
        if weight is not None and weight in seen:
            layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=weight.requires_grad)
        seen.add(weight)


def _tie_again_if_equal(module: Any, configs: list[Any]) -> None:
    """Let the head share the embeddings' weight if the two are equal, and record in the configs whether it does."""
    head = module.get_output_embeddings()
    if head is None:
        return
    embeddings = module.get_input_embeddings()
    is_tied = torch.equal(head.weight, embeddings.weight)
    if is_tied:
        head.weight = embeddings.weight
    for config in configs:
        config.tie_word_embeddings = is_tied


def expert_weights(module: Any) -> int:
    """The number of values in a model's stacked experts. It is 0 for a dense model."""
    return sum(weight.numel() for weight in stacked_experts(module))


def stacked_experts(module: Any) -> list[Any]:
    """A model's weights that hold one matrix for each expert of a mixture."""
    return [weight for name, weight in module.named_parameters() if is_stacked_experts(name, weight)]
