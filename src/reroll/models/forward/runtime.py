"""What a model's scorer and its decoder share: the module, its device, its precision and its kernels."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from reroll.kernels import pytorch
from reroll.kernels.interface import Kernels, LayerKernel, Spans
from reroll.kernels.tensors import without_cudnn_attention
from reroll.models import compat
from reroll.models.devices import Placement, autocast
from reroll.models.forward import experts, mixers
from reroll.models.forward.findings import Findings
from reroll.models.forward.packed_recurrence import plan_layers
from reroll.models.loading.source import ModelSource


@dataclass
class Runtime:
    module: Any  # the transformers model
    source: ModelSource
    placement: Placement
    compute_dtype: torch.dtype
    findings: Findings = field(default_factory=Findings)
    # The self-checks change these two, as each faster part passes.
    kernels: Kernels = pytorch.KERNELS
    is_compiled: bool = False

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @contextmanager
    def autocast(self, cache: bool = True) -> Iterator[None]:
        """Set the precision and the choice of attention kernels under which every forward pass runs."""
        with autocast(self.device, self.compute_dtype, cache), without_cudnn_attention():
            yield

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
