"""`reroll doctor`: what this machine is, which tuned parts work on it, and how fast each is."""

import platform
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from reroll.errors import InputError, first_line
from reroll.kernels import pytorch
from reroll.kernels.interface import Distribution, Kernels
from reroll.models.config import DeviceConfig
from reroll.models.devices import Placement
from reroll.models.forward.packing import NO_TOKEN_LIMIT
from reroll.models.language_model import LanguageModel
from reroll.models.loading.source import ModelSource, open_source
from reroll.models.memory.footprint import GIB
from reroll.models.selfcheck.reference import random_groups
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.models.tiny import write_tiny_model
from reroll.options.model import DoctorOptions
from reroll.options.training import TrainOptions
from reroll.runs.alarms import MAX_SAMPLER_GAP
from reroll.sampling.engine.model_runner import ModelRunner
from reroll.sampling.engine.paged import PagedDecoder
from reroll.sampling.engine.selfcheck import selfcheck_sampling
from reroll.sampling.interface import Request, SamplingParams
from reroll.sampling.stopping import StopCriteria
from reroll.training.rl.train import train

_LETTERS = "abcdefgh"
_PACKAGES = ("reroll", "torch", "triton", "transformers", "peft")
# Four of Qwen2.5-0.5B's layers, and its vocabulary.
_GPU_MODEL = {
    "width": 896,
    "layers": 4,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151_936,
}
_CPU_MODEL = {"width": 128, "layers": 2, "num_key_value_heads": 2, "vocab_size": 1024}
_GROUP_SIZE = 8
_PROMPT_TOKENS = 100
_NEW_TOKENS = 64
_TIMED_TRIES = 3
_AVERAGED_UPDATES = 3  # at each end of the tiny run
_LORA_RANK = 8


@dataclass(frozen=True)
class _Speed:
    """One row of the doctor's table."""

    name: str
    check: str  # "passed", "failed" or "not tried", and empty in the row for PyTorch's kernels
    tokens_per_second: int | None = None


def doctor(options: DoctorOptions) -> dict[str, Any]:
    """Check and time each optimised kernel and fast path on this machine, train a tiny model, and return a report."""
    placement = Placement.choose(options.pick(DeviceConfig, shard=False, trust_remote_code=False))
    with tempfile.TemporaryDirectory() as folder:
        source = _model_to_time(options, placement, Path(folder, "timed"))
        lora_rank = _LORA_RANK if options.model else 0
        policy = placement.load(partial(LanguageModel, source, trainable=True, lora_rank=lora_rank))
        if not policy.is_fast:
            raise InputError(f"model: {source.name} has no tuned parts to check. Leave out --model.")
        scoring_speeds = _scoring_speeds(policy, options.micro_batch_tokens)
        sampling_speeds = _sampling_speeds(policy, options.micro_batch_tokens)
        training, problem = _tiny_run(options, Path(folder))

    notes = {part: outcome for part, outcome in policy.selfchecks.items() if outcome != "on"}
    if problem:
        notes["training"] = problem
    return {
        "machine": _describe_machine(policy.runtime.placement),
        "parts": _with_gains(scoring_speeds) + _with_gains(sampling_speeds),
        "notes": notes,
        "training": training,
        # A device that cannot run Triton at all has not failed a check.
        "failed": [part for part in notes if part != "triton"],
    }


def _model_to_time(options: DoctorOptions, placement: Placement, folder: Path) -> ModelSource:
    """Open the model that the user named, or else write an untrained one that suits the device into `folder`."""
    if options.model is None:
        shape = _GPU_MODEL if placement.device.type == "cuda" else _CPU_MODEL
        write_tiny_model(folder, _LETTERS, words=[], seed=0, context=4096, **shape)
    source = open_source(options.model or str(folder))
    source.require_causal("model")
    return source


def _describe_machine(placement: Placement) -> dict[str, str]:
    """A line of text for each of the device, the precision, the system and the packages' versions."""
    return {
        "device": _describe_device(placement.device),
        "precision": placement.precision,
        "system": f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
    }


def _describe_device(device: torch.device) -> str:
    """One line on a device: a GPU's name, memory and toolkit, or else the processor's kind and its threads."""
    if device.type != "cuda":
        return f"{device.type}, {platform.machine()}, {torch.get_num_threads()} threads"
    card = torch.cuda.get_device_properties(device)
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{card.name}, {card.total_memory / GIB:.0f} GiB, capability {card.major}.{card.minor}, {toolkit}"


