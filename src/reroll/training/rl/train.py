"""`reroll train`: checking a run's inputs, loading its models, and putting its loop together."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from reroll.algorithms.reuse import Fixed, ReuseRule
from reroll.algorithms.schedules import LrSchedule
from reroll.errors import InputError
from reroll.models.devices import deterministic
from reroll.models.language_model import LanguageModel, StartingWeights
from reroll.models.memory.workload import Workload
from reroll.options.algorithms import ALGORITHMS, METHOD_OPTIONS
from reroll.options.training import TrainOptions
from reroll.records import Group
from reroll.rewards.combined import describe
from reroll.rollouts.curriculum import Curriculum, CurriculumOrder
from reroll.rollouts.source import FreshRollouts, Prefetch, Refill, RolloutSource, TrainedTask
from reroll.runs.folder import Run
from reroll.runs.progress import Progress
from reroll.sampling.backends import Backend, choose_backend
from reroll.sampling.interface import Sampler, SamplingParams
from reroll.sampling.narrowed import widest
from reroll.terminal import log
from reroll.training.policy import Policy
from reroll.training.rl.distillation import Distillation
from reroll.training.rl.held_out import HeldOut
from reroll.training.rl.held_out_tasks import HeldOutTasks
from reroll.training.rl.reuse_choice import ReuseChoice
from reroll.training.rl.round_log import RoundLog
from reroll.training.rl.schedule import ScheduleConfig, UpdateSchedule
from reroll.training.rl.tasks import RunTask, open_tasks
from reroll.training.rl.trainer import RLTrainer
from reroll.training.session.session import Session
from reroll.training.setup.inputs import Inputs
from reroll.training.setup.job import Job
from reroll.training.update.frozen import FrozenModel
from reroll.training.update.method import Method

DEFAULT_UPDATES = 100


def train(options: TrainOptions) -> Run:
    """Train a model by RL, and return its run. All that can be refused is refused before any weights load."""
    method = Method.of(options)
    with ExitStack() as stack:
        inputs, tasks = open_tasks(options, stack)
        choice = ReuseChoice.of(options, inputs.previous)
        reuse = choice.rule(options)
        method = method.with_ratio(choice.ratio)
        _announce_method(options, reuse)
        stack.enter_context(deterministic(options.deterministic))

        backend = choose_backend(options.sampler, options.sampler_timeout, inputs.lora.lora_rank > 0)
        progress = _progress(options, tasks)
        _warn_of_idle_curricula(options, tasks, progress)
        workload = _workload(options, tasks, backend, progress)
        frozen = _open_frozen_models(options, inputs, workload)
        frozen_weights = sum(model.count_weights() for model in frozen.values())
        job = Job(
            options,
            inputs,
            replace(workload, reward_model_weights=frozen_weights),
            reference=options.needs_reference and "reference" not in frozen,
            # Tasks that leave their length open settle it again each time, from the same model.
            max_new_tokens=options.max_new_tokens if options.tasks else inputs.setup.max_new_tokens,
            updates=progress.max_updates,
            reuse=choice.setting.text,
            ratio=choice.ratio,
        )
        job.info["auto_chooses"] = choice.auto_chooses
        if options.dry_run:
            return job.dry_run_of_tasks(_first_prompts(tasks))
        _check_backend(backend, inputs, tasks)

        _load_scorers(job, tasks, frozen)
        policy = stack.enter_context(closing(_load_policy(job, backend, frozen.get("reference"), method)))
        method = _settled_method(method, options, tasks, policy, frozen.get("teacher"))
        trainer = _trainer(options, job.lr_schedule, policy, method, reuse, tasks, progress)
        return Session(job, policy.network, policy.optimizer, trainer, progress).run(trainer.run)


def _announce_method(options: TrainOptions, reuse: ReuseRule) -> None:
    """Warn if rollouts are reused with no off-policy correction, and log the settings that `algorithm` implies."""
    if reuse != Fixed(1) and options.correction == "none":
        log.warning(
            "Reuse with --correction none is biased, and often destroys the model. It is meant as a negative control."
        )
    if options.algorithm:
        settings = []
        for name in dict.fromkeys([*METHOD_OPTIONS, *ALGORITHMS[options.algorithm]]):
            value = getattr(options, name)
            if value is not None:
                settings.append(f"{name}={describe(value) if callable(value) else value}")
        log.warning("%s runs with %s.", options.algorithm, ", ".join(settings))


def _count_prompts(tasks: Sequence[RunTask]) -> int:
    """Count the prompts of one epoch, over all the tasks."""
    return sum(len(run_task.training_prompts) for run_task in tasks)


def _progress(options: TrainOptions, tasks: Sequence[RunTask]) -> Progress:
    """Return the run's limits on updates and on rounds (batches of rollouts), with `epochs` turned into rounds."""
    rounds = options.rounds
    if options.epochs:
        if any(run_task.tables.is_streamed for run_task in tasks):
            raise InputError(
                "epochs: prompts that are drawn as needed have no count. Pass --rounds, or --max-rows."
            )
        rounds = math.ceil(options.epochs * _count_prompts(tasks) / options.prompts_per_round)
    if options.updates is None and rounds is None:
        return Progress(DEFAULT_UPDATES)
    return Progress(options.updates, rounds)


