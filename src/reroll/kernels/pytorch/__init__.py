"""The bodies that run on any device and in any precision."""

from reroll.kernels.interface import Kernels
from reroll.kernels.pytorch import (
    delta_rule,
    draw,
    grouped_matmul,
    head,
    packed_attention,
    paged_attention,
    state_step,
)

KERNELS = Kernels(
    packed_attention=packed_attention.plan,
    head=head.scores,
    paged_attention=paged_attention.plan,
    draw=draw.draw,
    grouped_matmul=grouped_matmul.multiply,
    delta_rule=delta_rule.plan,
    state_step=state_step.plan,
)
