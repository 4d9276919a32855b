"""Which of a model's layers, and which of its bare weights, get LoRA adapters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from reroll.errors import InputError, nearest
from reroll.models.weights import quantization, towers
from reroll.runs.weight_rules import WeightRules

ALL_LINEAR = "all-linear"  # PEFT's name for the default targets
FUSED_GATE_AND_UP = "gate_up_proj"  # two of an expert's matrices in one weight
# PEFT refuses `out_proj` in these, since their kernels read its weight and never call it.
_STATE_SPACE_MODELS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


@dataclass
class _Candidates:
    """The full names of all that could get an adapter, in the model's order."""

    layers: list[str] = field(default_factory=list)
    # These are stacked experts and routers, which are not linear layers.
    weights: list[str] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)  # those of both kinds that `all-linear` stands for


def choose_targets(module: Any, wanted: Sequence[str], rules: WeightRules) -> tuple[list[str], list[str]]:
    """The full names of the layers, and of the bare weights, that `wanted` matches and that are not frozen."""
    candidates = _candidates(module, rules)
    chosen = set()
    for target in wanted or [ALL_LINEAR]:
        chosen.update(_names_matching(target, candidates))

    layers = [
        name
        for name in candidates.layers
        if name in chosen and not _is_frozen(module.get_submodule(name).weight)
    ]
    weights = [
        name for name in candidates.weights if name in chosen and not _is_frozen(module.get_parameter(name))
    ]
    if not layers and not weights:
        raise InputError(
            "lora_rank: every layer that would get an adapter is frozen in this model. "
            "Call `requires_grad_(True)` on the layers to adapt."
        )
    return layers, weights


def matches(name: str, target: str) -> bool:
    """Whether `target` is a run of whole parts of a dotted name, such as `q_proj`, `experts` or `layers.0.mlp`.

    Experts that hold their gate and up matrices in one weight match the name of either.
    """
    spellings = [name]
    if f"experts.{FUSED_GATE_AND_UP}" in name:
        spellings += [name.replace(FUSED_GATE_AND_UP, half) for half in ("gate_proj", "up_proj")]
    return any(f".{target}." in f".{spelling}." for spelling in spellings)


def is_stacked_experts(name: str, weight: Any) -> bool:
    """Whether a weight holds one matrix for each expert of a mixture."""
    return weight.dim() == 3 and bool(re.search(r"experts\.|(in|out)put_linear\.", name))


def _candidates(module: Any, rules: WeightRules) -> _Candidates:
    """List the layers and the bare weights that could get a LoRA adapter.

    Vision and audio towers are left out, and so is a classifier's head, which is trained in full.
    """
    tower_prefixes = tuple(f"{name}." for name in towers.names(module, rules))
    head = module.get_output_embeddings()
    candidates = _Candidates()
    for name, layer in module.named_modules():
        is_in_tower = f"{name}.".startswith(tower_prefixes)
        is_classifier_head = head is None and name in ("score", "classifier")
        if is_in_tower or is_classifier_head:
            continue
        if _can_wrap(layer, name, module.config.model_type):
            candidates.layers.append(name)
            if layer is not head and not isinstance(layer, nn.Embedding):
                candidates.defaults.append(name)
            continue
        for weight_name, weight in layer.named_parameters(prefix=name, recurse=False):
            if is_stacked_experts(weight_name, weight):
                candidates.weights.append(weight_name)
                candidates.defaults.append(weight_name)
            elif _is_router(layer) and weight.dim() == 2:
                candidates.weights.append(weight_name)
    return candidates


def _can_wrap(layer: nn.Module, name: str, model_type: str) -> bool:
    """Whether PEFT can put a LoRA layer in this layer's place."""
    if model_type in _STATE_SPACE_MODELS and name.endswith(".out_proj"):
        return False
    # A router may be a subclass of a linear layer, but it returns more than the product.
    return isinstance(layer, nn.Linear | Conv1D | nn.Embedding) and not _is_router(layer)


def _is_router(layer: nn.Module) -> bool:
    return "Router" in type(layer).__name__


def _names_matching(target: str, candidates: _Candidates) -> list[str]:
    """The full names that one of `lora_targets` stands for. If there are none, an error lists the possible ones."""
    all_names = candidates.layers + candidates.weights
    if target == ALL_LINEAR:
        found = candidates.defaults
    else:
        found = [name for name in all_names if matches(name, target)]
    if found:
        return found

    last_parts = [name.removesuffix(".weight").split(".")[-1] for name in all_names]
    known = list(dict.fromkeys(last_parts))
    raise InputError(
        f"lora_targets: the text model has no layer named {target}.{nearest(target, known)} "
        f"It has {', '.join(known)}."
    )


def _is_frozen(weight: Any) -> bool:
    """Whether the caller froze this weight. A quantised weight never has a gradient, so it does not count."""
    return not weight.requires_grad and not quantization.is_4bit_weight(weight)
