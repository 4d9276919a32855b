"""Build every Triton kernel for a card that is not here: python -m tests.kernels.build CAPABILITY

The bodies are called on tensors without memory, which also shows that none of them reads a value back. Each launch
goes to the compiler, with the specialisation that Triton would give it, in place of the card.
"""

import json
import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from reroll.kernels import tensors
from reroll.kernels.interface import Distribution, LogitTransform
from reroll.kernels.kv_cache import PAGE_SIZE
from reroll.kernels.triton import draw, grouped_matmul, head, packed_attention, paged_attention, state_step

# Width, vocabulary, heads, key heads, head size, window and soft cap.
SHAPES = {
    "Qwen2.5-0.5B": (896, 151_936, 14, 2, 64, 0, None),
    "Llama 3 8B": (4096, 128_256, 32, 8, 128, 0, None),
    "Gemma 2 9B": (3584, 256_000, 16, 8, 256, 4096, 30.0),
}
_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int64: "*i64",
    torch.int32: "*i32",
}


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_products(width, vocab, heads, kv_heads, size, window, softcap):
    """The kernels that need tensor cores."""
    half = partial(empty, dtype=torch.bfloat16)
    layer = torch.nn.Linear(width, vocab, bias=False, device="meta", dtype=torch.bfloat16)
    hidden, targets = half(3000, width).requires_grad_(), empty(3000, dtype=torch.int64)
    logp, _ = head.scores(hidden, layer, targets, 1.0, True, torch.bfloat16, LogitTransform(1.0, softcap))
    logp.sum().backward()
    states = [half(3000, count, size) for count in (heads, kv_heads, kv_heads)]
    layout = empty(3000, 5, dtype=torch.int32)
    out, lse = packed_attention.forward(*states, layout, 0.1, window, softcap, None)
    packed_attention.backward(*states, layout, out, lse, out, 0.1, window, softcap)
    for rows in (4, 1024) if width < 1000 else (4,):
        draw.draw(half(rows, width), layer, empty(rows, 2, dtype=torch.float32), Distribution())
    ends = empty(64, dtype=torch.int32)
    grouped_matmul.weight_gradient(hidden, grouped_matmul.forward(hidden, half(64, 768, width), ends), ends)


def launch_decoding(dtype, width, vocab, heads, kv_heads, size, window, softcap):
    """The kernels that every card gets. The recurrent ones have the sizes of Qwen3.5's larger models."""
    half = partial(empty, dtype=dtype)
    addresses = empty(2, dtype=torch.int64)
    for rows in (4, 1024) if width < 1000 else (4,):  # few rows split their keys, which takes one more kernel
        states = [half(rows, count, size) for count in (heads, kv_heads, kv_heads)]
        table, positions = empty(rows, 4096 // PAGE_SIZE, dtype=torch.int32), empty(rows, dtype=torch.int64)
        paged_attention.attend(*states, addresses, table, positions, 0.1, window, softcap, None)
    for limit, by_count in ((20, True), (0.9, False)):
        draw.cutoff(empty(4, vocab, dtype=torch.float32), limit, by_count=by_count)

    slots, keys = empty(4, dtype=torch.int64), half(4, 16, 128)
    state_step.convolve(half(4, 8192), half(8192, 4), None, addresses, slots)
    state_step.delta_step(
        keys, keys, half(4, 32, 128), empty(4, 32, dtype=torch.float32), half(4, 32), addresses, slots
    )


def source_of(kernel, arguments):
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            signature[name] = _TYPES[value.dtype] if torch.is_tensor(value) else "i32"
            if torch.is_tensor(value) or (value % 16 == 0 and not parameter.do_not_specialize):
                aligned[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, aligned)


def shared_memory(capability):
    """The most bytes that each kernel takes, for each model."""
    found, target = {}, GPUTarget("cuda", capability, 32)

    def build(kernel, *values, grid, warmup, **named):
        options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
        source = source_of(kernel, dict(zip(kernel.arg_names, values, strict=False)) | named)
        size = triton.compile(source, target, options).metadata.shared
        found[model][kernel.__name__] = max(size, found[model].get(kernel.__name__, 0))

    JITFunction.run = build
    tensors.is_before_ampere = lambda device: capability < 80
    # The cards with the least memory get every shape, and the others the one that takes most.
    for model, shape in list(SHAPES.items())[0 if capability in (75, 89) else -1 :]:
        found[model] = {}
        launch_decoding(torch.float16 if capability < 80 else torch.bfloat16, *shape)
        if capability >= 80:
            launch_products(*shape)
    return found


if __name__ == "__main__":
    print(json.dumps(shared_memory(int(sys.argv[1]))))
