"""How options are listed for a reader. `--help`, docs/options.md and model cards all take it from here."""

from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo

from reroll.options.base import Options

OWN_TOPIC = "Command options"
ESSENTIAL_TOPIC = "Essentials"
# Most runs need no other options. They are listed first, in this order, and are all that `train --help` shows.
ESSENTIALS = (
    "model",
    "data",
    "reward",
    "agent",
    "environment",
    "tools",
    "out",
    "chat",
    "system_prompt",
    "max_new_tokens",
    "holdout",
    "updates",
    "rounds",
    "prompts_per_round",
    "group_size",
    "lr",
    "algorithm",
    "lora_rank",
    "quantize",
    "dry_run",
)
# The topics that are listed first, in order. The rest follow them.
LEADING_TOPICS = (
    ESSENTIAL_TOPIC,
    OWN_TOPIC,
    "Data",
    "Reward",
    "Sampling",
    "Agents, tools and environments",
    "Rounds and reuse",
    "Advantages and the loss",
    "Training",
)
# `train` has too many options of its own for one list. Those not named here are under "Advantages and the loss".
_TOPICS_OF_TRAIN = {
    "Rounds and reuse": (
        "epochs",
        "refill",
        "curriculum",
        "mini_batches",
        "reuse",
        "max_reuse",
        "replay",
        "lr_boost",
    ),
    "Reward": ("credit", "truncated", "truncation_penalty", "length_penalty"),
    "Training": ("eval_samples",),
    "A reference or a teacher": ("kl_coef", "reference", "reference_every", "teacher", "teacher_coef"),
    "A sampling server": ("sampler", "sampler_timeout", "overlap", "sampler_correction"),
}


def topic_of(options: type[Options], name: str) -> str:
    """Return the heading under which an option is listed: as a rule, the topic of the class that first declares it."""
    declarer = next(
        base for base in reversed(options.__mro__) if issubclass(base, Options) and name in base.model_fields
    )
    topic = str(vars(declarer).get("topic", OWN_TOPIC))
    if options.command != "train":
        return topic
    if name in ESSENTIALS:
        return ESSENTIAL_TOPIC
    if topic != OWN_TOPIC:
        return topic
    return next(
        (title for title, names in _TOPICS_OF_TRAIN.items() if name in names), "Advantages and the loss"
    )


def in_order(options: type[Options]) -> list[str]:
    """Return a command's options with the required ones first, and then the essential ones."""

    def sort_key(name: str) -> tuple[bool, int]:
        is_optional = not options.model_fields[name].is_required()
        rank = ESSENTIALS.index(name) if name in ESSENTIALS else len(ESSENTIALS)
        return is_optional, rank

    return sorted(options.model_fields, key=sort_key)


def topic_rank(topic: str) -> int:
    """Return a key that sorts headings of options. The leading ones come in their order, and all others tie after."""
    return LEADING_TOPICS.index(topic) if topic in LEADING_TOPICS else len(LEADING_TOPICS)


def by_topic(options: type[Options], names: list[str]) -> list[str]:
    """Sort some options of a command by topic, with the leading topics first."""
    return sorted(names, key=lambda name: topic_rank(topic_of(options, name)))


def help_text(field: FieldInfo) -> str:
    """Return an option's description, followed by its choices if it has any."""
    description = field.description or ""
    quoted = [f"`{choice}`" for choice in choices(field)]
    if not quoted:
        return description
    return f"{description} One of {', '.join(quoted)}."


def choices(field: FieldInfo) -> list[str]:
    """Return the words that an option must be one of. A switch that also takes `auto` is not counted as a choice."""
    parts = type_parts(field.annotation)
    if bool in parts:
        return []
    return [part for part in parts if isinstance(part, str)]


def type_parts(annotation: Any) -> list[Any]:
    """Flatten an annotation into its plain types and literal values.

    For example, `list[Literal["a", "b"]] | None` gives `["a", "b", NoneType]`. A `dict` is not looked into.
    """
    origin = get_origin(annotation)
    if origin is None:
        return [annotation]
    if origin is dict:
        return [dict]
    arguments = get_args(annotation)
    if origin is Annotated:
        return type_parts(arguments[0])
    return [part for argument in arguments for part in type_parts(argument)]
