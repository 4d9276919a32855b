"""`reroll compare`: a model's win rate over a baseline. Unlike the GPRS paper, it asks in both orders."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from reroll import seeds
from reroll.configs import data_config, model_config
from reroll.conversation.reasoning import final_text
from reroll.data import seeded
from reroll.data.examples import Data
from reroll.errors import RerollError
from reroll.evaluation import statistics
from reroll.evaluation.judges import Judge, Outcome, Pairs, judged_text, make_judge
from reroll.images.tokens import image_tokens
from reroll.models.setup import ModelSetup
from reroll.options.evaluation import CompareOptions
from reroll.records import Completion, Group, Prompt
from reroll.rewards.verifiers.builtin import load_data
from reroll.rollouts.interaction import Interaction, InteractionConfig, planned_prompts
from reroll.rollouts.opening import open_interaction
from reroll.rollouts.single_turn import single_turn_groups
from reroll.rollouts.summaries import describe_episodes
from reroll.runs import storage
from reroll.runs.display import Display
from reroll.runs.folder import lock_folder
from reroll.sampling.builtin import BuiltinSampler
from reroll.sampling.interface import SamplingParams, make_requests

SIDES = ("model", "baseline")


def compare(options: CompareOptions) -> dict[str, Any]:
    """Have both models answer the same prompts, let the judge decide each pair, and write and return the win rate."""
    data = _load_rows(options)
    data.note_unseen_images()
    with ExitStack() as stack:
        interaction = stack.enter_context(open_interaction(options.pick(InteractionConfig), data))
        if interaction:
            data = interaction.with_problem_columns(data)
        data = _distinct_problems(data)
        judge = stack.enter_context(closing(make_judge(options, data, interaction)))
        setups = [_open_model(side, options, data, interaction) for side in SIDES]
        if interaction:
            data = interaction.with_tools(data)
        prompts_by_side = _prompts_that_fit_both(setups, data)

        judge.load()
        out = _choose_folder(options, data, setups)
        stack.callback(lock_folder(out).release)
        groups_by_side = []
        for setup, prompts in zip(setups, prompts_by_side, strict=True):
            if interaction:
                groups_by_side.append(_run_episodes(setup, prompts, options, interaction))
            else:
                groups_by_side.append(_complete(setup, prompts, options, out))

        pairs = _pair_up(*groups_by_side)
        with Display("compare", options.quiet) as display:
            outcomes = _judge_pairs(pairs, judge, setups, out, display)
        return _write_results(out, pairs, outcomes, groups_by_side)


def win_rate(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return the win rate, its interval and its counts.

    Each outcome is the model's result (1, 0.5 or 0) when the judge saw it first, and when the judge saw it second.
    A prompt on which the two orders disagree is a tie. One with an invalid verdict is left out, and counted.
    """
    valid = [(first, second) for first, second in outcomes if first is not None and second is not None]
    if not valid:
        raise RerollError(
            f"None of the {len(outcomes)} comparisons has a valid verdict in both orders. "
            "Use a stronger judge; a server's replies are in verdicts.jsonl."
        )
    shares = [fmean(outcome) for outcome in valid]
    return {
        "win_rate": fmean(shares),
        "interval": statistics.interval(shares),
        "wins": shares.count(1),
        "losses": shares.count(0),
        "ties": len(shares) - shares.count(1) - shares.count(0),
        "invalid": len(outcomes) - len(valid),
        "consistency": fmean(first == second for first, second in valid),
        "prompts": len(outcomes),
    }


def _load_rows(options: CompareOptions) -> Data:
    """Read `data`. Without it, make rows from which the environment starts its own problems."""
    source = options.data
    if source is None:
        source = seeded.rows_to_measure_on(options.environment, options.max_rows)
    return load_data(source, data_config(options), "prompt")


def _distinct_problems(data: Data) -> Data:
    """Keep one row for each problem. Preference data asks a prompt many times, and those rows are not independent."""
    example_by_problem = dict(zip(data.problems(), data.examples, strict=True))
    return data.only(list(example_by_problem.values()))


def _open_model(
    side: str, options: CompareOptions, data: Data, interaction: Interaction | None
) -> ModelSetup:
    """Open the model that the option `side` names, without loading its weights."""
    model = getattr(options, side)
    config = model_config(options)
    if interaction:
        return interaction.open_model(model, config, option=side)
    return ModelSetup.open(model, config, chat_data=data.is_chat, option=side)


def _prompts_that_fit_both(setups: list[ModelSetup], data: Data) -> list[list[Prompt]]:
    """Return each model's prompts, without the rows that either model drops for their length."""
    prompts_by_side = [setup.prompts(data) for setup in setups]
    model_rows, baseline_rows = ({id(prompt.example) for prompt in prompts} for prompts in prompts_by_side)
    shared_rows = model_rows & baseline_rows

    kept_by_side = []
    for prompts in prompts_by_side:
        kept_by_side.append([prompt for prompt in prompts if id(prompt.example) in shared_rows])
    return kept_by_side


def _choose_folder(options: CompareOptions, data: Data, setups: list[ModelSetup]) -> Path:
    """Return `out`, or else a folder named after the data and the models, which a repeated command finds again."""
    if options.out:
        return Path(options.out)
    key = seeds.derive(data.name, *(setup.source.name for setup in setups))
    return Path(f"runs/compare-{key:012x}")