def _warn_of_idle_curricula(options: TrainOptions, tasks: Sequence[RunTask], progress: Progress) -> None:
    """Warn of each task with `curriculum=True` whose prompts may never recur, since it learns from repeated prompts.

    A curriculum that names a column learns by that column's values, and so needs no warning.
    """
    # Every round makes at least one update, so a limit on updates also limits the rounds.
    most_rounds = min(limit for limit in (progress.max_updates, progress.max_rounds) if limit)
    most_prompts = most_rounds * options.prompts_per_round * (1 + options.refill)
    total_weight = sum(run_task.spec.weight for run_task in tasks)
    for run_task in tasks:
        if not run_task.prompts or run_task.spec.options.curriculum is not True:
            continue
        task_prompts = most_prompts * run_task.spec.weight / total_weight
        if run_task.tables.is_streamed or task_prompts <= len(run_task.training_prompts):
            log.warning(
                "curriculum has no effect%s until prompts recur, which they may not do in this run. "
                "Name a column to learn by, as in --curriculum level.",
                f" in the task {run_task.name}" if run_task.name else "",
            )


def _workload(
    options: TrainOptions, tasks: Sequence[RunTask], backend: Backend, progress: Progress
) -> Workload:
    """Describe the work that memory is planned for: each prompt's length, with its task's longest completion."""
    lengths = []
    for run_task in tasks:
        prompts = run_task.task.planned_prompts(run_task.training_prompts or run_task.held_out_prompts)
        lengths += [(len(prompt.ids), run_task.task.params.max_new_tokens) for prompt in prompts]
    return Workload(
        lengths=lengths,
        prompts=options.prompts_per_round,
        group_size=options.group_size,
        samples=backend.samples_here,
        batches=min(limit for limit in (progress.max_updates, progress.max_rounds) if limit),
    )


def _open_frozen_models(options: TrainOptions, inputs: Inputs, workload: Workload) -> dict[str, FrozenModel]:
    """Check any teacher and reference model without loading their weights, and return them by option name."""
    specs = {"teacher": options.teacher, "reference": options.reference}
    return {
        option: FrozenModel.open(spec, option, inputs.setup, workload.longest, inputs.out)
        for option, spec in specs.items()
        if spec is not None
    }


def _first_prompts(tasks: Sequence[RunTask]) -> dict[str, list[int]]:
    """Return the token ids of each task's first prompt, by task."""
    first_prompts = {}
    for run_task in tasks:
        prompts = run_task.training_prompts or run_task.held_out_prompts
        first_prompts[run_task.name] = prompts[0].ids
    return first_prompts


def _check_backend(backend: Backend, inputs: Inputs, tasks: Sequence[RunTask]) -> None:
    """Raise an error if the sampling backend, such as a vLLM server, cannot serve some task's prompts and lengths."""
    for run_task in tasks:
        prompts = run_task.task.planned_prompts(run_task.training_prompts + run_task.held_out_prompts)
        backend.check(inputs.setup.source, run_task.task.params, prompts)


def _load_scorers(job: Job, tasks: Sequence[RunTask], frozen: dict[str, FrozenModel]) -> None:
    """Load the reward models, the teacher and the reference, and record a fingerprint of each one's weights.

    A resumed run compares the fingerprints, to warn if any of these models has changed.
    """
    fingerprints: dict[str, str] = {}
    loaded = set()
    for run_task in tasks:
        rewards = run_task.task.rewards
        if rewards in loaded:  # Tasks may share their rewards.
            continue
        rewards.load()
        loaded.add(rewards)
        of_task = f" of {run_task.name}" if run_task.name else ""
        fingerprints |= {name + of_task: digest for name, digest in rewards.fingerprints().items()}

    for option, model in frozen.items():
        model.load(job.micro_batch)
        fingerprint = model.fingerprint()
        if fingerprint:
            fingerprints[option] = fingerprint
    job.info["frozen_weights"] = fingerprints


