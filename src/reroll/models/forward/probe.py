"""Finding out at load which faster ways of running a model give what its own forward pass does.

A few random tokens go through the model a row at a time, and then in each faster way, fastest first. A way that
fails or gives other hidden states raises `Unsupported`, whose message becomes part of a notice.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reroll.errors import first_line
from reroll.kernels import pytorch
from reroll.kernels.interface import IDENTITY, Attention, Spans
from reroll.kernels.kv_cache import KVCacheSpec, LayerSpec
from reroll.kernels.state_cache import StateSpec
from reroll.kernels.tensors import without_cudnn_attention
from reroll.models import compat
from reroll.models.devices import Fp16Overflow, autocast
from reroll.models.forward import experts, mixers, recurrent
from reroll.models.forward.findings import Findings, Unsupported
from reroll.models.forward.layers import IMPLEMENTATION, run_backbone
from reroll.models.forward.own_cache import CachedRows, CacheSize
from reroll.models.forward.packed_recurrence import plan_layers
from reroll.models.forward.packing import NO_TOKEN_LIMIT, pack_groups
from reroll.models.forward.probe_head import probe_transform, require_linear_score
from reroll.models.forward.runtime import Runtime
from reroll.models.forward.scorers import PaddedScorer
from reroll.models.loading.messages import quietly
from reroll.models.loading.source import ModelSource
from reroll.models.weights.swapping import swapped
from reroll.records import TokenGroup
from reroll.terminal import log

_ATTENTION_KINDS = {"full_attention", "sliding_attention"}
_RANGE_CHECK_TOKENS = 64
# How far two right answers may differ, as a share of their norm.
_HALF_TOLERANCE = 0.1
_FULL_TOLERANCE = 2e-3


class _Reference(NamedTuple):
    """Some groups, and the hidden state before each of their completion tokens when every row runs alone."""

    groups: list[TokenGroup]
    hidden: Tensor


def probe(runtime: Runtime, is_classifier: bool, longest: int | None) -> Findings:
    """Test on random tokens which faster ways of running a model match its own forward pass, and report them.

    The user is told if the fastest, packed sequences, is not among them. Our attention, mixers and experts stay in
    the model if they pass. `longest` is the most tokens in a sequence, if that is known.
    """
    module, source = runtime.module, runtime.source
    if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
        # PyTorch's attention kernel would leave soft-capping out.
        compat.set_attention_implementation(module.config, "eager")

    with torch.no_grad(), without_cudnn_attention(), quietly():
        if runtime.compute_dtype == torch.float16:
            _check_fp16_range(module, source)
        with autocast(module.device, _probe_dtype(runtime), cache=False):
            _probe_experts(module)
            findings = _probe_fastest_first(runtime, is_classifier, longest)

    if findings.obstacles and not is_classifier:
        reasons = "; ".join(findings.obstacles)
        log.warning("%s takes the general path, which is exact but slower: %s.", source.name, reasons)
        recurrent.name_missing_kernels(module, source.name)
    return findings


def _probe_fastest_first(runtime: Runtime, is_classifier: bool, longest: int | None) -> Findings:
    """Test the model's output head, then a packed sequence and, only if that fails, padded rows.

    Each test compares with the model's own forward pass, and raises `Unsupported` with the reason for a failure. The
    result says which ways of running the model work, and has those reasons as `obstacles`.
    """
    module = runtime.module
    try:
        if is_classifier:
            require_linear_score(module)
            transform = IDENTITY
        else:
            transform = probe_transform(module)
        context = _unscaled_positions(module.config.get_text_config(), longest) or runtime.source.context
        reference = _reference(module)
    except Unsupported as reason:
        return Findings(obstacles=(f"{reason}, so it runs a row at a time",))

    own_attention = compat.attention_implementation(module.config)
    states = mixers.state_spec(module)
    try:
        paged_cache = _probe_packed(module, states, reference)
        return Findings(transform, paged_cache, states, own_attention, context)
    except Unsupported as reason:
        mixers.give_back(module)
        compat.set_attention_implementation(module.config, own_attention)
        findings = Findings(transform, obstacles=(str(reason),))

    if is_classifier:  # A classifier pads its texts by itself, and never decodes.
        return findings
    return _probe_padding(runtime, reference, findings)


def _probe_padding(runtime: Runtime, reference: _Reference, findings: Findings) -> Findings:
    """Test whether the model gives the right hidden states for padded rows, in scoring and then in decoding.

    `reference` has the right states. Returns `findings` with the outcome, and with the reason for any failure.
    """
    try:
        _probe_padded_scoring(runtime, reference)
    except Unsupported as reason:
        obstacle = f"{reason}, so it runs a row at a time"
        return replace(findings, obstacles=(*findings.obstacles, obstacle))

    try:
        own_cache = _probe_padded_decoding(runtime.module, reference)
    except Unsupported as reason:
        obstacle = f"{reason}, so it samples a prompt at a time"
        return replace(findings, can_pad=True, obstacles=(*findings.obstacles, obstacle))
    return replace(findings, can_pad=True, own_cache=own_cache)


def _probe_dtype(runtime: Runtime) -> torch.dtype:
    """Return the most precise dtype that all the weights allow, since less rounding lets a test see smaller faults."""
    dtypes = {weight.dtype for weight in runtime.module.parameters()}
    return runtime.compute_dtype if runtime.compute_dtype in dtypes else runtime.module.dtype


def _check_fp16_range(module: Any, source: ModelSource) -> None:
    """Refuse a model whose logits are not finite in fp16.

    A model that was trained in bf16 may have activations far beyond fp16's range, above all at its first token.
    """
    length = min(_RANGE_CHECK_TOKENS, source.context or _RANGE_CHECK_TOKENS)
    ids = torch.randint(source.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    if source.tokenizer.bos_token_id in range(source.vocab_size):
        ids[0, 0] = source.tokenizer.bos_token_id

    with autocast(module.device, torch.float16, cache=False):
        logits = module(input_ids=ids.to(module.device)).logits
    # A logit of -inf is allowed, since a model may ban a token in that way.
    if logits.isnan().any() or logits.isposinf().any():
        raise Fp16Overflow(source.name)


def _reference(module: Any) -> _Reference:
    """Make two small groups of random tokens, and run each of their three rows alone through the model's layers."""
    vocab_size = module.config.get_text_config().vocab_size
    ids = torch.randint(vocab_size, (11,), generator=torch.Generator().manual_seed(0)).tolist()
    groups = [
        TokenGroup(prompt=ids[:3], completions=[ids[3:6], ids[6:8]]),
        TokenGroup(prompt=ids[8:9], completions=[ids[9:]]),
    ]

    states = []
    with _failing_as_unsupported("its layers do not run without its head"):
        for group in groups:
            for completion in group.completions:
                row = torch.tensor([group.prompt + completion], device=module.device)
                hidden = module.base_model(input_ids=row, use_cache=False).last_hidden_state[0]
                states.append(hidden[len(group.prompt) - 1 : -1])
        return _Reference(groups, torch.cat(states))