def _run_episodes(
    setup: ModelSetup, prompts: list[Prompt], options: CompareOptions, interaction: Interaction
) -> list[Group]:
    """Run one episode for each prompt. Both models' environments start from the same seeds."""
    params = options.pick(SamplingParams, max_new_tokens=setup.max_new_tokens)
    sampler = BuiltinSampler.load(setup, params, planned_prompts(prompts, setup, interaction), 1)
    runner = interaction.runner(setup, params)
    requests = make_requests(prompts, 1, options.seed, "compare")
    groups = []
    for start in range(0, len(prompts), runner.episodes_at_once):
        chunk = slice(start, start + runner.episodes_at_once)
        groups += runner.run(sampler, prompts[chunk], requests[chunk])
    return groups


def _complete(setup: ModelSetup, prompts: list[Prompt], options: CompareOptions, out: Path) -> list[Group]:
    """Return one completion for each prompt. They are stored in `out`, and a repeated command reads them."""
    params = options.pick(SamplingParams, max_new_tokens=setup.max_new_tokens)
    sampler = BuiltinSampler.load(setup, params, prompts, 1)
    path = out / _completions_file(sampler.policy.fingerprint(), params, options.seed, prompts)
    if not path.exists():
        requests = make_requests(prompts, 1, options.seed, "compare")
        with Display("compare", options.quiet) as display:
            display.say(f"sampling {len(prompts)} completions from {setup.source.name}")
            groups = sampler.sample(requests)
        # A comparison needs no log-probs, so they are not stored.
        storage.write_lines(path, (group[0].state_dict() | {"sampler_logp": []} for group in groups))
    completions = [[Completion.from_state_dict(record)] for record in storage.read_lines(path)]
    return single_turn_groups(setup.encoder, prompts, completions, params.temperature)


def _completions_file(weights: str, params: SamplingParams, seed: int, prompts: list[Prompt]) -> str:
    """Name the file of stored completions after all that decides them. `weights` is the model's fingerprint."""
    # Files of earlier releases were named by this very text, so it must stay as it is.
    settings = (
        f"Settings(max_new_tokens={params.max_new_tokens}, temperature={params.temperature}, stop={params.stop}, "
        f"top_p={params.top_p}, top_k={params.top_k})"
    )
    prompt_ids = json.dumps([prompt.ids for prompt in prompts])
    images = [repr(token.image) for prompt in prompts for token in image_tokens(prompt.ids)]
    key = seeds.derive(weights, settings, seed, prompt_ids, *images)
    return f"completions-{key:012x}.jsonl"


def _pair_up(model_groups: list[Group], baseline_groups: list[Group]) -> list[Group]:
    """Join each prompt's two episodes into one group: the model's, and then the baseline's."""
    pairs = []
    for model_group, baseline_group in zip(model_groups, baseline_groups, strict=True):
        pairs.append(replace(model_group, episodes=model_group.episodes + baseline_group.episodes))
    return pairs


def _judge_pairs(
    pairs: list[Group], judge: Judge, setups: list[ModelSetup], out: Path, display: Display
) -> list[Outcome]:
    """Return the judge's outcome for each pair. A pair in which an episode failed is not shown, and is invalid."""
    valid_pairs = {}
    for index, pair in enumerate(pairs):
        if not any(episode.has_failed for episode in pair.episodes):
            valid_pairs[index] = pair

    final_texts = []
    for pair in valid_pairs.values():
        for setup, episode in zip(setups, pair.episodes, strict=True):
            final_texts.append(final_text(setup.encoder.tokenizer, episode))

    outcome_by_index = {}
    if valid_pairs:
        shown = Pairs(list(valid_pairs.values()), final_texts, setups[0].encoder.is_chat)
        outcomes = judge.decide(shown, out, display.counter("judging"))
        outcome_by_index = dict(zip(valid_pairs, outcomes, strict=True))
    return [outcome_by_index.get(index, (None, None)) for index in range(len(pairs))]


def _write_results(
    out: Path, pairs: list[Group], outcomes: list[Outcome], groups_by_side: list[list[Group]]
) -> dict[str, Any]:
    """Write each pair to comparisons.jsonl and the figures to comparison.json, and return the figures."""
    records = [_record(pair, outcome) for pair, outcome in zip(pairs, outcomes, strict=True)]
    storage.write_lines(out / "comparisons.jsonl", records)

    result = win_rate(outcomes)
    for side, groups in zip(SIDES, groups_by_side, strict=True):
        result[side] = describe_episodes(groups)
    result["out"] = str(out)
    storage.write_atomically(out / "comparison.json", storage.to_json(result, indent=2).encode())
    return result


def _record(pair: Group, outcome: Outcome) -> dict[str, Any]:
    """Return one pair's line of comparisons.jsonl."""
    model_episode, baseline_episode = pair.episodes
    return {
        "prompt": pair.prompt.example.prompt,
        "model": judged_text(pair, model_episode),
        "baseline": judged_text(pair, baseline_episode),
        "model_wins": outcome,
    }
