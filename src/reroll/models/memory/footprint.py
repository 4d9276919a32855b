"""The memory that a run will need, from the model's config alone."""

import math
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

from reroll.kernels import tensors
from reroll.kernels.kv_cache import PAGE_SIZE, pages_for
from reroll.kernels.pytorch import head
from reroll.models.devices import Placement, spare_bytes
from reroll.models.forward.long_sequences import ALL_MEASURES, NO_MEASURES, LongSequences
from reroll.models.loading.source import ModelSource
from reroll.models.loading.trained import count_tower_weights
from reroll.models.memory.activations import Activations, PassBytes
from reroll.models.memory.sizes import Sizes
from reroll.models.memory.workload import Training, Workload
from reroll.models.saving.shards import SHARD_BYTES
from reroll.models.weights.quantization import BYTES_PER_WEIGHT

GIB = 2**30
_FP32_BYTES = 4
# The optimiser's state for one weight of a layer. The embeddings and the head are counted with AdamW's.
_OPTIMIZER_BYTES = {"adamw": 8, "adamw-8bit": 2, "muon": 4}
_RUNTIME_BYTES = {"cpu": 500 * 2**20, "mps": 500 * 2**20, "cuda": 2**30}  # the libraries, or the CUDA context
_MIN_CACHE_BYTES = 384 * 2**20
_FUSED_HEAD_BYTES = 2**16  # for each token: the Triton head's statistics and one chunk of gradients
_MOST_ROWS_OF_LOGITS = 256  # that sampling is taken to hold at once
_STATE_COPIES = (
    8  # of a completion's state in a scan: as it starts and as it ends, in two orders, with gradients
)
_MOST_OF_FREE_MEMORY = 0.9  # the share that the cache may take


@dataclass(frozen=True)
class Footprint:
    """Bytes on one rank, by what holds them."""

    fixed: dict[str, int]  # held for the whole run
    in_a_pass: dict[str, int]  # held while the largest micro-batch runs
    on_host: int  # activations that wait there meanwhile
    cache: int  # if every row of a batch reached its limit at once
    beside_cache: int  # what else sampling holds
    saving: int  # what writing the model adds

    @property
    def fixed_bytes(self) -> int:
        return sum(self.fixed.values())

    @property
    def pass_bytes(self) -> int:
        return sum(self.in_a_pass.values())

    def in_gib(self, cache_bytes: int | None) -> dict[str, float]:
        """Each part and the peak in GiB, under names such as `weights_gib`. `cache_bytes` is the cache's budget."""
        # Without a budget, as on a CPU, the KV cache may grow to the size of the weights.
        budget = cache_bytes or max(_MIN_CACHE_BYTES, self.fixed["weights"])
        sampling = min(self.cache, budget) + self.beside_cache
        # Sampling and updating never run at once, so the peak has only the larger of the two.
        peak = self.fixed_bytes + max(self.pass_bytes, sampling) + self.saving
        parts = self.fixed | self.in_a_pass | {"sampling": sampling, "peak": peak}
        return {f"{name}_gib": round(size / GIB, 2) for name, size in parts.items()}


def cache_budget(module: Any, planned: int | None) -> int:
    """The bytes that a model's sampling cache may take: those planned, but on a GPU no more than is free now."""
    spare = spare_bytes(module.device)
    if spare is not None:
        wanted = planned or spare // 2
        return min(wanted, int(_MOST_OF_FREE_MEMORY * spare))
    # The gradient will take about as much as the weights once sampling is over, so the cache may too.
    weight_bytes = sum(weight.nbytes for weight in module.parameters())
    return planned or max(_MIN_CACHE_BYTES, weight_bytes)


def logit_bytes(vocab_size: int) -> int:
    """The bytes that drawing one row's token from its full logits takes: three copies of them, in fp32."""
    return 3 * _FP32_BYTES * vocab_size