@contextmanager
def _failing_as_unsupported(reason: str) -> Iterator[None]:
    """Within this, any error becomes `Unsupported`, with `reason` and the error's first line."""
    try:
        yield
    except Exception as error:
        raise Unsupported(f"{reason} ({first_line(error)})") from None


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether two tensors differ by no more than rounding in the present precision explains."""
    is_half = torch.is_autocast_enabled(actual.device.type)
    tolerance = _HALF_TOLERANCE if is_half else _FULL_TOLERANCE
    return bool((actual - expected).float().norm() <= tolerance * expected.float().norm())


def _probe_experts(module: Any) -> None:
    """Switch a mixture-of-experts model to our grouped experts, and back if they change its hidden states."""
    if experts.known_layers(module):
        try:
            with _nonzero_expert_adapters(module):
                expected = _reference(module).hidden
                experts.take_over(module)
                actual = _reference(module).hidden
            if not _is_close(actual, expected):
                experts.give_back(module)
        except Unsupported:
            experts.give_back(module)
    experts.recompute_the_rest(module)


def _nonzero_expert_adapters(module: Any) -> AbstractContextManager[None]:
    """Within this, the adapters of the first layer of experts have random values.

    New adapters add nothing, which would hide a difference between our layout of them and PEFT's.
    """
    first_layer = experts.known_layers(module)[0]
    generator = torch.Generator().manual_seed(0)
    random_values: dict[Tensor, Tensor] = {}
    for name, weight in first_layer.named_parameters():
        if "lora_B" in name:
            random_values[weight] = 0.3 * torch.randn(weight.shape, generator=generator).to(weight)
    return swapped(random_values)


def _probe_packed(module: Any, states: StateSpec | None, reference: _Reference) -> KVCacheSpec:
    """Switch the model to our attention and mixers, and check that a packed sequence gives the `reference` states.

    Raises `Unsupported` if not. Returns the shape of the KV cache, as seen in the layers' calls to attention.
    """
    config = module.config.get_text_config()
    attention_kinds = _kinds_without_mixers(config, states)
    # A short sequence might not reveal a layer of another kind.
    has_unknown_state = compat.is_stateful(module) and states is None
    if has_unknown_state or not set(attention_kinds) <= _ATTENTION_KINDS:
        raise Unsupported("it has recurrent or chunked layers that reroll has no kernels for")
    if not attention_kinds:
        raise Unsupported("it has no attention")
    if len(experts.taken_over(module)) < len(experts.known_layers(module)):
        raise Unsupported("its experts give other outputs when their tokens are grouped")

    recorder = _AttentionRecorder()
    kernels = replace(pytorch.KERNELS, packed_attention=recorder.plan)
    compat.set_attention_implementation(module.config, IMPLEMENTATION)
    mixers.take_over(module)
    with _failing_as_unsupported("it cannot run a packed sequence"):
        planner = partial(plan_layers, kernels, states)
        (batch,) = pack_groups(reference.groups, NO_TOKEN_LIMIT, module.device, plan_layers=planner)
        actual = run_backbone(module, batch.ids, batch.positions, batch.layer_kernels)[batch.sources]

    if len(recorder.layers) != len(attention_kinds):
        raise Unsupported("not every layer has one attention")
    # A model may put its windows only in its masks, which so short a sequence would not show.
    if recorder.windows != _configured_windows(config, attention_kinds):
        raise Unsupported("its attention is not told of its sliding window")
    if not _is_close(actual, reference.hidden):
        raise Unsupported("a packed sequence changes its outputs")
    return _cache_spec(recorder.layers)


class _AttentionRecorder:
    """An attention function that notes the shapes and the window of each layer that calls it."""

    _attention: Attention

    def __init__(self) -> None:
        self._keys: list[Tensor] = []
        self.layers: list[LayerSpec] = []
        self.windows: list[int] = []

    def plan(self, groups: Sequence[Spans], device: torch.device) -> Iterator[Attention]:
        """Plan PyTorch's attention over a packed sequence, and stand in for it in every layer."""
        self._attention = next(iter(pytorch.KERNELS.packed_attention(groups, device)))
        return repeat(self)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Note this layer's shapes and window, and then attend as usual."""
        _, heads, _ = query.shape
        _, kv_heads, head_size = key.shape
        self.layers.append(LayerSpec(heads, kv_heads, head_size, self._earlier_layer_with(key)))
        self._keys.append(key)
        self.windows.append(window)
        return self._attention(query, key, value, scale, window, softcap, sinks)

    def _earlier_layer_with(self, key: Tensor) -> int | None:
        """Return the index of an earlier layer that used this same key tensor, as under KV sharing, or None."""
        for index, earlier in enumerate(self._keys):
            if earlier.data_ptr() == key.data_ptr():
                return index
        return None


