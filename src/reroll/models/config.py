"""What a user may say about a model and its device. It is apart so that reading it needs no torch."""

from dataclasses import dataclass
from typing import Any, Literal

from reroll.conversation.settings import ChatConfig


@dataclass(frozen=True)
class DeviceConfig:
    """The options that say where a command's models run, and in what precision."""

    device: str
    precision: str
    kernels: str
    given_micro_batch_tokens: int | None
    shard: bool = False
    trust_remote_code: bool = False  # for every model of a command, reward models included


@dataclass(frozen=True)
class LoraSettings:
    """The adapters to train. A rank of 0 means that there are none."""

    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] = ()
    taught_tokens: tuple[int, ...] = ()  # the special tokens that the data teaches the model to write


@dataclass(frozen=True)
class ModelConfig:
    """The options that say how one model is loaded, and how its prompts are formed and limited."""

    device: DeviceConfig
    chat: ChatConfig
    tokenizer: Any
    max_prompt_tokens: int | None
    overlong: str
    compile: bool | Literal["auto"]
    max_new_tokens: int | None = None
    revision: str | None = None
    quantize: str | None = None
    device_memory: float | None = None
    max_pixels: int | None = None
