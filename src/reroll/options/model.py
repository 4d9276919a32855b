"""Options for the hardware, the model, and which of its weights are trained."""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

from reroll.options import needs
from reroll.options.base import Count, Location, Natural, NonEmptyText, Options, Positive, Several, Source
from reroll.options.facts import AlsoCalled, Fact, Names


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('It should be a JSON object, such as {"enable_thinking": false}') from None


def _auto_or_switch(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Accept `auto` or a boolean in any case, and give one short message for all else."""
    try:
        return validate(value.lower() if isinstance(value, str) else value)
    except ValidationError:
        raise ValueError("It should be auto, true or false") from None


class DeviceOptions(Options):
    topic: ClassVar[str] = "Hardware"

    device: Annotated[
        str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Fact.MAY_CHANGE, Fact.NOT_FOR_EVALUATION
    ] = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` takes CUDA, then MPS, then the CPU."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], AlsoCalled("bf16", "fp16")] = "auto"
    """Precision of the matrix products. On a GPU `auto` is bf16, or else fp16 if the model stays within its range."""
    micro_batch_tokens: Annotated[
        Count,
        Fact.MAY_CHANGE,
        Fact.ONE_COMMAND_LINE,
        AlsoCalled("per_device_train_batch_size", "gradient_accumulation_steps"),
    ] = 2048
    """Tokens in one forward pass. Unless given, a GPU takes as many as fit. It changes no result beyond rounding."""
    kernels: Annotated[Literal["auto", "pytorch"], Fact.MAY_CHANGE] = "auto"
    """`auto` uses our Triton kernels and CUDA graphs where they pass a check. `pytorch` never tries them."""

    @property
    def given_micro_batch_tokens(self) -> int | None:
        """Return the user's `micro_batch_tokens`, or None where the memory plan is free to choose."""
        return self.micro_batch_tokens if "micro_batch_tokens" in self.model_fields_set else None


class ModelOptions(DeviceOptions):
    topic: ClassVar[str] = "Model"

    model: Annotated[
        Source,
        Names("model"),
        Fact.STARTING_MODEL,
        Fact.MAY_CHANGE,
        Fact.NOT_FOR_EVALUATION,
        Fact.STUDY_INPUT,
        AlsoCalled("model_name_or_path"),
    ]
    """A Hub name, a model folder or a run folder."""
    tokenizer: Annotated[Source, Names("model"), Fact.NOT_FOR_EVALUATION, AlsoCalled("processing_class")] = (
        None
    )
    """A tokenizer, where the model has none of its own."""
    revision: Annotated[str | None, Fact.NOT_FOR_EVALUATION] = None
    """A branch, tag or commit of a model on the Hub."""
    trust_remote_code: Annotated[bool, Fact.MAY_CHANGE, Fact.KEPT_FOR_CHAT] = False
    """Run the Python code that comes with a model whose architecture transformers lacks. Read that code first."""
    quantize: Annotated[
        Literal["4bit"] | None, Fact.NOT_FOR_EVALUATION, Fact.IN_MODEL_CARD, AlsoCalled("load_in_4bit")
    ] = None
    """Hold the frozen weights in 4 bits, through bitsandbytes. Training then needs `lora_rank`."""
    chat: Annotated[bool | None, Fact.PER_TASK] = None
    """Send plain prompts as user messages. By default, only when a system prompt or template is given."""
    system_prompt: Annotated[str | None, Fact.FREE_TEXT, Fact.PER_TASK] = None
    """A system message for every chat that has none."""
    chat_template: Annotated[Location | None, Names("file", built_in=("plain",))] = None
    """A Jinja chat template: its file, its text, or `plain` for a User/Assistant transcript."""
    chat_template_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(_from_json), Fact.PER_TASK] = None
    """Arguments for the chat template, such as `{"enable_thinking": false}`."""
    max_prompt_tokens: Annotated[Count | None, AlsoCalled("max_prompt_length"), Fact.PER_TASK] = None
    """The longest prompt allowed. By default what fits in the model's context, and for an agent at most 8,192."""
    overlong: Annotated[Literal["error", "drop", "truncate"], Fact.PER_TASK] = "error"
    """What to do with a longer prompt: stop, drop its row, or keep its end. Rows are counted either way."""
    max_pixels: Annotated[Count | None, Fact.KEPT_FOR_CHAT] = None
    """Scale a larger image down to this many pixels, which saves tokens. By default the model's processor decides."""
    device_memory: Annotated[Positive | None, Fact.MAY_CHANGE, Fact.NOT_FOR_EVALUATION] = None
    """The GiB of GPU memory to plan for, in place of what is free. With `dry_run`, the card need not be here."""
    compile: Annotated[Literal["auto"] | bool, WrapValidator(_auto_or_switch), Fact.MAY_CHANGE] = "auto"
    """Compile the layers: `true`, `false`, or `auto` for a GPU run that is long enough to repay a minute."""
    seed: Annotated[Natural, Fact.SET_BY_STUDY, Fact.IN_MODEL_CARD] = 0
    """Fixes the data order, the samples and new weights."""
    quiet: Annotated[bool, Fact.MAY_CHANGE, Fact.ONE_COMMAND_LINE] = False
    """Show no progress."""


class WeightOptions(ModelOptions):
    topic: ClassVar[str] = "Training"

    lora_rank: Annotated[Natural, Fact.IN_MODEL_CARD, AlsoCalled("peft_config", "lora_r", "use_peft")] = 0
    """Train LoRA adapters of this rank. 0 trains all weights."""
    lora_alpha: Annotated[Positive | None, needs.ADAPTERS] = None
    """Adapters are scaled by this over their rank. By default, twice the rank."""
    lora_targets: Annotated[Several[NonEmptyText], needs.ADAPTERS] = []
    """The modules that get adapters, such as `q_proj`. Repeatable. By default, every linear layer and expert."""
    activation_checkpointing: Annotated[
        bool, Fact.MAY_CHANGE, Fact.ONE_COMMAND_LINE, AlsoCalled("gradient_checkpointing")
    ] = False
    """Recompute layers in the backward pass, for a third more compute. Unless given, a GPU does so where it must."""
    shard: Annotated[bool, Fact.MAY_CHANGE] = False
    """Under torchrun, divide the model, the reference and reward models among the ranks, by FSDP2."""

    @property
    def given_activation_checkpointing(self) -> bool | None:
        """Return the user's `activation_checkpointing`, or None where the memory plan is free to choose."""
        return self.activation_checkpointing if "activation_checkpointing" in self.model_fields_set else None


class DoctorOptions(DeviceOptions):
    """Check each tuned part on this machine, and time it. Nothing is downloaded."""

    command: ClassVar[str] = "doctor"

    model: Annotated[Source, Names("model")] = None
    """A model to check under LoRA, in place of a random one: a Hub name, a model folder or a run folder."""