def _cache_spec(layers: list[LayerSpec]) -> KVCacheSpec:
    """Describe a model's cache by its first layer's shape, and by each layer that differs from that."""
    heads, kv_heads, head_size, _ = layers[0]
    exceptions = {index: layer for index, layer in enumerate(layers) if layer != layers[0]}
    return KVCacheSpec(len(layers), heads, kv_heads, head_size, exceptions)


def _probe_padded_scoring(runtime: Runtime, reference: _Reference) -> None:
    """Raise `Unsupported` unless rows that are padded on the right give the states that they would alone."""
    # They must run in the type and on the device of the reference. A model that will be sharded is still on the host.
    placement = replace(runtime.placement, device=runtime.module.device)
    scorer = PaddedScorer(replace(runtime, placement=placement, compute_dtype=_probe_dtype(runtime)))
    with _failing_as_unsupported("it cannot run padded rows"):
        (batch,) = scorer.pack(reference.groups, NO_TOKEN_LIMIT)
        actual = scorer.hidden_states(batch)
    if not _is_close(actual, reference.hidden[batch.token_indices]):
        raise Unsupported("padding changes its outputs")


def _probe_padded_decoding(module: Any, reference: _Reference) -> CacheSize:
    """Check that prompts which are padded on the left, and then copied, decode as they would alone.

    Returns the size of the model's own cache, which is measured before and after one step.
    """
    groups = reference.groups
    first_tokens = [ids[0] for group in groups for ids in group.completions]
    with _failing_as_unsupported("its cache cannot hold several prompts"):
        cached = CachedRows(module, [group.prompt for group in groups])
        cached.select([0, 0, 1])  # The first prompt has two completions, and the second has one.
        after_prompts = cached.hidden
        prompt_bytes = cached.row_bytes
        cached.step(torch.tensor(first_tokens, device=module.device))

    # The reference has the states of its three completions, of 3, 2 and 2 tokens, end to end.
    starts = torch.tensor([0, 3, 5])
    expected = torch.cat([reference.hidden[starts], reference.hidden[starts + 1]])
    if not _is_close(torch.cat([after_prompts, cached.hidden]), expected):
        raise Unsupported("padding changes what it decodes")

    # One step has added one token. The prompts were padded to the length of the first, which is the longer.
    per_token = cached.row_bytes - prompt_bytes
    return CacheSize(fixed=prompt_bytes - per_token * len(groups[0].prompt), per_token=per_token)


def _kinds_without_mixers(config: Any, states: StateSpec | None) -> list[str]:
    """The kind of each layer that our mixers do not run, as the config names it."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if states is None:
        return list(kinds)
    return [kind for kind, is_recurrent in zip(kinds, states.is_recurrent, strict=True) if not is_recurrent]


def _configured_windows(config: Any, kinds: list[str]) -> list[int]:
    """The sliding window of attention layers of these kinds, or 0 for a layer that sees the whole sequence."""
    window = getattr(config, "sliding_window", None) or 0
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


def _unscaled_positions(config: Any, longest: int | None) -> int | None:
    """Return the sequence length up to which a model with length-dependent RoPE scaling is unaffected by it.

    Returns None for a model without such scaling. Past that length, the rows of a batch would affect each other. So
    this raises `Unsupported`, unless the run's `longest` sequence is known to stay within it.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    if kind not in ("dynamic", "longrope"):
        return None

    limit = rope.get("original_max_position_embeddings") if kind == "longrope" else None
    if not limit:
        raise Unsupported("its positions are scaled by the sequence's length")
    if not longest or longest > limit:
        raise Unsupported(f"its positions are scaled by the sequence's length past {limit}")
    return limit
