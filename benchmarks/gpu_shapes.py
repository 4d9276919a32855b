"""The models and the work of the GPU benchmark, in the order in which they run. All weights are random."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.workloads import QWEN3_5_SHAPE, QWEN3_8B_SHAPE, QWEN_SHAPE

_QWEN_7B_SHAPE = {
    "vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28,
    "num_attention_heads": 28, "num_key_value_heads": 4,
}  # fmt: skip
# It has Qwen3.5-0.8B's vocabulary, width, depth and heads, and an MLP that brings it to as many weights.
_DENSE_TWIN = {
    name: value for name, value in QWEN3_5_SHAPE.items() if not name.startswith(("linear_", "layer_"))
}
_DENSE_TWIN["intermediate_size"] = 5056
_REHEARSAL_SIZES = {
    "vocab_size": 50_304, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "linear_num_key_heads": 1,
    "linear_num_value_heads": 1, "layer_types": QWEN3_5_SHAPE["layer_types"][:4],
}  # fmt: skip


@dataclass(frozen=True)
class GpuShape:
    family: str
    sizes: dict[str, Any]
    workload: str  # its name in `WORKLOADS`
    mean_length: int = 400  # One token in this many ends a completion.
    updates: int = 4  # The first is not among those timed.
    options: dict[str, Any] = field(default_factory=dict)  # of `reroll.train`
    free_gib: float | None = None  # The rest of the card is filled, so that it stands in for a smaller one.
    is_beside_trl: bool = False

    def rehearsal_sizes(self) -> dict[str, Any]:
        """The sizes of a tiny model of the same kind."""
        return {name: _REHEARSAL_SIZES.get(name, value) for name, value in self.sizes.items()}


GPU_SHAPES = {
    "paper": GpuShape("qwen2", QWEN_SHAPE, "paper", updates=6, is_beside_trl=True),
    "hybrid": GpuShape("qwen3_5_text", QWEN3_5_SHAPE, "paper"),
    "dense-twin": GpuShape("qwen3", _DENSE_TWIN, "paper"),
    "agent": GpuShape("qwen2", QWEN_SHAPE, "agent", mean_length=100),
    "long-context": GpuShape(
        "qwen3",
        QWEN3_8B_SHAPE,
        "long-context",
        updates=2,
        options={"quantize": "4bit", "merge_adapter": False, "compile": False},
        free_gib=23,
    ),
    "7b-lora": GpuShape(
        "qwen2", _QWEN_7B_SHAPE, "7b-lora", options={"merge_adapter": False}, is_beside_trl=True
    ),
}
