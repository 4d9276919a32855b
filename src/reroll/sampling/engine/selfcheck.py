"""Turning on the paged decoder's fast parts, each only if what it samples is what the plain forward pass scores."""

from functools import partial

import torch
from torch import Tensor

from reroll.kernels.interface import Distribution
from reroll.kernels.pytorch.draw import filtered
from reroll.kernels.tensors import matmul
from reroll.models.forward import experts
from reroll.models.forward.runtime import Runtime
from reroll.models.language_model import LanguageModel
from reroll.models.selfcheck.parts import Disagreement, Outcomes, passes, triton_kernels, try_kernel
from reroll.models.selfcheck.reference import (
    plain_hidden_states,
    plain_log_softmax,
    random_groups,
    require_close,
)
from reroll.models.selfcheck.rounding import nudged_inputs
from reroll.records import TokenGroup
from reroll.sampling.engine.model_runner import ModelRunner
from reroll.sampling.engine.paged import PagedDecoder
from reroll.sampling.interface import Request, SamplingParams
from reroll.sampling.stopping import StopCriteria
from reroll.terminal import log

# The lengths of two prompts and of their completions. With these, rows share a page, and grow into a new one.
_CHECK_LENGTHS = ((62, (6, 6)), (5, (6,)))
_DRAWS = 64
_MAX_CDF_DISTANCE = 0.35  # 64 fair draws are further from their distribution once in a million times.
_LOG_PROB_TOLERANCE = 0.01


@torch.no_grad()
def selfcheck_sampling(runner: ModelRunner, policy: LanguageModel, compile: bool) -> None:
    """Switch a runner to each Triton kernel that passes its check, and then to CUDA graphs if they pass.

    Each part's outcome is noted in `policy.selfchecks`.
    """
    runtime = runner.runtime
    outcomes = policy.selfchecks
    triton = triton_kernels(runtime, outcomes)
    if triton is None:
        if compile and not runtime.is_compiled:
            log.warning("The decode step is not compiled: that needs our Triton kernels.")
        return

    try_kernel(runtime, outcomes, "draw", triton, partial(_check_draws, runner))
    try_kernel(runtime, outcomes, "paged_attention", triton, partial(_check_decoding, runner))
    if runner.states:
        try_kernel(runtime, outcomes, "state_step", triton, partial(_check_decoding, runner))
    if _can_be_captured(runtime, outcomes):
        _try_graphs(runner, policy, compile)


def _can_be_captured(runtime: Runtime, outcomes: Outcomes) -> bool:
    """Whether a graph can hold a decode step. PyTorch's bodies of these kernels have no fixed shapes or addresses."""
    names = ["paged_attention"]
    if runtime.findings.states:
        names.append("state_step")
    if experts.taken_over(runtime.module):
        names.append("grouped_matmul")
    return all(outcomes.get(f"triton_{name}") == "on" for name in names)


def _try_graphs(runner: ModelRunner, policy: LanguageModel, compile: bool) -> None:
    """Leave the runner with the first that passes of: graphs of compiled layers, plain graphs, and no graphs."""
    outcomes = policy.selfchecks
    check = partial(_check_decoding, runner)
    if compile:
        if not runner.runtime.is_compiled:
            log.warning("Compiling the decode step, for about half a minute. --compile false skips it.")
        runner.use_graphs(True, compiled=True)
        with policy.layers.compiling():
            if passes(outcomes, "compiled_decode", check):
                outcomes["cuda_graphs"] = "on"
                return

    runner.use_graphs(True)
    if not passes(outcomes, "cuda_graphs", check):
        runner.use_graphs(False)


def _check_decoding(runner: ModelRunner) -> None:
    """Decode a few rows, and raise `Disagreement` unless the plain forward pass gives the same log-probs."""
    runtime = runner.runtime
    shapes = random_groups(runtime.source, _CHECK_LENGTHS)
    params = SamplingParams(max_new_tokens=len(shapes[0].completions[0]))
    never_stopping = StopCriteria(tokenizer=None, stop_ids=frozenset(), params=params)
    requests = [Request(group.prompt, len(group.completions), seed) for seed, group in enumerate(shapes)]

    groups = []
    sampler_logp = []
    for rows in PagedDecoder(runner, never_stopping).generate(requests):
        groups.append(TokenGroup(rows[0].prompt.ids, [row.ids for row in rows]))
        for row in rows:
            sampler_logp += row.logp

    temperature = runner.distribution.temperature or 1  # A greedy draw reports its log-prob at 1.
    with nudged_inputs(runtime):
        perturbed = _plain_log_probs(runtime, groups, temperature)
    expected = _plain_log_probs(runtime, groups, temperature)
    require_close("log-probs", torch.tensor(sampler_logp), expected, perturbed, runtime.compute_dtype)


def _plain_log_probs(runtime: Runtime, groups: list[TokenGroup], temperature: float) -> Tensor:
    """The log-prob of each completion token under the plain forward pass, on the host."""
    tokens = []
    for group in groups:
        for completion in group.completions:
            tokens += completion
    hidden = plain_hidden_states(runtime, groups)
    log_softmax = plain_log_softmax(runtime, hidden, temperature).cpu()
    return log_softmax.gather(1, torch.tensor(tokens)[:, None])[:, 0]


def _check_draws(runner: ModelRunner) -> None:
    """Draw many tokens from one hidden state, and raise `Disagreement` unless they agree with its full logits."""
    runtime = runner.runtime
    head = runner.weights.head
    one_token = random_groups(runtime.source, [(5, [1])])
    hidden = plain_hidden_states(runtime, one_token).to(head.weight.dtype)
    generator = torch.Generator().manual_seed(0)
    uniforms = torch.rand(_DRAWS, 2, generator=generator).to(runtime.device)

    with runner.weights.in_use(_DRAWS):
        tokens, logp = runner.draw(hidden.repeat(_DRAWS, 1), uniforms)
        logits = matmul(hidden, head.weight.T)
        if head.bias is not None:
            logits = logits + head.bias
    logits = runtime.findings.transform(logits)
    temperature = runner.distribution.temperature or 1  # A greedy draw reports its log-prob at 1.
    log_softmax = (logits / temperature).log_softmax(-1).cpu()
    tokens = tokens.cpu()
    logp = logp.cpu()

    error = (logp - log_softmax[0, tokens]).abs().max()
    allowed = _LOG_PROB_TOLERANCE + 1e-5 * log_softmax.abs().max()
    if not error < allowed:  # Written so, a NaN fails too.
        raise Disagreement(f"its log-probs differ from the plain forward pass's by up to {error:.2g}")
    if not _follow_distribution(tokens, logp, log_softmax, runner.distribution):
        raise Disagreement("its tokens do not follow the model's distribution")


def _follow_distribution(
    tokens: Tensor, logp: Tensor, log_softmax: Tensor, distribution: Distribution
) -> bool:
    """Whether tokens, with their log-probs, look like fair draws from `log_softmax`, [1, vocabulary].

    Greedy draws must all be the likeliest token. Others must pass a Kolmogorov-Smirnov test.
    """
    if distribution.temperature == 0:
        return bool(logp.min() > log_softmax.max() - _LOG_PROB_TOLERANCE)

    # Both distributions are summed from the least likely token upward.
    expected = filtered(log_softmax.exp(), distribution)[0]
    probabilities, order = expected.sort()
    counts = tokens.bincount(minlength=len(probabilities))
    frequencies = counts[order] / len(tokens)
    cdf_distance = (frequencies - probabilities).cumsum(0).abs().max()
    return bool(cdf_distance < _MAX_CDF_DISTANCE)
