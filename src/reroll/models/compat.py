"""Every use of a private part of torch, transformers, PEFT or bitsandbytes, each with the reason for it.

These may change in any release of those libraries, so look here first when an upgrade breaks something.
`tests/test_private_parts.py` fails when a name with a leading underscore is used in another file. Parts that have
none, but that their library keeps for its own use, belong here too.

Three uses lie in folders below this one, which cannot import it. Three kernels in `kernels/triton/` call
`torch._dynamo.maybe_mark_dynamic`, for the reason that `mark_dynamic` gives. `distributed/ranks.py` calls
`_abort_process_group`, since NCCL's orderly end would wait for a rank that has failed. A fourth is in the code
verifier, which works without torch: `runners/mounts.py` reads Python's own `sys._base_executable`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

# transformers


def attention_implementation(config: Any) -> str:
    """The name of the attention function that a model's layers call. transformers has no public way to read it."""
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """Make a model's layers call the attention function of this name.

    The public `set_attn_implementation` judges from a model's source code whether it can switch, and may decline
    with only a warning. Our probe finds that out by running the model. A vision tower keeps its own function.
    """
    vision_config = getattr(config, "vision_config", None)
    of_vision = getattr(vision_config, "_attn_implementation", None)
    config._attn_implementation = name
    if vision_config is not None and of_vision is not None:
        vision_config._attn_implementation = of_vision


def with_optional_parts(processor_class: Any) -> Any:
    """A subclass of a processor that takes None for its parts that read video or sound.

    Those need torchvision, and images do not. transformers refuses None in a method that it keeps for its own use.
    """
    members = {"check_argument_for_proper_class": lambda self, name, part: None}
    return type(processor_class.__name__, (processor_class,), members)


def forget_position_shifts(module: Any) -> None:
    """Clear what a Qwen model remembers of its last prompt's images, and would add to the next prompt's positions."""
    if hasattr(module.base_model, "rope_deltas"):
        module.base_model.rope_deltas = None


def is_stateful(module: Any) -> bool:
    """Whether transformers marks a model as recurrent. Some such models list no layer types in their config."""
    return bool(getattr(module, "_is_stateful", False))


def apply_expert_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Apply a mixture's activation to its experts' first product.

    Each family splits, clamps and combines the two halves in its own way, and only this method knows how.
    """
    return experts._apply_gate(gate_and_up)


def optional_file(name: str, file: str, revision: str | None) -> str | None:
    """The local path of a file in a model's folder or repository, or None if the model has no such file.

    Without the private flag, a missing file raises the same OSError as a failed download.
    """
    return transformers.utils.cached_file(
        name, file, revision=revision, _raise_exceptions_for_missing_entries=False
    )


def weights_left_out_of_saves(module: Any) -> list[str]:
    """The names of the tensors that `save_pretrained` would leave out. We write the shards ourselves."""
    return list(module._keys_to_ignore_on_save or ())


def without_tied_copies(module: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with each tied weight under only the name that `save_pretrained` would keep.

    transformers offers this step only as part of saving a whole model, which the host may have no memory for.
    """
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    return remove_tied_weights_from_state_dict(tensors, module)


