"""What a model's scorer and its decoder share: the module, its device, its precision and its kernels."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from reroll.images.tokens import has_images
from reroll.kernels import pytorch
from reroll.kernels.interface import Kernels, LayerKernel, Spans
from reroll.kernels.tensors import without_cudnn_attention
from reroll.models import compat
from reroll.models.adapters.head_adapter import HeadWeights, head_weights
from reroll.models.devices import Placement, autocast
from reroll.models.forward import experts, mixers
from reroll.models.forward.findings import Findings
from reroll.models.forward.packed_recurrence import plan_layers
from reroll.models.loading.source import ModelSource
from reroll.models.vision.tower import Tower

# This is added to the logit of a token that may never be drawn. It fits in fp16, and unlike -inf makes no NaN.
_BAN = -1e4


@dataclass
class Runtime:
    module: Any  # the transformers model
    source: ModelSource
    placement: Placement
    compute_dtype: torch.dtype
    tower: Tower | None = None  # set if the model can see images
    findings: Findings = field(default_factory=Findings)
    # The self-checks change these two, as each faster part passes.
    kernels: Kernels = pytorch.KERNELS
    is_compiled: bool = False

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @cached_property
    def ban(self) -> Tensor | None:
        """What is added to the logits, [vocabulary], so that an image's placeholder is never drawn.

        The sampler and the trainer both add it, and so agree. It is None for a model that reads only text.
        """
        if self.tower is None:
            return None
        placeholder = self.tower.processor.placeholder_id
        with torch.inference_mode(False):
            is_placeholder = torch.arange(self.source.vocab_size, device=self.device) == placeholder
            return torch.where(is_placeholder, _BAN, 0.0)

    def banned(self, logits: Tensor) -> Tensor:
        """Return logits of the whole vocabulary, in which no image's placeholder can be drawn."""
        return logits if self.ban is None else logits + self.ban

    def head(self) -> Any:
        """An object with the `weight` and the `bias` that our kernels read, with any adapter and any ban added in."""
        head = head_weights(self.module.get_output_embeddings())
        if self.ban is None:
            return head
        bias = self.ban if head.bias is None else self.ban + head.bias
        return HeadWeights(head.weight, bias.to(head.weight.dtype))

    @contextmanager
    def autocast(self, cache: bool = True) -> Iterator[None]:
        """Set the precision and the choice of attention kernels under which every forward pass runs."""
        with autocast(self.device, self.compute_dtype, cache), without_cudnn_attention():
            yield

    def image_inputs(self, ids: list[int], copies: int = 1) -> AbstractContextManager[dict[str, Tensor]]:
        """Within this, the model's own forward pass can read the images among `ids`, given the yielded arguments."""
        if self.tower is None or not has_images(ids):
            return nullcontext({})
        return self.tower.own_inputs(self.module, ids, self.device, copies)

    def plan_layers(self, groups: Sequence[Spans], device: torch.device) -> Iterable[LayerKernel]:
        """Plan each layer's attention or recurrence over one packed sequence, with the present kernels."""
        return plan_layers(self.kernels, self.findings.states, groups, device)

    def use(self, kernels: Kernels) -> None:
        """Run with these kernels from now on. The model's expert layers hold their own, so they are told too."""
        self.kernels = kernels
        experts.use_matmul(self.module, kernels.grouped_matmul)

    @contextmanager
    def plainly(self) -> Iterator[None]:
        """Within this, the model runs its original attention and PyTorch's other kernels, as a baseline for checks."""
        config = self.module.config
        attention = compat.attention_implementation(config)
        if self.findings.own_attention:
            compat.set_attention_implementation(config, self.findings.own_attention)
        experts.use_matmul(self.module, pytorch.KERNELS.grouped_matmul)
        try:
            with mixers.on_single_rows(self.module):
                yield
        finally:
            experts.use_matmul(self.module, self.kernels.grouped_matmul)
            if self.findings.own_attention:
                compat.set_attention_implementation(config, attention)
