"""What the probe found out about a model, from which its scorer and its decoder are chosen."""

from dataclasses import dataclass

from reroll.kernels.interface import IDENTITY, LogitTransform
from reroll.kernels.kv_cache import KVCacheSpec
from reroll.kernels.state_cache import StateSpec
from reroll.models.forward.own_cache import CacheSize


class Unsupported(Exception):
    """A probe failed. The message says why the model cannot be run in that way."""


@dataclass(frozen=True)
class Findings:
    """The faster ways in which a model gives its own results. The defaults say that there are none."""

    transform: LogitTransform = IDENTITY  # what the model does to its head's output

    # These are set if the model runs packed sequences through our attention, which is the fast path.
    paged_cache: KVCacheSpec | None = None
    states: StateSpec | None = None  # set if some of its layers are recurrent
    own_attention: str | None = None  # the name of the attention function that ours has replaced
    context: int | None = None  # the number of positions up to which a packed sequence is right

    # These are probed only if it does not.
    can_pad: bool = False  # whether its layers give the same results on padded rows
    own_cache: CacheSize | None = None  # set if its own cache can decode padded rows too

    obstacles: tuple[str, ...] = ()  # why each faster way was ruled out

    @property
    def can_pack(self) -> bool:
        return self.paged_cache is not None

    @property
    def has_delta_rule(self) -> bool:
        """Whether the model runs the gated delta rule through our kernels."""
        return self.states is not None and self.states.shape.heads > 0

    @property
    def can_use_kernels(self) -> bool:
        """Whether the model's layers can be run without its head, so that our kernels can take over from there."""
        return self.can_pack or self.can_pad
