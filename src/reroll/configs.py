"""The records for reading data and opening a model, filled from the options of any command.

Each command has only some of their fields as options. This file says what the others are.
"""

from functools import cache, partial
from typing import Any

from reroll.data.layouts.config import DataConfig
from reroll.data.layouts.known import READING_VERSION
from reroll.data.rows.images import SeesImages, sees_no_images
from reroll.models.config import ModelConfig
from reroll.options.data import CompletionOptions, DataOptions, InspectOptions, PairOptions, SplitOptions
from reroll.options.model import ModelOptions, WeightOptions
from reroll.options.rollouts import AgentOptions
from reroll.options.training import RewardModelOptions, SftOptions


def data_config(
    options: DataOptions, joins_columns: bool = True, reading_version: int = READING_VERSION
) -> DataConfig:
    """Build the settings for reading a command's data, with neutral values for the options that it lacks.

    A resumed run passes `joins_columns` and `reading_version` as the release that began it had them, so that it reads
    the same prompts again.
    """
    fixed: dict[str, Any] = {"sees_images": _sees_images(options)}
    if not isinstance(options, CompletionOptions):
        fixed |= {"completion_column": None}
    if not isinstance(options, PairOptions):
        fixed |= {"chosen_column": None, "rejected_column": None}
    if not isinstance(options, AgentOptions):
        fixed |= {"has_episodes": False, "has_agent": False}
    return options.pick(DataConfig, joins_columns=joins_columns, reading_version=reading_version, **fixed)


def _sees_images(options: DataOptions) -> SeesImages:
    """Return the function that says whether a command's model can see images. It opens the model at most once."""
    if isinstance(options, InspectOptions | SplitOptions):
        return lambda: None
    if not isinstance(options, ModelOptions) or isinstance(options, RewardModelOptions):
        return sees_no_images
    return cache(partial(_has_tower_and_processor, options))


def _has_tower_and_processor(options: ModelOptions) -> bool:
    # This imports transformers, which reading text does not need.
    from reroll.models.loading.source import open_source

    source = open_source(
        options.model,
        options.tokenizer,
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
    )
    return source.placeholder_id is not None


def model_config(options: ModelOptions) -> ModelConfig:
    """Build the settings for opening a command's model. Only training shards it, and only sampling has new tokens."""
    fixed: dict[str, Any] = {}
    if not isinstance(options, WeightOptions):
        fixed["shard"] = False
    if isinstance(options, SftOptions | RewardModelOptions):
        fixed["max_new_tokens"] = None
    return options.pick(ModelConfig, **fixed)
