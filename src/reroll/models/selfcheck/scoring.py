"""Turning on the Triton kernels and the compiled layers that score tokens, each only if it passes its check."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from reroll.algorithms.gradients import sketch
from reroll.kernels import fla, tensors
from reroll.kernels.tensors import to_device
from reroll.models.forward import experts
from reroll.models.forward.layers import decoder_layers
from reroll.models.forward.packing import NO_TOKEN_LIMIT, sequence_length
from reroll.models.forward.runtime import Runtime
from reroll.models.forward.scorers import choose_scorer, head_scores
from reroll.models.network import Network
from reroll.models.selfcheck.parts import Outcomes, passes, triton_kernels, try_kernel
from reroll.models.selfcheck.reference import (
    plain_hidden_states,
    plain_log_softmax,
    random_groups,
    require_close,
)
from reroll.models.selfcheck.rounding import nudged_inputs
from reroll.records import TokenGroup
from reroll.terminal import log

# The lengths of two prompts and of their completions, which cross the kernels' tiles and pages.
_CHECK_LENGTHS = ((70, (40, 3)), (5, (60,)))
_MAX_WARM_UP_TOKENS = 8192

_Results = dict[str, Tensor]  # by the name under which a notice speaks of them, such as "log-probs"


def selfcheck_scoring(network: Network, compile: bool = False, micro_batch_tokens: int = 0) -> None:
    """Switch a network to each Triton kernel that passes its check, and with `compile` to compiled layers too.

    Each part's outcome is noted in `network.selfchecks`.
    """
    runtime, outcomes = network.runtime, network.selfchecks
    if compile and not (network.is_fast and network.layers.modules):
        log.warning("The layers of %s are not compiled: only the fast path's are.", network.source.name)
        compile = False
    if not runtime.findings.can_use_kernels:
        return
    triton = triton_kernels(runtime, outcomes)
    if triton and tensors.is_before_ampere(runtime.device):
        triton = None  # Such a card has Triton's kernels only for decoding.
    if not triton and not compile:
        return

    # The parts are tried on a copy of the runtime, whose module has all its weights on this rank.
    with network.unsharded() as unsharded:
        trial = replace(runtime, module=unsharded.module)
        check = _ScoringCheck(trial, has_head=not network.is_classifier)
        if triton and network.is_fast:
            try_kernel(trial, outcomes, "packed_attention", triton, check.run)
        if triton and not network.is_classifier:
            try_kernel(trial, outcomes, "head", triton, check.run)
        if triton and experts.taken_over(trial.module):
            try_kernel(trial, outcomes, "grouped_matmul", triton, check.run)
        if triton and runtime.findings.has_delta_rule:
            _try_fla(trial, outcomes, check.run)
    runtime.use(trial.kernels)

    if compile:
        log.warning("Compiling the model's layers, which takes about a minute. --compile false skips it.")
        trial.is_compiled = True
        with network.layers.compiling():
            passed = passes(outcomes, "compiled_layers", lambda: check.warm_up_and_run(micro_batch_tokens))
        runtime.is_compiled = passed


def _try_fla(runtime: Runtime, outcomes: Outcomes, check: Callable[[], None]) -> None:
    """Switch to fla's kernels for the gated delta rule if they pass `check`, or say that they would be faster."""
    if fla.is_installed():
        try_kernel(runtime, outcomes, "delta_rule", replace(runtime.kernels, delta_rule=fla.plan), check)
    else:
        log.warning(
            "%s reads its prompts and trains faster after `pip install fla-core`.", runtime.source.name
        )