@dataclass(frozen=True)
class MemoryModel:
    """Estimates of the bytes that one rank needs for a model and its workload."""

    source: ModelSource
    placement: Placement
    workload: Workload
    training: Training | None  # None for a model that only samples or scores
    is_compiled: bool = False

    @cached_property
    def sizes(self) -> Sizes:
        training = self.training or Training()
        return Sizes.of(
            self.source,
            self.placement,
            lora_rank=training.lora_rank,
            lora_targets=training.lora_targets,
            trainable=self.training is not None,
            has_head=self.workload.head,
        )

    @property
    def can_checkpoint(self) -> bool:
        return self.training is not None and self.sizes.can_checkpoint

    def footprint(
        self, micro_batch_tokens: int, checkpointed: bool, long_sequences: LongSequences = NO_MEASURES
    ) -> Footprint:
        """All the parts of the estimate, for this size of micro-batch, and with these ways to save memory."""
        # A sequence is never split. It takes most at its longest, or just short of needing another measure.
        longest = self.workload.longest if self.training else 0
        lengths = [min(longest, limit) for limit in (*astuple(long_sequences), longest)]
        lengths.append(self.tokens_in_pass(micro_batch_tokens))
        passes = [self.pass_bytes(tokens, checkpointed, long_sequences) for tokens in lengths]
        return Footprint(
            fixed=self.fixed_bytes(),
            in_a_pass=max(passes, key=lambda parts: sum(parts.values())),
            on_host=self._in_update(max(lengths), checkpointed, long_sequences).on_host,
            cache=self._cache_bytes(),
            beside_cache=self.bytes_beside_cache(),
            saving=self._saving_bytes(),
        )

    def least_bytes(self, may_recompute: bool = True) -> int:
        """The bytes that the run needs with one sequence at a time, in the update and in the cache.

        With `may_recompute`, every measure for long sequences is taken to be on, where the model allows it.
        """
        measures = ALL_MEASURES if may_recompute and self.sizes.can_checkpoint else NO_MEASURES
        longest = self.workload.longest
        updating = sum(self.pass_bytes(longest, False, measures).values())
        sampling = 0
        if self.workload.samples:
            cache = longest * self.sizes.cached_values * self._value_bytes + self.sizes.recurrent.state
            sampling = cache + self.prefill_bytes(longest, measures)
        return sum(self.fixed_bytes().values()) + max(updating, sampling)

    def prefill_bytes(self, tokens: int, long_sequences: LongSequences = NO_MEASURES) -> int:
        """The bytes of a pass of this many tokens without gradients."""
        return self._activations.in_prefill(tokens, sliced=tokens > long_sequences.slice_above)

    @property
    def _activations(self) -> Activations:
        trains_all_weights = self.training is not None and not self.training.lora_rank
        return Activations(
            self.sizes, self.source.width, self._value_bytes, trains_all_weights, self.is_compiled
        )

    @property
    def _value_bytes(self) -> int:
        """The size of one number in the precision that the model computes in."""
        return self.placement.dtype.itemsize

    @cached_property
    def _tower_bytes(self) -> int:
        """The bytes of the vision tower, which is never sharded, and is in fp32 where all weights are trained."""
        trains_all_weights = self.training is not None and not self.training.lora_rank
        return count_tower_weights(self.source) * (_FP32_BYTES if trains_all_weights else self._value_bytes)

    @property
    def _shards(self) -> int:
        return self.training.shards if self.training else 1

    @property
    def _prompt_copies(self) -> int:
        """How often a group's prompt is held. Some recurrent layers cannot share it among the completions."""
        return 1 if self.sizes.recurrent.shares_prompts else self.workload.group_size

    @property
    def _cast_bytes(self) -> int:
        """The bytes of the copies in half precision that the products need, since trained weights are held in fp32."""
        if self.training is None or not self.placement.is_half:
            return 0
        cast_weights = self.sizes.trained if self.training.lora_rank else self.sizes.matrices
        return cast_weights * self._value_bytes

    def fixed_bytes(self) -> dict[str, int]:
        """The bytes that are held for the whole run, by what holds them."""
        sizes = self.sizes
        training = self.training or Training()
        trained = _FP32_BYTES * sizes.trained
        quantized = int(BYTES_PER_WEIGHT * sizes.quantized)
        frozen = (sizes.weights - sizes.trained - sizes.quantized) * self._value_bytes
        state_of_layers = _OPTIMIZER_BYTES[training.optimizer] * (sizes.trained - sizes.embeddings)
        state_of_embeddings = _OPTIMIZER_BYTES["adamw"] * sizes.embeddings
        on_all_ranks = {
            "weights": frozen + quantized + trained,
            "reference": trained if training.reference else 0,
            "optimizer": state_of_layers + state_of_embeddings,
            "reward_model": self.workload.reward_model_weights * self._value_bytes,
        }
        on_one_rank = {name: size // self._shards for name, size in on_all_ranks.items()}
        if self.workload.samples and self._shards == 1:
            on_one_rank["weights"] += self._cast_bytes  # The sampler keeps casts of its own.
        if self.source.expects_images:
            on_one_rank["weights"] += self._tower_bytes
        return {"runtime": _RUNTIME_BYTES[self.placement.device.type]} | on_one_rank

    def pass_bytes(self, tokens: int, checkpointed: bool, long_sequences: LongSequences) -> dict[str, int]:
        """The bytes that are held while a micro-batch of this many tokens runs, by what holds them."""
        if self.training is None:
            return {"activations": self.prefill_bytes(tokens, long_sequences)}
        if self._shards > 1:
            weight_copies = self._gathered_bytes(self.training)
        else:
            weight_copies = self._cast_bytes
        gradients = _FP32_BYTES * self.sizes.trained // self._shards
        if self.sizes.embeddings:
            # The backward pass makes a whole new gradient for the embeddings before it adds that in.
            gradients += _FP32_BYTES * self.source.width * self.source.vocab_size
        activations = self._in_update(tokens, checkpointed, long_sequences)
        in_a_layer = activations.in_a_layer + self._scanned_state_bytes(tokens)
        in_head = self._head_bytes(int(tokens * self._trained_share)) if self.workload.head else 0
        return {
            "gradients": gradients,
            "activations": activations.kept + in_a_layer + weight_copies,
            "logits": max(0, in_head - in_a_layer),  # They are gone before any layer's gradient is computed.
        }

    def tokens_in_pass(self, micro_batch_tokens: int) -> int:
        """The number of tokens that a micro-batch will really hold, which is no more than a whole batch."""
        if self.training is None:
            return micro_batch_tokens
        upper_quartile = self._group_lengths[len(self._group_lengths) * 3 // 4]
        return min(micro_batch_tokens, self.workload.prompts * upper_quartile)

    def _in_update(self, tokens: int, checkpointed: bool, long_sequences: LongSequences) -> PassBytes:
        """The activations of a pass of this many tokens, with the measures that it is long enough for."""
        return self._activations.in_update(
            tokens,
            checkpointed=checkpointed or tokens > long_sequences.checkpoint_above,
            sliced=tokens > long_sequences.slice_above,
            offloaded=tokens > long_sequences.offload_above,
        )

    @cached_property
    def _group_lengths(self) -> list[int]:
        """The tokens that each group takes in an update, in rising order."""
        group_size = self.workload.group_size
        lengths = self.workload.lengths
        return sorted(
            self._prompt_copies * prompt + group_size * completion for prompt, completion in lengths
        )

    @cached_property
    def _trained_share(self) -> float:
        """The share of an update's tokens that are in completions."""
        in_completions = self.workload.group_size * sum(completion for _, completion in self.workload.lengths)
        return in_completions / sum(self._group_lengths)

    def _scanned_state_bytes(self, tokens: int) -> int:
        """The bytes of the states that one recurrent layer makes for the completions among this many tokens."""
        group_length = self._group_lengths[len(self._group_lengths) // 2]
        completions = tokens * self.workload.group_size // group_length
        return _STATE_COPIES * completions * self.sizes.recurrent.state // self.sizes.layers

    def _gathered_bytes(self, training: Training) -> int:
        """The bytes that FSDP unshards at once on a rank: the embeddings, the head and two layers, with gradients."""
        sizes = self.sizes
        head_weights = self.source.width * self.source.vocab_size if self.workload.head else 0
        in_layers = sizes.matrices - head_weights
        in_other_layers = (sizes.layers - 2) * in_layers // sizes.layers
        gradient_bytes = 0 if training.lora_rank else _FP32_BYTES
        return (sizes.weights - in_other_layers) * (self._value_bytes + gradient_bytes)

    def _head_bytes(self, tokens: int) -> int:
        """The bytes that the output head takes to score this many tokens and to differentiate them."""
        placement = self.placement
        is_recent_gpu = placement.device.type == "cuda" and not tensors.is_before_ampere(placement.device)
        if is_recent_gpu and placement.is_half and placement.triton:
            return tokens * _FUSED_HEAD_BYTES
        # PyTorch's kernel keeps some of the logits for the backward pass, and works on two chunks of them.
        logits = tokens * self.source.vocab_size
        kept = min(logits, head.KEPT_LOGITS)
        in_chunks = min(logits, 2 * head.chunk_logits(placement.device))
        return _FP32_BYTES * (kept + in_chunks)

    @property
    def _sampled_groups(self) -> int:
        """The number of groups in a batch that one rank samples."""
        return math.ceil(self.workload.prompts / self._shards)

    def _cache_bytes(self) -> int:
        """The bytes of keys, values and recurrent states if every row of a batch reached its limit at once."""
        if not self.workload.samples:
            return 0
        group_size = self.workload.group_size
        prompt, completion = max(self.workload.lengths)
        prompt_pages = self._prompt_copies * pages_for(prompt)
        # Each row also has a copy of its prompt's last page.
        completion_pages = group_size * (1 + pages_for(completion))
        page_bytes = PAGE_SIZE * self.sizes.cached_values * self._value_bytes
        group_bytes = (prompt_pages + completion_pages) * page_bytes + group_size * self.sizes.recurrent.state
        return self._sampled_groups * group_bytes

    def bytes_beside_cache(self) -> int:
        """The bytes that sampling takes apart from its cache: the logits, and any copy of the weights."""
        if not self.workload.samples:
            return 0
        rows = min(self._sampled_groups * self.workload.group_size, _MOST_ROWS_OF_LOGITS)
        logits = rows * logit_bytes(self.source.vocab_size)
        if self._shards > 1:  # A rank samples from unsharded weights.
            return logits + self.sizes.weights * self._value_bytes
        is_prepacked = self.placement.device.type == "cpu" and not self.placement.is_half
        if is_prepacked:
            return logits + _FP32_BYTES * (self.sizes.matrices - self.sizes.quantized)
        return logits

    def _saving_bytes(self) -> int:
        """The bytes of one shard in fp32, into which adapters are merged on the host. They count only on a CPU."""
        has_adapters = self.training is not None and self.training.lora_rank > 0
        if has_adapters and self.placement.device.type == "cpu":
            return min(_FP32_BYTES * self.sizes.weights, SHARD_BYTES)
        return 0