def _load_policy(job: Job, backend: Backend, reference: FrozenModel | None, method: Method) -> Policy:
    """Load the model to train, and give it its optimiser, its sampler and its reference."""
    network = job.load(LanguageModel)
    # A checkpoint will put other weights in the model, so the starting ones are copied now.
    starting_weights = StartingWeights(network) if method.needs_reference and reference is None else None
    make_sampler = partial(backend.sampler, network, plan=job.plan, out=job.inputs.out)
    policy = Policy(
        network, job.inputs.setup, job.plan, job.optimizer_for(network), job.micro_batch, make_sampler
    )
    policy.reference = reference or starting_weights
    return policy


def _settled_method(
    method: Method,
    options: TrainOptions,
    tasks: Sequence[RunTask],
    policy: Policy,
    teacher: FrozenModel | None,
) -> Method:
    """Complete the training objective with the longest completion of any trained task, and with any distillation."""
    longest = max(run_task.task.params.max_new_tokens for run_task in tasks if run_task.prompts)
    method = replace(method, max_new_tokens=longest)
    if teacher is None:
        return method
    distillation = Distillation(method.advantage, teacher, options.teacher_coef, policy.setup.source)
    return replace(method, advantage=distillation)


def _trainer(
    options: TrainOptions,
    lr_schedule: LrSchedule,
    policy: Policy,
    method: Method,
    reuse: ReuseRule,
    tasks: Sequence[RunTask],
    progress: Progress,
) -> RLTrainer:
    """Build the RL trainer from its parts. All tasks share one sampler, with room for the longest completion."""
    params = widest([run_task.task.params for run_task in tasks])
    sampler = policy.sampler(params)
    shapings = {run_task.name: run_task.shaping for run_task in tasks}
    evaluated = [run_task for run_task in tasks if run_task.held_out]
    held_out = {run_task.name: _held_out(run_task, policy, params, method) for run_task in evaluated}
    return RLTrainer(
        options=options,
        policy=policy,
        method=method,
        sampler=sampler,
        rollouts=_rollout_source(options, tasks, sampler, progress),
        shapings=shapings,
        round_log=RoundLog(method.advantage, shapings, options.group_size),
        schedule=UpdateSchedule(policy, method, reuse, options.pick(ScheduleConfig, lr=lr_schedule.peak)),
        lr_schedule=lr_schedule,
        held_out=HeldOutTasks(held_out),
        progress=progress,
        prompt_count=_count_prompts(tasks),
    )


def _rollout_source(
    options: TrainOptions, tasks: Sequence[RunTask], sampler: Sampler, progress: Progress
) -> RolloutSource:
    """Return what supplies each batch of rollouts, wrapped for the options `refill`, `curriculum` and `overlap`."""
    trained = [
        TrainedTask(run_task.task, run_task.prompts, run_task.spec.weight)
        for run_task in tasks
        if run_task.prompts
    ]
    fresh = FreshRollouts(trained, sampler, options.prompts_per_round, options.group_size, options.seed)
    shapings = {run_task.name: run_task.shaping for run_task in tasks}

    def is_informative(group: Group) -> bool:
        return shapings[group.task].has_different_scores(group)

    rollouts: RolloutSource = fresh
    if options.refill:
        rollouts = Refill(fresh, options.refill, is_informative)
    curricula = _curricula(tasks)
    if curricula:
        rollouts = Curriculum(rollouts, curricula, shapings)
    if options.overlap:
        rollouts = Prefetch(rollouts, fresh, progress.max_rounds)
    return rollouts


def _curricula(tasks: Sequence[RunTask]) -> dict[str, CurriculumOrder]:
    """Collect the tasks' curricula. Each data source that follows one has its own, under its name in the metrics."""
    curricula: dict[str, CurriculumOrder] = {}
    for run_task in tasks:
        if run_task.prompts:
            curricula |= run_task.prompts.curricula
    return curricula


def _held_out(run_task: RunTask, policy: Policy, params: SamplingParams, method: Method) -> HeldOut:
    """Return what evaluates one task on its held-out prompts. Under distillation, it also measures the teacher's KL.

    `params` are those of the sampler that all tasks share.
    """
    options = run_task.spec.options
    held_out = HeldOut(
        run_task.task, policy.sampler(params), run_task.held_out, options.eval_samples, options.seed
    )
    if not isinstance(method.advantage, Distillation):
        return held_out
    # A task that has only a teacher gets a placeholder reward, named "none".
    has_reward = "none" not in run_task.task.rewards.names
    return replace(held_out, more_figures=partial(method.advantage.evaluate, policy, has_reward=has_reward))
