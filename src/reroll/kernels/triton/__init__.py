"""The bodies for NVIDIA GPUs, in bf16 or fp16. Importing this needs Triton.

None of them waits for the device, and none is specialised on the number of tokens. Their tiles fit the 99 KB
of shared memory that consumer cards have. With TRITON_INTERPRET=1 they run on a CPU, in fp32 or fp16.
"""

from dataclasses import replace

from reroll.kernels import pytorch
from reroll.kernels.interface import Kernels
from reroll.kernels.triton import draw, grouped_matmul, head, packed_attention, paged_attention, state_step

KERNELS = Kernels(
    packed_attention=packed_attention.plan,
    head=head.scores,
    paged_attention=paged_attention.plan,
    draw=draw.draw,
    grouped_matmul=grouped_matmul.multiply,
    delta_rule=pytorch.KERNELS.delta_rule,  # Its Triton body is in another package, which `kernels/fla.py` calls.
    state_step=state_step.plan,
)

# Below compute capability 8.0, Triton multiplies without the tensor cores, which PyTorch does use. So such a card gets
# only the bodies whose time goes to reading memory. They are all that a decode step needs to become a CUDA graph.
KERNELS_BEFORE_AMPERE = replace(
    pytorch.KERNELS,
    paged_attention=paged_attention.plan,
    draw=draw.draw_from_full_logits,
    state_step=state_step.plan,
)
