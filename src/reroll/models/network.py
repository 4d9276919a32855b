"""A model on its device, with its adapters, its scorer and its shards: what a policy and a reward model share."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import nn

from reroll.distributed import ranks
from reroll.distributed.fsdp import Shards, local
from reroll.errors import InputError
from reroll.kernels.tensors import full_precision
from reroll.models.adapters import lora
from reroll.models.config import LoraSettings
from reroll.models.devices import Placement
from reroll.models.forward.layers import Layers, decoder_layers
from reroll.models.forward.long_sequences import NO_MEASURES, LongSequences, slice_mlps
from reroll.models.forward.loss_scale import LossScale
from reroll.models.forward.packing import MicroBatch, sequence_length
from reroll.models.forward.probe import probe
from reroll.models.forward.probe_images import probe_images
from reroll.models.forward.runtime import Runtime
from reroll.models.forward.scorers import choose_scorer
from reroll.models.loading.pretrained import cast, load_causal, load_classifier, output_weights
from reroll.models.loading.source import ModelSource
from reroll.models.loading.trained import with_trained_weights
from reroll.models.vision.tower import Tower
from reroll.models.weights import quantization, towers
from reroll.records import TokenGroup

T = TypeVar("T")
_FINGERPRINT_VALUES = 1024  # the most that are read from each weight


class Network:
    """A loaded model that is ready to run. It is always in eval mode, so that dropout never enters a ratio."""

    is_classifier: ClassVar[bool] = False

    def __init__(
        self,
        source: ModelSource,
        placement: Placement,
        *,
        trainable: bool = False,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        lora_targets: tuple[str, ...] = (),
        taught_tokens: tuple[int, ...] = (),
        activation_checkpointing: bool = False,
        long_sequences: LongSequences = NO_MEASURES,
        longest: int | None = None,
    ) -> None:
        """Load the weights onto the device, choose how to run them, and shard them if the placement says so.

        `longest` is the most tokens in a sequence that the model will be given, if that is known.
        """
        if placement.shard and source.quantized_from:
            # 4-bit weights cannot be sharded, but their values as floats can.
            source = replace(source, quantize=None)
        self.source = source
        self.device = placement.device
        self._shards: Shards | None = None
        self.selfchecks: dict[str, str] = {}  # for each tuned part that was tried, "on" or why it is off

        self._load(placement, LoraSettings(lora_rank, lora_alpha, lora_targets, taught_tokens), trainable)
        self._move_to_device(placement)

        self.compute_dtype: torch.dtype = placement.dtype if placement.is_half else self.module.dtype
        self.loss_scale = LossScale(self.compute_dtype)
        sees_images = source.placeholder_id is not None and bool(self.towers) and not self.is_classifier
        tower = Tower(self.module, self.towers, source, self.compute_dtype) if sees_images else None
        self.runtime = Runtime(self.module, source, placement, self.compute_dtype, tower)
        self.runtime.findings = probe(self.runtime, self.is_classifier, longest)
        self.scorer = choose_scorer(self.runtime)
        self._has_probed_images = False
        # A model that is sharded could not be checked later, when an environment shows it its first image.
        if source.expects_images or (placement.shard and tower and tower.family):
            self.expect_images()
        self.start_weights = self.fingerprint()

        slice_mlps(decoder_layers(self.module), long_sequences.slice_above)
        if placement.shard:
            self._shards = Shards(self.outer, decoder_layers(self.outer), self.device, placement.dtype)
        self.layers = Layers(self.module, activation_checkpointing, long_sequences)
        if activation_checkpointing and not self.layers.modules:
            raise InputError(
                f"activation_checkpointing: {source.name} does not support it. Remove the option."
            )

    def _load(self, placement: Placement, settings: LoraSettings, trainable: bool) -> None:
        """Load the model into `self.outer`, add or merge adapters, detach vision or audio encoders, and quantise."""
        source = self.source
        # Weights that are trained stay in fp32: bf16 would round small steps away.
        trains_all_weights = trainable and not settings.lora_rank
        dtype = torch.float32 if trains_all_weights else placement.dtype
        if self.is_classifier:
            loaded = load_classifier(source, dtype, trainable)
        else:
            loaded = load_causal(source, dtype)

        # `outer` is the PEFT model under LoRA, and else the transformers model itself.
        self.outer = with_trained_weights(loaded, source, settings, trainable, self.is_classifier)
        self.towers = towers.detach(self.module, source.rules) if source.rules.sets_towers_aside else {}
        if source.quantize:
            quantization.quantize(self.module, placement.device, dtype, source.quantized_from)

        # A model to be quantised was read in its files' precision, and an adapter may have brought its own.
        has_untrained_adapter = lora.is_adapted(loaded) and not settings.lora_rank
        if source.quantize or has_untrained_adapter:
            precise_weights = list(self.parameters().values())
            if self.is_classifier:
                precise_weights += output_weights(self.module)
            cast(self.module, dtype, keep=precise_weights)

    def _move_to_device(self, placement: Placement) -> None:
        """Put the model on its device and in eval mode, with its trained weights in full precision."""
        # A model that will be sharded may not fit on one device, so it stays on the host until then.
        self.outer.to("cpu" if placement.shard else placement.device).eval()
        for weight in self.parameters().values():
            weight.data = weight.data.to(full_precision(weight.dtype))

    @property
    def module(self) -> Any:
        """The transformers model. Any adapters are inside its layers, and its towers are taken out."""
        return lora.inner(self.outer)

    @property
    def is_adapted(self) -> bool:
        return lora.is_adapted(self.outer)

    @property
    def is_fast(self) -> bool:
        """Whether the model takes the fast path: packed sequences, and a paged cache."""
        return self.runtime.findings.can_pack

    @property
    def is_sharded(self) -> bool:
        return self._shards is not None

    def parameters(self) -> dict[str, nn.Parameter]:
        """The weights that are trained."""
        return {name: value for name, value in self.module.named_parameters() if value.requires_grad}

    def expect_images(self) -> None:
        """Check once that the fast path reads an image as the model's own forward pass does, and else leave it."""
        if self._has_probed_images:
            return
        if self.runtime.tower is None:
            raise InputError(
                f"There is an image, and {self.source.name} has no vision tower to read it with."
            )
        if self.is_sharded:
            raise InputError(
                f"shard: {self.source.name} must know of images before it is sharded. Remove --shard."
            )
        self.runtime.findings = probe_images(self.runtime)
        self.scorer = choose_scorer(self.runtime)
        self._has_probed_images = True

    def micro_batches(
        self,
        groups: Sequence[TokenGroup],
        max_tokens: int,
        only: Sequence[int] | None = None,
        keep_groups: bool = False,
    ) -> list[MicroBatch]:
        """Cut the groups, or `only` those at some indices, into micro-batches, and return those for this rank.

        The groups are divided among the ranks by their lengths, and a group is never divided between two.
        """
        if self.source.placeholder_id is not None and any(group.has_images for group in groups):
            self.expect_images()
        indices = range(len(groups)) if only is None else only
        if ranks.world_size() > 1:
            costs = [sequence_length(groups[index]) for index in indices]
        else:
            costs = [0] * len(indices)  # A single rank gets every group, so no length need be computed.
        own_indices = [indices[position] for position in ranks.own_share(costs)]
        batches = self.scorer.pack(groups, max_tokens, only=own_indices, keep_groups=keep_groups)
        if not self.is_sharded:
            return batches

        # FSDP needs every rank to run the same number of passes. One with too few repeats a cheap pass as padding.
        missing = max(ranks.all_gather(len(batches))) - len(batches)
        if missing:
            cheapest = indices[costs.index(min(costs))]
            filler = self.scorer.pack(groups, max_tokens, only=[cheapest], keep_groups=keep_groups)[0]
            batches += [replace(filler, is_padding=True)] * missing
        return batches

    def backward(self, loss: torch.Tensor) -> None:
        """Run the backward pass of a loss, scaled if in fp16. Call it within `with_gradient`, which unscales."""
        if self.loss_scale.is_on:
            loss = loss * self.loss_scale.value
        loss.backward()

    def with_gradient(self, work: Callable[[], T]) -> T:
        """Run `work` and return its result, leaving on the weights the unscaled gradient, summed over the ranks.

        `work` clears the gradient and adds that of this rank's micro-batches. It is run again if fp16 overflows.
        """

        def work_and_sum() -> T:
            result = work()
            if ranks.world_size() > 1 and not self.is_sharded:  # FSDP sums the gradient by itself.
                for weight in self.parameters().values():
                    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                    weight.grad = ranks.all_reduce(gradient)
            return result

        return self.loss_scale.unscaled(work_and_sum, self.parameters().values())

    def ends(self) -> set[Any]:
        """Return the weights of the embeddings and of the output head, which some optimisers treat differently."""
        embeddings = {layer.weight for layer in self.module.modules() if isinstance(layer, nn.Embedding)}
        head = set(self.module.parameters()) - set(self.module.base_model.parameters())
        return embeddings | head

    @contextmanager
    def unsharded(self, to_save: bool = False) -> Iterator[Self]:
        """Yield a view of the network with whole, unsharded weights, which a rank can run without the others.

        Every rank must enter the block. With `to_save`, only the main rank gets the weights, in CPU memory.
        """
        if self._shards is None:
            yield self
            return
        view = copy.copy(self)
        view._shards = None
        view.outer = self._shards.plain
        placement = replace(self.runtime.placement, shard=False)
        view.runtime = replace(self.runtime, module=view.module, placement=placement)
        view.scorer = choose_scorer(view.runtime)
        # A frozen model already has the precision in which it is used, and a model is saved in its own.
        needs_cast = bool(self.parameters()) and not to_save
        dtype = self.compute_dtype if needs_cast else None
        with self._shards.gathered(dtype, to_save):
            yield view

    def fingerprint(self, rounded: bool = False) -> str:
        """A digest of a sample of every weight, which tells one model from another.

        With `rounded` it is taken in bf16, so that a model has the same one on a CPU and on a card.
        """
        digest = hashlib.blake2b(digest_size=8)
        for parameter in self.module.parameters():
            flat = local(parameter).flatten()
            stride = 1 + len(flat) // _FINGERPRINT_VALUES
            sample = flat[::stride]
            if rounded:
                sample = sample.bfloat16()
            digest.update(sample.float().cpu().numpy().tobytes())
        if self.is_sharded:
            return "".join(ranks.all_gather(digest.hexdigest()))
        return digest.hexdigest()

    def _forward(self, work: Callable[[], T]) -> T:
        """Run a function that calls the model's layers. A sharded model gathers its weights around the call."""
        return work() if self._shards is None else self._shards.run(work)
