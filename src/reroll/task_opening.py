"""From a command's tasks and their rows to `Task`s that can share one model and one sampler.

Training and evaluation both open their tasks here, and all that can be refused is refused before any weights load.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from reroll.configs import model_config
from reroll.conversation.settings import ChatSettings
from reroll.data.examples import Data
from reroll.models.setup import ModelSetup, make_encoder
from reroll.options.tasks import TaskSpec, naming_task
from reroll.rewards.combined import RewardConfig, Rewards
from reroll.rollouts.interaction import Interaction, InteractionConfig
from reroll.rollouts.opening import open_interaction, open_rewards
from reroll.rollouts.task import Task
from reroll.sampling.interface import SamplingParams

Specs = Sequence[TaskSpec[Any]]
Interactions = Mapping[str, Interaction | None]  # by task
Parts = Mapping[str, Sequence[Data]]  # each task's tables of rows


def open_interactions(stack: ExitStack, specs: Specs, parts: Parts) -> Interactions:
    """Open each task's agent, or its tools and environments, until `stack` closes."""
    interactions = {}
    for spec in specs:
        with naming_task(spec.name):
            config = spec.options.pick(InteractionConfig)
            interactions[spec.name] = stack.enter_context(open_interaction(config, *parts[spec.name]))
    return interactions


@dataclass(frozen=True)
class _OpenRewards:
    """Rewards that have been opened, with the names of the tasks that share them."""

    config: RewardConfig
    is_for_single_turns: bool
    rewards: Rewards
    tasks: list[str]


def open_task_rewards(
    stack: ExitStack,
    specs: Specs,
    interactions: Interactions,
    parts: Parts,
    is_optional: bool = False,
    **fixed: Any,
) -> dict[str, Rewards]:
    """Open each task's rewards until `stack` closes, and check that they can score its rows.

    `interactions` has each task's agent, tools or environment, or None for a single-turn task. Single-turn tasks with
    the same reward settings share one `Rewards`, so that a reward model is loaded once. `parts` has each task's data
    sets. `fixed` gives values for the fields of `RewardConfig` that the command has no option for.
    """
    opened: list[_OpenRewards] = []
    rewards_by_task = {}
    for spec in specs:
        config = spec.options.pick(RewardConfig, **fixed)
        interaction = interactions[spec.name]
        shared = [entry for entry in opened if entry.is_for_single_turns and entry.config == config]
        if shared and interaction is None:
            entry = shared[0]
        else:
            with naming_task(spec.name):
                rewards = stack.enter_context(open_rewards(config, interaction, is_optional))
            entry = _OpenRewards(config, interaction is None, rewards, tasks=[])
            opened.append(entry)
        entry.tasks.append(spec.name)
        rewards_by_task[spec.name] = entry.rewards

    for entry in opened:
        _narrow_verifiers(entry, parts)
    for name, rewards in rewards_by_task.items():
        with naming_task(name):
            for data in parts[name]:
                rewards.check(data.examples)
    return rewards_by_task


def _narrow_verifiers(entry: _OpenRewards, parts: Parts) -> None:
    """Let a verifier that can score no row of some data set leave that set to the other rewards.

    It may not leave a whole task. That task's score would still be the verifier's accuracy, and so always 0.
    """
    is_shared = len(entry.tasks) > 1
    if is_shared:
        for name in entry.tasks:
            with naming_task(name):
                entry.rewards.require_verifiers_apply([data.examples for data in parts[name]])
    entry.rewards.narrow_verifiers([data.examples for name in entry.tasks for data in parts[name]])


def open_setups(specs: Specs, interactions: Interactions, parts: Parts) -> dict[str, ModelSetup]:
    """Return each task's model setup: the one model, with that task's chat settings and length limits.

    `interactions` has each task's agent, tools or environment, if any, and `parts` has its data sets.
    """
    setups = {}
    for spec in specs:
        config = model_config(spec.options)
        interaction = interactions[spec.name]
        with naming_task(spec.name):
            if interaction:
                setups[spec.name] = interaction.open_model(spec.options.model, config)
            else:
                is_chat = any(data.is_chat for data in parts[spec.name])
                setups[spec.name] = ModelSetup.open(spec.options.model, config, is_chat)

    # The tasks share one sampler, so a stop token of any task becomes a stop token of all.
    stop_ids = frozenset().union(*(setup.source.stop_ids for setup in setups.values()))
    for name, setup in setups.items():
        setup.encoder.stop_ids = stop_ids
        setups[name] = replace(setup, source=replace(setup.source, stop_ids=stop_ids))
    return setups


def make_task(
    spec: TaskSpec[Any],
    setup: ModelSetup,
    rewards: Rewards,
    interaction: Interaction | None,
    in_lockstep: bool = False,
    **fixed: Any,
) -> Task:
    """Build a `Task` from its options and its opened model, rewards and interaction.

    `fixed` gives values for the fields of `SamplingParams` that the command has no option for.
    """
    with naming_task(spec.name):
        params = spec.options.pick(SamplingParams, max_new_tokens=setup.max_new_tokens, **fixed)
        return Task(setup, params, rewards, interaction, in_lockstep, spec.name)


def common_setup(specs: Specs, setups: Mapping[str, ModelSetup]) -> ModelSetup:
    """Return the setup that is saved with the model. It has the chat settings on which the trained tasks agree.

    A task that is "watched" is only evaluated, and never trained on.
    """
    trained = [setups[spec.name] for spec in specs if not spec.is_watched]
    if len(setups) == 1:
        return trained[0]

    chat_setups = [setup for setup in trained if setup.encoder.is_chat]
    is_chat = bool(chat_setups)
    base = chat_setups[0] if is_chat else trained[0]
    system_prompts = {setup.encoder.settings.system_prompt for setup in trained}
    # A later command can add arguments for the template and cannot take any away, so watched tasks must agree too.
    template_kwargs = {}
    for key, value in base.encoder.settings.template_kwargs.items():
        if all((key, value) in setup.encoder.settings.template_kwargs.items() for setup in setups.values()):
            template_kwargs[key] = value
    settings = ChatSettings(
        wrap_plain_prompts=all(setup.encoder.settings.wrap_plain_prompts for setup in trained),
        system_prompt=system_prompts.pop() if len(system_prompts) == 1 else None,
        template_kwargs=template_kwargs,
    )

    return replace(base, encoder=make_encoder(base.source, base.config, settings, is_chat))
