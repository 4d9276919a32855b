"""The bytes that one decode step moves on a GPU, counted on the meta device with Triton's kernels.

Every operator and kernel is taken to read each of its tensors once and to write its results once. The layers are not
compiled, so this is an upper bound. A kernel that has only a cache's address counts as `tests/kernels/` shows it to
behave: attention reads its rows' keys and values once, and a recurrent step reads and writes its rows' states once.
"""

import math
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from triton.runtime.jit import JITFunction

from reroll.kernels.interface import Distribution
from reroll.kernels.kv_cache import PAGE_SIZE, KVCacheSpec, pages_for
from reroll.kernels.triton import KERNELS, draw
from reroll.models import compat
from reroll.models.devices import Placement
from reroll.models.forward import mixers
from reroll.models.forward.findings import Findings
from reroll.models.forward.layers import IMPLEMENTATION
from reroll.models.forward.runtime import Runtime
from reroll.models.loading.source import ModelSource
from reroll.sampling.engine.graphs import DecodeBatch
from reroll.sampling.engine.model_runner import ModelRunner

_META = torch.device("meta")
_DTYPE = torch.bfloat16
_LOOKUPS = (
    torch.ops.aten.embedding.default,
    torch.ops.aten.index.Tensor,
)  # These read only what they return.


@dataclass
class StepTraffic:
    moved: int = 0
    launches: int = 0
    necessary: int = 0  # the weights, the rows' keys and values, and one read and one write of their states


class _Counting(TorchDispatchMode):
    def __init__(self, traffic: StepTraffic, bytes_by_address: dict[str, int]) -> None:
        super().__init__()
        self._traffic = traffic
        self._bytes_by_address = bytes_by_address

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        moves_nothing = operator.is_view or "empty" in operator.name() or "view" in operator.name()
        if not moves_nothing:
            read = result if operator in _LOOKUPS else (args, kwargs)
            self.note_launch(compat.tensors_in((read, result)))
            self._traffic.moved += self._bytes_by_address.get(operator.name(), 0)
        return result

    def note_launch(self, tensors: list[Tensor]) -> None:
        self._traffic.launches += 1
        self._traffic.moved += sum(
            min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors
        )

    def note_kernel(self, kernel: JITFunction, *args: Any, **named: Any) -> None:
        """Count a Triton kernel that is launched directly. The last one of a draw reads one block of the head a row."""
        if kernel is draw._draw:
            named["weight"] = named["weight"][: len(named["hidden"]) * named["BLOCK_VOCAB"]]
        self.note_launch(compat.tensors_in((args, named)))


def decode_step_traffic(config: Any, rows: int, length: int) -> StepTraffic:
    """Count one decode step of a hybrid model, for rows that each have `length` tokens of their own."""
    runner = _meta_runner(config)
    findings = runner.runtime.findings
    assert findings.paged_cache is not None
    assert findings.states is not None
    shape = findings.states.shape
    keys_and_values = rows * length * findings.paged_cache.page_bytes(_DTYPE) // PAGE_SIZE
    windows = rows * shape.window * shape.channels * _DTYPE.itemsize
    bytes_by_address = {
        "reroll::paged_attention": keys_and_values // findings.paged_cache.layers,
        "reroll::convolve_step": 2 * windows,
        "reroll::delta_step": 2 * (rows * shape.nbytes(_DTYPE) - windows),
    }
    weights = sum(weight.nbytes for weight in runner.runtime.module.parameters())
    traffic = StepTraffic(necessary=weights + keys_and_values + 2 * rows * findings.states.slot_bytes(_DTYPE))

    def numbers(*sizes: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(math.prod(sizes), dtype=dtype, device=_META).view(sizes)

    table = numbers(rows, pages_for(length), dtype=torch.int32)
    uniforms = numbers(rows, 1, 2, dtype=torch.float32)
    batch = DecodeBatch.of(numbers(rows), numbers(rows), table, numbers(rows), numbers(rows), uniforms)
    counting = _Counting(traffic, bytes_by_address)
    with torch.no_grad(), counting, mock.patch.object(JITFunction, "run", autospec=True) as launch:
        launch.side_effect = counting.note_kernel
        runner.decode_step(batch)
    return traffic


def _meta_runner(config: Any) -> ModelRunner:
    """A runner of a model that has no values, set up as the probe would leave it."""
    with _META:
        module = AutoModelForCausalLM.from_config(config, dtype=_DTYPE).eval()
    compat.set_attention_implementation(module.config, IMPLEMENTATION)
    mixers.take_over(module)
    states = mixers.state_spec(module)
    assert states is not None
    attention_layers = config.num_hidden_layers - states.layers
    cache = KVCacheSpec(
        attention_layers, config.num_attention_heads, config.num_key_value_heads, config.head_dim
    )
    source = ModelSource("meta", config, None, frozenset())
    findings = Findings(paged_cache=cache, states=states)
    runtime = Runtime(module, source, Placement(_META, _DTYPE), _DTYPE, findings=findings, kernels=KERNELS)
    return ModelRunner(runtime, Distribution(), prefill_tokens=0)
