"""`reroll serve-command`: how to start the vLLM server that a run needs."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from reroll import seeds
from reroll.configs import model_config
from reroll.errors import InputError
from reroll.models.devices import seed_everything
from reroll.models.language_model import LanguageModel
from reroll.models.saving.folders import save_untied
from reroll.models.setup import ModelSetup
from reroll.options.training import ServeOptions
from reroll.runs import storage
from reroll.sampling.remote.vllm import KEY_VARIABLE, is_tied
from reroll.terminal import log
from reroll.training.setup.weights import resolve_lora
from reroll.urls import check_url

DEFAULT_URL = "http://127.0.0.1:8000"
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only limits that vLLM takes


def serve_command(options: ServeOptions) -> dict[str, Any]:
    """Return the shell command that starts a vLLM server for a run, with its environment, arguments and URL."""
    url = DEFAULT_URL if options.sampler == "builtin" else options.sampler
    url = check_url(url, "sampler", KEY_VARIABLE)
    setup = ModelSetup.open(options.model, model_config(options), chat_data=False)
    source = setup.source
    max_length = _max_length(options, setup)
    lora_rank = resolve_lora(options, source).lora_rank
    if lora_rank > _LORA_RANKS[-1]:
        raise InputError(f"lora_rank: vLLM serves adapters up to rank {_LORA_RANKS[-1]}. Lower it.")

    model, revision = _model_to_serve(setup, lora_rank)
    arguments = ["vllm", "serve", model]
    if source.trust_remote_code:
        arguments.append("--trust-remote-code")
    arguments += _server_flags(url, setup.placement.fallback.dtype, max_length, revision)

    # Each of these variables opens the routes by which training sends new weights.
    if lora_rank:
        max_rank = min(limit for limit in _LORA_RANKS if limit >= lora_rank)
        arguments += ["--enable-lora", "--max-lora-rank", str(max_rank)]
        environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    else:
        environment = {"VLLM_SERVER_DEV_MODE": "1"}
    log.warning("This server's routes for new weights take no key. Keep it on a private network.")

    assignments = [f"{name}={value}" for name, value in environment.items()]
    command = shlex.join(assignments + arguments)
    return {"command": command, "environment": environment, "arguments": arguments, "url": url}


def _max_length(options: ServeOptions, setup: ModelSetup) -> int | None:
    """Return the most tokens that a prompt and its completion can have in any task, or None if there is no limit."""
    lengths = []
    for spec in options.task_specs():
        max_new_tokens = replace(setup, config=model_config(spec.options)).max_new_tokens
        if not spec.options.max_prompt_tokens:
            return None
        lengths.append(spec.options.max_prompt_tokens + max_new_tokens)
    context = setup.source.context
    return min(max(lengths), context) if context else max(lengths)


def _model_to_serve(setup: ModelSetup, lora_rank: int) -> tuple[str, str | None]:
    """Return the name and revision of the model for vLLM to load. A copy is written if the stored one will not do."""
    source = setup.source
    differs_from_its_files = source.loaded is not None or source.quantize or source.is_resized
    trains_tied_head = is_tied(source) and not lora_rank
    if differs_from_its_files or trains_tied_head:
        return _write_untied_copy(setup, lora_rank), None
    name = source.base if source.adapter else source.name
    return name, source.revision


def _server_flags(url: str, dtype: torch.dtype, max_length: int | None, revision: str | None) -> list[str]:
    """Return the flags that make a vLLM server listen at `url`, and sample as training does."""
    address = urlsplit(url)
    values = {
        "served-model-name": "policy",
        "host": address.hostname,
        "port": address.port or 80,
        "dtype": str(dtype).removeprefix("torch."),
        "generation-config": "vllm",  # This leaves out the checkpoint's own penalties.
        "logprobs-mode": "processed_logprobs",  # This gives log-probs at our temperature.
    }
    if max_length:
        values["max-model-len"] = max_length
    if revision:
        values["revision"] = revision

    flags = []
    for name, value in values.items():
        flags += [f"--{name}", str(value)]
    return flags


def _write_untied_copy(setup: ModelSetup, lora_rank: int) -> str:
    """Write a copy of the base model for vLLM to load, and return its folder, which is named by a hash of the weights.

    The output head is stored apart from the embeddings, since vLLM never reloads a tied one.
    """
    seed_everything(0)  # New adapters are random, and are part of the digest.
    on_cpu = replace(setup.placement.fallback, device=torch.device("cpu"))
    policy = LanguageModel(setup.source, on_cpu, lora_rank=lora_rank)
    folder = Path(f"runs/served-{seeds.derive(policy.start_weights):012x}").resolve()
    if not folder.exists():
        with storage.atomic_folder(folder) as partial:
            save_untied(policy, partial)
            setup.encoder.save(partial)
    return str(folder)
