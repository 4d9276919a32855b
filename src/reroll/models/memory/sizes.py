"""The counts of a model that its memory follows from, taken from a copy with shapes and no values."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from reroll.models.adapters import lora
from reroll.models.devices import Placement
from reroll.models.forward.layers import decoder_layers
from reroll.models.forward.long_sequences import mlps_of
from reroll.models.forward.recurrent import RecurrentMemory
from reroll.models.loading.messages import quietly
from reroll.models.loading.source import ModelSource
from reroll.models.loading.trained import meta_model
from reroll.models.weights import quantization

_USUAL_EXPERTS_PER_TOKEN = 2  # for a config that does not say


@dataclass(frozen=True)
class Sizes:
    """How large a model's parts are. The counts of weights and of values are in numbers, and not in bytes."""

    layers: int
    can_checkpoint: bool
    weights: int
    trained: int
    quantized: int
    embeddings: int  # the trained weights of the embeddings and of the head
    matrices: int  # the weights of the linear layers, the experts and the head
    product_values: int  # the inputs and outputs of all the matrix products that one token goes through
    mlp_values: int  # those among them that are in the parts which can run in slices of tokens
    norm_values: int  # the inputs of all the layers' norms, for one token
    cached_values: int  # the keys and values of one token
    recurrent: RecurrentMemory

    @classmethod
    def of(
        cls,
        source: ModelSource,
        placement: Placement,
        *,
        lora_rank: int,
        lora_targets: tuple[str, ...],
        trainable: bool,
        has_head: bool,
    ) -> "Sizes":
        """Count a model's parts. Without `has_head` it is a classifier, whose head is too small to count."""
        with quietly():
            module = meta_model(source, lora_rank, lora_targets, classifier=not has_head, trainable=trainable)
            is_cuda = placement.device.type == "cuda"
            recurrent = RecurrentMemory.of(module, source.width, placement.dtype, is_cuda)
        config = module.config.get_text_config()
        linears = _linear_weights(module)
        experts = lora.stacked_experts(module)
        matrices = [*linears.values(), *experts]
        ends = {module.get_input_embeddings().weight}
        head = module.get_output_embeddings() if has_head else None
        if head is not None:
            matrices.append(head.weight)
            ends.add(head.weight)
        quantized_layers = quantization.quantized_layers(module) if source.quantize else {}
        return cls(
            layers=config.num_hidden_layers,
            can_checkpoint=bool(decoder_layers(module)),
            weights=module.num_parameters(),
            trained=module.num_parameters(only_trainable=True),
            quantized=sum(layer.weight.numel() for layer in quantized_layers.values()),
            embeddings=sum(weight.numel() for weight in ends if weight.requires_grad),
            matrices=sum(weight.numel() for weight in matrices),
            product_values=_product_values(linears.values(), experts, config),
            mlp_values=_mlp_values(module, linears.values(), experts, config),
            norm_values=_norm_values(module),
            cached_values=_cached_values(linears, config, source.width),
            recurrent=recurrent,
        )


def _linear_weights(module: Any) -> dict[str, Any]:
    """The weights of the backbone's linear layers, by their layers' paths. Adapters are left out."""
    return {
        path: layer.weight
        for path, layer in module.base_model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and ".lora_" not in path
    }


def _product_values(linears: Iterable[Any], experts: list[Any], config: Any) -> int:
    """The number of inputs and outputs of the products with these weights, for one token."""
    experts_per_token = (
        getattr(config, "num_experts_per_tok", None)
        or getattr(config, "top_k_experts", None)
        or _USUAL_EXPERTS_PER_TOKEN
    )
    # A linear layer's weight is [outputs, inputs]. Stacked experts have one more dimension in front.
    in_linears = sum(sum(weight.shape) for weight in linears)
    in_one_expert = sum(sum(weight.shape[1:]) for weight in experts)
    return in_linears + experts_per_token * in_one_expert


def _mlp_values(module: Any, linears: Iterable[Any], experts: list[Any], config: Any) -> int:
    """The number of inputs and outputs of the products in the layers' MLPs, for one token."""
    mlps = [mlp for layer in decoder_layers(module) for mlp in mlps_of(layer)]
    in_mlps = {weight for mlp in mlps for weight in mlp.parameters()}
    own_linears = [weight for weight in linears if weight in in_mlps]
    own_experts = [weight for weight in experts if weight in in_mlps]
    return _product_values(own_linears, own_experts, config)


def _norm_values(module: Any) -> int:
    """The number of values that all the backbone's norms take in, for one token."""
    values = 0
    for parent in module.base_model.modules():
        for name, part in parent.named_children():
            if "Norm" in type(part).__name__ and getattr(part, "weight", None) is not None:
                # The weight of a norm such as `q_norm` has the size of one head, but it runs on all of `q_proj`.
                projection = getattr(parent, name.split("_")[0] + "_proj", None)
                values += getattr(projection, "out_features", None) or part.weight.numel()
    return values


def _cached_values(linears: dict[str, Any], config: Any, width: int) -> int:
    """The number of values that the cache holds for one token: a key and a value in each attention layer."""
    # Counting the projections leaves out recurrent layers, and layers that share another's keys.
    key_sizes = [
        len(weight)
        for path, weight in linears.items()
        if path.removesuffix(".base_layer").endswith(".k_proj")
    ]
    if key_sizes:
        return 2 * sum(key_sizes)

    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or width // heads
    return 2 * config.num_hidden_layers * key_heads * head_size