def in_checkpoint_layout(module: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of a model's tensors, renamed and split as its family's checkpoints store them.

    transformers offers this step only as part of saving a whole model, which the host may have no memory for.
    """
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(module, tensors)


def model_from_config(model_class: Any, config: Any) -> Any:
    """A model of this class with new weights. Only the Auto classes have a public `from_config`."""
    return model_class._from_config(config)


def classifier_mixin() -> type:
    """The base class that gives a family's model a linear `score` layer, and the forward pass of a classifier.

    transformers builds its own classifiers on it, but does not export it, and has none for some families.
    """
    return GenericForSequenceClassification


def is_quantized_on_load(layer_name: str, skipped: list[str]) -> bool:
    """Whether transformers would quantise this layer, given the patterns that a checkpoint says to skip.

    The rules by which the patterns match are not documented, and only this helper of its quantisers has them.
    """
    return should_convert_module(layer_name, skipped)


def forget_quantizer(module: Any) -> None:
    """Drop transformers' record of how it read 4-bit weights, since saving would try to undo those steps.

    The public `dequantize` would also expand every layer at once.
    """
    for name in ("hf_quantizer", "is_quantized", "is_loaded_in_4bit", "quantization_method"):
        vars(module).pop(name, None)
    conversions = getattr(module, "_weight_conversions", None)
    if conversions:
        module._weight_conversions = [
            conversion for conversion in conversions if "weight.absmax" not in conversion.source_patterns
        ]


def forget_loaded_adapter(module: Any) -> None:
    """Make transformers forget that it loaded an adapter, and leave the adapter's layers in the model.

    The public `delete_adapter` would remove the layers too.
    """
    del module.peft_config
    module._hf_peft_config_loaded = False


# PEFT and bitsandbytes


def is_peft_wrapper(layer: nn.Module) -> bool:
    """Whether PEFT has put this layer in the place of one of the model's own. Its wrappers share no base class."""
    return hasattr(layer, "unload_and_optionally_merge_module") or "base_layer" in child_layers(layer)


def unwrap_by_own_method(layer: Any, merge: bool) -> Any:
    """The plain layer inside one of PEFT's wrappers that know how to remove themselves, or None for any other layer.

    The public `merge_and_unload` calls this method, but only for all of a model's layers at once.
    """
    if not hasattr(layer, "unload_and_optionally_merge_module"):
        return None
    return layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)


def make_lora_layers_plain(module: nn.Module) -> None:
    """Turn PEFT's 4-bit LoRA layers into its ordinary ones, once their base layers hold floats.

    A 4-bit LoRA layer quantises the result of a merge, and PEFT has no switch for that.
    """
    layer: Any
    for layer in module.modules():
        if type(layer).__module__ == "peft.tuners.lora.bnb":
            from peft.tuners.lora import Linear

            layer.__class__ = Linear
            layer.fan_in_fan_out = isinstance(layer.base_layer, Conv1D)


def prepare_4bit_layer(layer: Any, dtype: torch.dtype) -> None:
    """Make a 4-bit layer compute in `dtype`, and keep its backward pass. bitsandbytes has no setters for these."""
    layer.compute_dtype = dtype
    layer.compute_type_is_set = True
    layer.weight.quant_state.dtype = dtype
    # On such CPUs a pass without gradients would repack the weights for good, in a form with no backward pass.
    layer.support_avx512bf16_for_cpu = False


# torch's modules and tensors


def own_weight(layer: nn.Module) -> nn.Parameter | None:
    """The weight that a layer holds itself, if any. On PEFT's wrappers, `layer.weight` gives the wrapped layer's."""
    return layer._parameters.get("weight")


def child_layers(module: nn.Module) -> dict[str, nn.Module]:
    """A module's direct children by name. `named_children` would list a shared layer under only one of its names."""
    return {name: layer for name, layer in module._modules.items() if layer is not None}


def is_view(tensor: Tensor) -> bool:
    """Whether a tensor shares another's memory. Meta tensors have no addresses that could be compared."""
    return tensor._base is not None


def tensors_in(nested: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts, as `torch.compile` finds them. It has no public name."""
    return [value for value in tree_leaves(nested) if isinstance(value, Tensor)]


def scale_in_place(tensors: list[Tensor], factor: float) -> None:
    """Multiply many tensors by one number. On a GPU this takes a few launches, and a loop one for each tensor."""
    torch._foreach_mul_(tensors, factor)


# torch.compile


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    """Have one compilation serve every size of this dimension. The public `dynamic=True` would free them all."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    """Within this, a function may be compiled `limit` times. Past the limit, Dynamo runs it uncompiled."""
    return torch._dynamo.config.patch(recompile_limit=limit)


def error_behind_compiler(error: Exception) -> Exception | None:
    """The error that `torch.compile` met and wrapped in one of its own, if any. The wrapper's class is private."""
    return getattr(error, "inner_exception", None)


# oneDNN


def can_prepack() -> bool:
    """Whether this build of torch can lay a weight out ahead of time for products on a CPU."""
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def prepacked_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """A linear function whose weight is laid out once, for products of about `rows` rows on a CPU.

    torch reaches these two operators only through its compiler, which would take minutes and a C++ toolchain.
    """
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    # The last three arguments say that no activation follows the product.
    return lambda inputs: linear(inputs, packed, bias, "none", [], "")