class _ScoringCheck:
    """Compares a runtime's outputs on random tokens with the plain forward pass's, and some gradients too."""

    def __init__(self, runtime: Runtime, has_head: bool) -> None:
        """Compute the plain results twice: as they are, and with a rounding error in the embeddings."""
        self._runtime = runtime
        self._has_head = has_head
        self._scorer = choose_scorer(runtime)
        self._groups = random_groups(runtime.source, _CHECK_LENGTHS)
        self._weights = _watched_weights(runtime, has_head)

        # A layer that is recomputed needs the model's own attention in the backward pass too.
        with runtime.plainly():
            self._expected = self._with_gradients(self._plain_outputs)
            with nudged_inputs(runtime):
                self._perturbed = self._with_gradients(self._plain_outputs)

    def run(self) -> None:
        """Raise `Disagreement` if the runtime's present kernels do not give the plain results."""
        with_gradients = self._with_gradients(lambda: self._fast_outputs(self._groups))
        with torch.no_grad():  # Compiled layers have other code for this.
            without_gradients = self._fast_outputs(self._groups)

        for results in (with_gradients, without_gradients):
            for name, actual in results.items():
                require_close(
                    what=name.rstrip(" 0123456789"),  # "gradients 2" becomes "gradients".
                    actual=actual,
                    expected=self._expected[name],
                    perturbed=self._perturbed[name],
                    dtype=self._runtime.compute_dtype,
                )

    def warm_up_and_run(self, micro_batch_tokens: int) -> None:
        """Compile on a large micro-batch, since the compiler tunes its code for the first shape, and then check."""
        wanted_tokens = min(micro_batch_tokens // 2, _MAX_WARM_UP_TOKENS)
        check_tokens = sum(sequence_length(group) for group in self._groups)
        # The code that follows a scan becomes dynamic only when it meets a second size, which the check then is.
        groups = self._groups * max(2, wanted_tokens // check_tokens)

        self._with_gradients(lambda: self._fast_outputs(groups))
        with torch.no_grad():
            self._fast_outputs(groups)
        self.run()

    def _plain_outputs(self) -> _Results:
        """The hidden states, log-probs and entropies that the model's own code gives, a row at a time."""
        hidden = plain_hidden_states(self._runtime, self._groups)
        if not self._has_head:
            return {"hidden states": hidden}

        tokens = []
        for group in self._groups:
            for completion in group.completions:
                tokens += completion
        targets = to_device(tokens, hidden.device)

        log_softmax = plain_log_softmax(self._runtime, hidden)
        logp = log_softmax.gather(1, targets[:, None])[:, 0]
        entropy = -(log_softmax.exp() * log_softmax).sum(-1)
        return {"hidden states": hidden, "log-probs": logp, "entropies": entropy}

    def _fast_outputs(self, groups: list[TokenGroup]) -> _Results:
        """The hidden states, log-probs and entropies that the scorer gives with the runtime's present kernels."""
        batches = self._scorer.pack(groups, NO_TOKEN_LIMIT)
        # Padded rows are sorted by length and may be in several batches, so this puts their tokens back in order.
        order = torch.cat([batch.token_indices for batch in batches]).argsort()
        hidden = torch.cat([self._scorer.hidden_states(batch) for batch in batches])[order]
        if not self._has_head:
            return {"hidden states": hidden}

        targets = torch.cat([batch.targets for batch in batches])[order]
        logp, entropy = head_scores(self._runtime, hidden, targets, temperature=1.0, with_entropy=True)
        return {"hidden states": hidden, "log-probs": logp, "entropies": entropy}

    def _with_gradients(self, forward: Callable[[], _Results]) -> _Results:
        """Run `forward`, and return its outputs along with a random projection of each checked weight's gradient.

        The loss is a sum of all the outputs with random coefficients, which are the same at every call.
        """
        generator = torch.Generator().manual_seed(0)
        with torch.set_grad_enabled(bool(self._weights)):
            outputs = forward()
            losses = []
            for output in outputs.values():
                coefficients = torch.randn(output.shape, generator=generator).to(output)
                width = output[0].numel()  # Dividing by its root gives each output a similar share.
                losses.append((output * coefficients).sum() / width**0.5)

        results = {name: output.detach() for name, output in outputs.items()}
        if self._weights:
            gradients = torch.autograd.grad(losses, self._weights, materialize_grads=True)
            for index, gradient in enumerate(gradients):
                results[f"gradients {index}"] = sketch([gradient.float()])
        return results


def _watched_weights(runtime: Runtime, has_head: bool) -> list[nn.Parameter]:
    """Return the weights whose gradients the self-check compares: the trained matrices of the first layer and the head.

    The first layer's gradient passes through all the other layers, so a fault in any of them shows there.
    """
    layers = decoder_layers(runtime.module)[:1]
    if has_head:
        layers.append(runtime.module.get_output_embeddings())
    weights = [weight for layer in layers for weight in layer.parameters()]
    return [weight for weight in weights if weight.requires_grad and weight.ndim > 1]