def _version(package: str) -> str:
    """The installed version of a package, or `missing`."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _scoring_speeds(policy: LanguageModel, micro_batch_tokens: int) -> list[_Speed]:
    """Time a forward and backward pass with plain PyTorch, and again after turning on each optimisation in turn."""
    runtime = policy.runtime
    tries_compiling = policy.device.type == "cuda" and runtime.placement.triton
    # The self-check turns on each optimisation that works here. They are noted, and then turned off for the baseline.
    selfcheck_scoring(policy, tries_compiling, micro_batch_tokens)
    tuned_kernels = runtime.kernels
    is_compiled = runtime.is_compiled
    completion_tokens = max(1, (micro_batch_tokens - _PROMPT_TOKENS) // _GROUP_SIZE)
    groups = random_groups(policy.source, [(_PROMPT_TOKENS, [completion_tokens] * _GROUP_SIZE)])

    def measure() -> int:
        (batch,) = policy.scorer.pack(groups, NO_TOKEN_LIMIT)
        rate = _tokens_per_second(
            lambda: policy.score(batch).logp.sum().backward(), len(batch.ids), policy.device
        )
        policy.module.zero_grad()
        return rate

    runtime.kernels = pytorch.KERNELS
    runtime.is_compiled = False
    speeds = [_Speed("updating, with PyTorch's kernels", check="", tokens_per_second=measure())]
    recurrent_kernels = ["delta_rule"] if "triton_delta_rule" in policy.selfchecks else []
    for name in ("packed_attention", "head", *recurrent_kernels):
        _switch_kernel(policy, name, tuned_kernels)
        speeds.append(_time_if_on(policy, f"triton_{name}", measure))
    runtime.is_compiled = is_compiled
    speeds.append(_time_if_on(policy, "compiled_layers", measure))
    return speeds


def _sampling_speeds(policy: LanguageModel, micro_batch_tokens: int) -> list[_Speed]:
    """Time generation with plain PyTorch, and again after turning on each optimisation in turn."""
    runtime = policy.runtime
    runner = ModelRunner(runtime, Distribution(), micro_batch_tokens)
    # The self-check turns on each optimisation that works here. They are noted, and then turned off for the baseline.
    selfcheck_sampling(runner, policy, runtime.is_compiled)
    tuned_kernels = runtime.kernels
    prompt_count = 16 if policy.device.type == "cuda" else 1
    groups = random_groups(policy.source, [(_PROMPT_TOKENS, [_NEW_TOKENS])] * prompt_count)
    new_tokens = len(groups[0].completions[0])  # There may be fewer, in a model with a short context.
    engine = PagedDecoder(runner, StopCriteria(None, frozenset(), SamplingParams(new_tokens)))
    requests = [Request(group.prompt, _GROUP_SIZE, seed) for seed, group in enumerate(groups)]

    def measure() -> int:
        tokens = prompt_count * _GROUP_SIZE * new_tokens
        return _tokens_per_second(lambda: engine.generate(requests), tokens, policy.device)

    runner.use_graphs(False)
    names = ["draw", "paged_attention", "state_step"] if runner.states else ["draw", "paged_attention"]
    for name in names:
        _switch_kernel(policy, name, pytorch.KERNELS)
    speeds = [_Speed("sampling, with PyTorch's kernels", check="", tokens_per_second=measure())]
    for name in names:
        _switch_kernel(policy, name, tuned_kernels)
        speeds.append(_time_if_on(policy, f"triton_{name}", measure))
    for part, is_compiled in (("cuda_graphs", False), ("compiled_decode", True)):
        runner.use_graphs(True, is_compiled)
        speeds.append(_time_if_on(policy, part, measure))
    return speeds


def _switch_kernel(policy: LanguageModel, name: str, kernels: Kernels) -> None:
    """Make the policy use the kernel of this name from `kernels`, and keep its others."""
    kernel = getattr(kernels, name)
    policy.runtime.use(replace(policy.runtime.kernels, **{name: kernel}))


def _time_if_on(policy: LanguageModel, part: str, measure: Callable[[], int]) -> _Speed:
    """Return the report's row for the optimisation named `part`. It is timed only if it passed its self-check."""
    outcome = policy.selfchecks.get(part)
    if outcome == "on":
        return _Speed(part, check="passed", tokens_per_second=measure())
    return _Speed(part, check="failed" if outcome else "not tried")


def _tokens_per_second(work: Callable[[], object], tokens: int, device: torch.device) -> int:
    """The speed of `work` on its `tokens` in the fastest of a few tries, since the first may also build kernels."""
    seconds = []
    for _ in range(_TIMED_TRIES):
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    return round(tokens / min(seconds))


def _with_gains(speeds: list[_Speed]) -> list[dict[str, Any]]:
    """The speeds as dicts, each with a `gain`: its ratio to the last speed that was measured before it."""
    rows = []
    previous_rate: int | None = None
    for speed in speeds:
        rate = speed.tokens_per_second
        gain = rate / previous_rate if rate and previous_rate else None
        rows.append(vars(speed) | {"gain": gain})
        if rate:
            previous_rate = rate
    return rows


def _tiny_run(options: DoctorOptions, folder: Path) -> tuple[dict[str, Any] | None, str | None]:
    """Train a tiny model to write one letter. Returns the run's figures, and what was wrong, if anything."""
    settings = _tiny_run_settings(options, folder)
    write_tiny_model(settings["model"], _LETTERS, words=[], width=64, layers=2, seed=0)
    started = time.perf_counter()
    try:
        run = train(TrainOptions(**settings))
    except Exception as error:  # The rest of the diagnosis is still worth having.
        return None, f"it raised {type(error).__name__}: {first_line(error)}"

    rewards = [line["reward"] for line in run.metrics]
    figures = {
        "first_reward": fmean(rewards[:_AVERAGED_UPDATES]),
        "last_reward": fmean(rewards[-_AVERAGED_UPDATES:]),
        "sampler_gap": max(line["sampler_gap"] for line in run.metrics),
        "updates": len(rewards),
        "seconds": time.perf_counter() - started,
    }
    if figures["sampler_gap"] > MAX_SAMPLER_GAP:
        return figures, "the sampler and the trainer disagree"
    has_learned = figures["last_reward"] > 2 * figures["first_reward"]
    if not has_learned:
        return figures, "the reward did not rise"
    return figures, None


def _tiny_run_settings(options: DoctorOptions, folder: Path) -> dict[str, Any]:
    """The options of a short run in `folder` that rewards the letter a, on the device that is being checked."""

    def letter_a(completions: list[str]) -> list[float]:
        return [text.count("a") for text in completions]

    return {
        "model": folder / "tiny",
        "data": [{"prompt": letter} for letter in _LETTERS],
        "reward": letter_a,
        "out": folder / "run",
        "updates": 20,
        "lr": 3e-3,
        "max_new_tokens": 12,
        "reuse": 1,
        "quiet": True,
        **options.model_dump(include={"device", "precision", "kernels"}),
    }
