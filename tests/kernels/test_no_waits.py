"""On a GPU the host must run ahead of the device, and no shape may make anything compile again."""

import random
from contextlib import contextmanager

import pytest
import torch
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from reroll.kernels.interface import Distribution
from reroll.models.memory.planning import Plan
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.options.training import TrainOptions
from reroll.sampling.builtin import BuiltinSampler
from reroll.sampling.engine.model_runner import ModelRunner
from reroll.sampling.engine.paged import PagedDecoder
from reroll.sampling.interface import Request, SamplingParams
from reroll.sampling.stopping import StopCriteria
from tests import devices, oracle, tiny
from tests.tiers import slow
from tests.updates import Updates

_TO_THE_HOST = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert getattr(function, "__name__", "") not in _TO_THE_HOST, f"{function} waits for the device"
        return function(*args, **kwargs or {})


class _NoShapesFromValues(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if function is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, f"{function} waits for the device"
        return function(*args, **kwargs or {})


@contextmanager
def no_waits():
    """CUDA can tell by itself. On a CPU, every call that would be a wait there is refused."""
    if devices.HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    from triton.runtime.interpreter import GridExecutor

    def launch(*args, real=GridExecutor.__call__, **kwargs):  # the interpreter stands for the device
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, _NoReads(), _NoShapesFromValues():
        patch.setattr(GridExecutor, "__call__", launch)
        yield


def with_triton(family="qwen2", **options):
    from reroll.kernels.triton import KERNELS

    policy = tiny.policy(tiny.model(family, num_key_value_heads=1), placement=devices.PLACEMENT, **options)
    policy.runtime.use(KERNELS)
    return policy


@pytest.mark.parametrize("wait", [bool, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0]])
def test_a_wait_would_be_noticed(device, wait):
    values = torch.ones(1, device=device)
    with pytest.raises((AssertionError, RuntimeError), match=r"waits|synchronizing"), no_waits():
        wait(values)


@pytest.mark.parametrize(
    ("family", "distribution"),
    [
        ("qwen2", Distribution()),
        ("llama", Distribution(0)),
        ("gemma3_text", Distribution(0.7, 20, 0.9)),
        ("qwen3_5_text", Distribution()),
        ("lfm2", Distribution()),
        slow("qwen3_next", Distribution()),
        slow("gpt_oss", Distribution()),
        slow("gemma4_text", Distribution()),
    ],
)
def test_a_decode_step_never_waits(device, family, distribution):
    runner, steps = ModelRunner(with_triton(family).runtime, distribution, 100), []

    def watched(batch, real=runner.decode_step):
        with no_waits():
            steps.append(real(batch))

    runner.decode_step = watched
    PagedDecoder(runner, StopCriteria(None, frozenset(), SamplingParams(3))).generate([Request([5, 6], 1, 0)])
    assert len(steps) == 2


@pytest.mark.parametrize(
    "options", [{}, {"lora_rank": 2, "activation_checkpointing": True}, {"family": "qwen3_5_text"}]
)
def test_micro_batches_never_wait(device, options):
    policy, calls = with_triton(**options), []
    settings = {"entropy_coef": 0.1, "correction": "ppo", "micro_batch_tokens": 30}
    updates = Updates(policy, TrainOptions(model="", data="", reward="countdown", **settings))
    batch = updates.begin(oracle.ragged_groups(), [1.0, 0.1, 0.0, 0.1, 0.1, 1.0])

    learner = updates.policy._learner

    def watched(*args, real=learner._passes):
        for forward in real(*args):
            with no_waits():  # for as long as the learner works on this one
                calls.append(forward)
                yield forward

    learner._passes = watched
    assert updates.backward(batch)["kl_reference"] == 0
    assert len(calls) > 1
    assert oracle.gradient(policy.module).norm() > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "options"), [(20, {}), (4, {"lora_rank": 2, "activation_checkpointing": True})]
)
def test_micro_batches_of_different_shapes_compile_once(device, count, options, monkeypatch):
    runs = []

    def counting(graph, inputs):
        compiled = torch._dynamo.lookup_backend("inductor" if devices.HAS_GPU else "aot_eager")(graph, inputs)
        return lambda *args: runs.append(torch.is_grad_enabled()) or compiled(*args)

    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(torch, "compile", lambda f, options, real=torch.compile: real(f, backend=counting))
    module = tiny.model("qwen2", num_attention_heads=1, num_key_value_heads=1)
    policy = tiny.policy(module, placement=devices.PLACEMENT, **options)
    selfcheck_scoring(policy, compile=True)
    assert set(policy.selfchecks.values()) == {"on"}
    assert counters["stats"]["unique_graphs"] == 2  # with gradients and without, each for all layers
    runs.clear()
    rng, lengths = random.Random(0), set()
    while len(lengths) < count:
        groups = oracle.ragged_groups(rng.random(), rng.randint(1, 3), rng.randint(1, 4), prompt=(2, 20))
        (batch,) = policy.scorer.pack(groups, 1000)
        if len(batch.ids) not in lengths:
            lengths.add(len(batch.ids))
            policy.score(batch).logp.sum().backward()
            with torch.no_grad():
                policy.score(batch)
    assert counters["stats"]["unique_graphs"] == 2
    # Both layers ran that code every time, and none fell back to running eagerly.
    assert (runs.count(True), runs.count(False)) == ((4 if options else 2) * count, 2 * count)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_a_hybrids_compiled_layers_serve_every_shape(device, family, monkeypatch):
    runs = []

    def counting(graph, inputs):
        compiled = torch._dynamo.lookup_backend("inductor" if devices.HAS_GPU else "aot_eager")(graph, inputs)
        return lambda *args: runs.append(graph) or compiled(*args)

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda f, options, real=torch.compile: real(f, backend=counting))
    monkeypatch.setattr("reroll.sampling.engine.selfcheck._CHECK_LENGTHS", ((31, (3, 3)),))
    heads = {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    }
    policy = tiny.policy(tiny.model(family, **heads), placement=devices.PLACEMENT)
    selfcheck_scoring(policy, compile=True)
    BuiltinSampler(policy, SamplingParams(3), Plan(compile=True))
    assert {"compiled_layers", "compiled_decode"} < set(policy.selfchecks)
    assert set(policy.selfchecks.values()) == {"on"}

    calls = set()
    for seed in range(5):
        runs.clear()
        (batch,) = policy.scorer.pack(
            oracle.ragged_groups(seed, 1 + seed % 3, 1 + seed, prompt=(2, 20)), 1000
        )
        policy.score(batch).logp.sum().backward()
        calls.add(len(runs))
    # The scan cuts each of the three functions around it in two. A part that fell back to running eagerly would be
    # missing.
    assert calls == {2 if family == "lfm2" else 7}
