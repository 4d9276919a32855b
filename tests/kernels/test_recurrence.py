"""The kernels of recurrent layers, against their equations applied to one row and one token at a time."""

import importlib
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from reroll.kernels import fla, pytorch
from reroll.kernels.interface import DeltaInputs
from reroll.kernels.state_cache import StateCache, StateShape, StateSpec
from tests import devices

CPU = torch.device("cpu")


def random_inputs(tokens, key_heads=2, heads=4, key_size=6, value_size=5, dtype=torch.float64):
    return DeltaInputs(
        query=torch.randn(tokens, key_heads, key_size, dtype=dtype),
        key=torch.randn(tokens, key_heads, key_size, dtype=dtype),
        value=torch.randn(tokens, heads, value_size, dtype=dtype),
        log_decay=-torch.rand(tokens, heads, dtype=dtype) * torch.logspace(-2, 1, heads, dtype=dtype),
        beta=torch.rand(tokens, heads, dtype=dtype),
    )


def token_by_token(inputs, state):
    """The gated delta rule as its paper writes it: S = decay (I - beta k kᵀ) S + beta k vᵀ."""
    outputs = []
    for query, key, value, log_decay, beta in zip(*inputs, strict=True):
        query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        query, key = (x.repeat_interleave(len(value) // len(x), 0) for x in (query, key))
        erase = torch.eye(key.shape[1]).to(key) - torch.einsum("h,hi,hj->hij", beta, key, key)
        state = log_decay.exp()[:, None, None] * erase @ state + torch.einsum(
            "h,hk,hv->hkv", beta, key, value
        )
        outputs.append(torch.einsum("hk,hkv->hv", query, state) / key.shape[1] ** 0.5)
    return torch.stack(outputs), state


def segment_by_segment(inputs, segments, initial):
    parts = [
        DeltaInputs(*(tensor[segment.start : segment.stop] for tensor in inputs)) for segment in segments
    ]
    outputs, states = zip(*map(token_by_token, parts, initial), strict=True)
    return torch.cat(outputs), torch.stack(states)


def with_gaps(lengths):
    """Segments of these lengths, with two tokens of something else before each."""
    segments = []
    for length in lengths:
        start = segments[-1].stop + 2 if segments else 2
        segments.append(range(start, start + length))
    return segments


@settings(max_examples=12)
@given(st.lists(st.sampled_from([1, 2, 8, 9, 40, 64, 65, 150]), min_size=1, max_size=4))
def test_the_chunked_scan_and_its_gradients_are_those_of_the_equations(lengths):
    torch.manual_seed(0)
    segments = with_gaps(lengths)
    inputs = DeltaInputs(*(tensor.requires_grad_() for tensor in random_inputs(segments[-1].stop)))
    initial = torch.randn(len(segments), 4, 6, 5, dtype=torch.float64, requires_grad=True)

    found = pytorch.KERNELS.delta_rule(segments, CPU)(inputs, initial)
    expected = segment_by_segment(inputs, segments, initial)
    torch.testing.assert_close(found, expected)
    upstream = [torch.randn_like(result) for result in expected]
    gradients = [torch.autograd.grad(results, [*inputs, initial], upstream) for results in (found, expected)]
    torch.testing.assert_close(*gradients)


def test_a_state_that_decays_at_once_gives_finite_gradients():
    inputs = random_inputs(70, dtype=torch.float32)._replace(log_decay=torch.full((70, 4), -500.0))
    inputs = DeltaInputs(*(tensor.requires_grad_() for tensor in inputs))
    outputs, _ = pytorch.KERNELS.delta_rule([range(70)], CPU)(inputs, None)
    torch.testing.assert_close(outputs, token_by_token(inputs, torch.zeros(4, 6, 5))[0])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(outputs.sum(), inputs))


def filled_cache(shape, device):
    cache = StateCache(StateSpec((True, False, True), shape), device, devices.DTYPE)
    cache.allocate(slots=4)
    for states in (*cache.windows, *cache.matrices):
        states[1:] = devices.random(*states[1:].shape)
    return cache


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_size", "value_size"),
    [(1, 2, 6, 5), (1, 1, 128, 128), *devices.on_gpu((16, 32, 128, 128))],
)
def test_a_delta_step_moves_only_its_rows_slots_on(kernels, device, key_heads, heads, key_size, value_size):
    cache = filled_cache(StateShape(3, 8, heads, key_size, value_size), device)
    before = [matrices.clone() for matrices in cache.matrices]
    inputs = random_inputs(3, key_heads, heads, key_size, value_size, torch.float32)
    slots = [4, 0, 2]

    _, second_layer = kernels.state_step(cache, torch.tensor(slots, device=device))
    outputs = second_layer.delta_rule(DeltaInputs(*(tensor.to(device) for tensor in inputs)))
    expected, states = segment_by_segment(inputs, [range(1), range(2, 3)], before[1][[4, 2]].cpu())
    assert devices.error(outputs[[0, 2]], expected) < 1e-5
    assert devices.error(cache.matrices[1][[4, 2]], states) < 1e-5
    assert torch.equal(cache.matrices[1][[1, 3]], before[1][[1, 3]])
    assert torch.equal(cache.matrices[0], before[0])


