"""Our attention inside transformers' layers, and those layers recomputed or compiled."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from reroll.kernels.interface import LayerKernel
from reroll.kernels.tensors import without_cudnn_attention
from reroll.models import compat
from reroll.models.forward.long_sequences import NEVER, LongSequences, kept_on_host, token_count
from reroll.models.vision.packed import PackedImages

IMPLEMENTATION = "reroll"
# With this on, a small micro-batch would not fit the code that was compiled for a large one.
_INDUCTOR_OPTIONS = {"triton.mix_order_reduction": False}
# Each kind of layer, of pass and of model in this process counts against this limit.
_RECOMPILE_LIMIT = 256


def own_kernel(reroll_kernel: Any) -> Any:
    """Return the calling layer's `LayerKernel`, given either that or an iterator that has each layer's in turn."""
    return next(reroll_kernel) if isinstance(reroll_kernel, Iterator) else reroll_kernel


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    reroll_kernel: Any,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Run our attention for one of transformers' layers, which calls this with the arguments that it names.

    The inputs are [1, heads, tokens, size], and the output is [1, tokens, heads, size]. `s_aux` has any attention
    sinks.
    """
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise NotImplementedError("its attention has a mask or a bias of its own")
    attention = own_kernel(reroll_kernel)
    scale = scaling or query.shape[-1] ** -0.5
    # Our kernels take [tokens, heads, size].
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))

    # In latent attention, keys and values differ in size. The kernels take one size, and zeros add nothing.
    key_size = key.shape[-1]
    value_size = value.shape[-1]
    if key_size != value_size:
        size = max(key_size, value_size)
        query, key, value = (_pad_to(tensor, size) for tensor in (query, key, value))

    output = attention(query, key, value, scale, sliding_window or 0, softcap, s_aux)
    if output.shape[-1] != value_size:
        output = output[..., :value_size]
    return output[None], None  # transformers expects the attention weights second, and we have none.


def _pad_to(tensor: Tensor, size: int) -> Tensor:
    """Append zeros to a tensor's last dimension, up to `size`."""
    return nn.functional.pad(tensor, (0, size - tensor.shape[-1]))


AttentionInterface.register(IMPLEMENTATION, _attend)


def run_backbone(
    module: Any,
    ids: Tensor,
    positions: Tensor,
    kernels: Iterable[LayerKernel],
    compiled: bool = False,
    images: PackedImages | None = None,
) -> Tensor:
    """Run a model without its head over one packed sequence, and return its last hidden states, [sequence, width].

    `kernels` has an item for each layer.
    """
    # transformers hands these on to each layer, where `Layers`, `_attend` and a `Mixer` read them.
    layer_options: dict[str, Any] = {"reroll_kernel": iter(kernels)}
    if compiled:
        layer_options["reroll_compiled"] = True
    if images is None:
        output = module.base_model(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, **layer_options
        )
    else:
        with images.entering(module, decoder_layers(module), ids, positions) as inputs:
            output = module.base_model(**inputs, use_cache=False, **layer_options)
    return output.last_hidden_state.squeeze(0)


def decoder_layers(module: nn.Module) -> list[nn.Module]:
    """A model's repeated blocks, which transformers marks as those that it could checkpoint."""
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


class Layers:
    """A model's decoder layers, whose forward passes it replaces once they are to be checkpointed or compiled.

    A layer gets its own kernel object and never reads its index, so all layers of a kind share one compilation.
    """

    def __init__(self, module: nn.Module, checkpointed: bool, long_sequences: LongSequences) -> None:
        """With `checkpointed`, every pass is checkpointed, and else only those that `long_sequences` says."""
        self.modules = decoder_layers(module)
        self._long_sequences = long_sequences
        self._checkpoint_above = 0 if checkpointed else long_sequences.checkpoint_above
        self._may_compile = False
        if min(self._checkpoint_above, long_sequences.slice_above) < NEVER:
            self._take_over()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Allow the layers to be compiled within this block. Outside it, a call that needs new code runs eagerly."""
        self._take_over()
        self._may_compile = True
        try:
            with compat.recompile_limit(_RECOMPILE_LIMIT):
                yield
        finally:
            self._may_compile = False

    def _take_over(self) -> None:
        """Wrap each decoder layer's forward pass in `_run`, which adds compilation and checkpointing. It wraps once."""
        for layer in self.modules:
            is_taken_over = isinstance(layer.forward, partial)
            if not is_taken_over:
                layer.forward = partial(self._run, _Forward(layer.forward))

    def _run(self, forward: "_Forward", *args: Any, reroll_compiled: bool = False, **kwargs: Any) -> Any:
        """Run one layer's forward pass, compiled if the caller asks so, and checkpointed if gradients are recorded."""
        # The iterator has a kernel for each layer. This layer's is taken here, outside the checkpoint,
        # since the recomputation in the backward pass must not advance the iterator again.
        if "reroll_kernel" in kwargs:
            kwargs["reroll_kernel"] = own_kernel(kwargs["reroll_kernel"])
        tokens = token_count(args[0] if args else kwargs["hidden_states"])
        # A sliced pass is not compiled, since each number of slices would need its own code.
        is_sliced = tokens > self._long_sequences.slice_above
        run = partial(self._run_compiled, forward) if reroll_compiled and not is_sliced else forward.eager
        if tokens <= self._checkpoint_above or not torch.is_grad_enabled():
            return run(*args, **kwargs)

        # transformers' own switch works only in training mode, which would turn dropout on.
        recomputed = without_cudnn_attention()(partial(run, **kwargs))
        with kept_on_host() if tokens > self._long_sequences.offload_above else nullcontext():
            return checkpoint(recomputed, *args, use_reentrant=False, preserve_rng_state=False)

    def _run_compiled(self, forward: "_Forward", hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run one layer's compiled forward pass on `hidden`, [1, tokens, width].

        The inputs are prepared so that one compilation serves every layer and every number of tokens.
        """
        if torch.is_grad_enabled() and not hidden.requires_grad:
            # Under LoRA the first layer's input needs no gradient, which would cost a compilation of its own.
            hidden = hidden.detach().requires_grad_()
        for tensor in compat.tensors_in((hidden, args, kwargs)):
            has_token_dimension = tensor.shape[:2] == hidden.shape[:2]
            if has_token_dimension:
                compat.mark_dynamic(tensor, dimension=1)
        if self._may_compile:
            return forward.compiled(hidden, *args, **kwargs)
        with torch.compiler.set_stance("eager_on_recompile"):
            return forward.compiled(hidden, *args, **kwargs)


class _Forward:
    """A layer's own forward pass, and its compiled form, which is made when it is first used."""

    def __init__(self, eager: Callable[..., Any]) -> None:
        self.eager = eager

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        deterministic = {"deterministic": torch.are_deterministic_algorithms_enabled()}
        return torch.compile(self.eager, options=dict(_INDUCTOR_OPTIONS | deterministic))