@pytest.mark.parametrize(("window", "channels", "has_bias"), [(3, 520, False), (2, 7, True)])
def test_steps_of_a_convolution_give_the_whole_convolution(kernels, device, window, channels, has_bias):
    cache = filled_cache(StateShape(window, channels), device)
    before = cache.windows[0].clone()
    weight = devices.random(channels, window + 1)
    bias = devices.random(channels) if has_bias else None
    inputs = devices.random(3, 5, channels)  # [rows, steps, channels]

    layer, _ = kernels.state_step(cache, torch.tensor([3, 1, 0], device=device))
    outputs = torch.stack([layer.convolve(step, weight, bias) for step in inputs.unbind(1)], 1)
    whole_rows = torch.cat([before[[3, 1]].float(), inputs[:2]], 1)
    expected = F.conv1d(whole_rows.mT, weight[:, None], bias, groups=channels).mT
    assert devices.error(outputs[:2], expected) < devices.TOLERANCE
    assert torch.equal(cache.windows[0][[2, 4]], before[[2, 4]])


def test_tritons_step_reads_and_writes_a_state_once_and_a_halted_rows_never(device, monkeypatch):
    if devices.HAS_GPU:
        pytest.skip("only the interpreter shows every address")
    from triton.runtime.interpreter import InterpreterBuilder

    from reroll.kernels.triton import KERNELS

    cache = filled_cache(StateShape(3, 600, heads=2, key_size=128, value_size=128), device)
    addresses = {"create_masked_load": [], "create_masked_store": []}

    def note_addresses(name, mask_place):
        real = getattr(InterpreterBuilder, name)

        def noting(builder, pointers, *rest):
            addresses[name] += pointers.data[rest[mask_place].data].flatten().tolist()
            return real(builder, pointers, *rest)

        monkeypatch.setattr(InterpreterBuilder, name, noting)

    note_addresses("create_masked_load", mask_place=0)
    note_addresses("create_masked_store", mask_place=1)
    layer, _ = KERNELS.state_step(cache, torch.tensor([0, 3]))
    layer.convolve(torch.randn(2, 600), torch.randn(600, 4), None)
    layer.delta_rule(random_inputs(2, 1, 2, 128, 128, torch.float32))
    for states in (cache.windows[0], cache.matrices[0]):
        whole_cache = range(states.data_ptr(), states.data_ptr() + states.nbytes)
        own_slot = range(states[3].data_ptr(), states[4].data_ptr(), 4)
        for touched in addresses.values():
            assert sorted(address for address in touched if address in whole_cache) == list(own_slot)


@pytest.mark.slow
def test_fla_gets_its_arguments_as_it_takes_them(device, monkeypatch):
    """Its chunked kernel does not run in the interpreter. There its recurrent one stands in, which takes the same."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "fla"))
    if not fla.is_installed():
        pytest.skip("`make test-slow` installs fla-core")
    operators = importlib.import_module("fla.ops.gated_delta_rule")

    def recurrent(**arguments):
        named = inspect.signature(operators.chunk_gated_delta_rule).parameters
        assert set(arguments) <= set(named)
        del arguments["cu_seqlens_cpu"]
        return operators.fused_recurrent_gated_delta_rule(**arguments)

    if not devices.HAS_GPU:
        monkeypatch.setitem(
            sys.modules, operators.__name__, SimpleNamespace(chunk_gated_delta_rule=recurrent)
        )
    segments = with_gaps([5, 1, 9])
    inputs = random_inputs(segments[-1].stop, key_size=16, value_size=32, dtype=torch.float32)
    initial = torch.randn(3, 4, 16, 32)
    with torch.autocast(device.type, devices.DTYPE, enabled=devices.HAS_GPU):
        found = fla.plan(segments, device)(DeltaInputs(*(x.to(device) for x in inputs)), initial.to(device))
    for actual, expected in zip(found, segment_by_segment(inputs, segments, initial), strict=True):
        assert devices.error(actual, expected) < 3 * devices.TOLERANCE
