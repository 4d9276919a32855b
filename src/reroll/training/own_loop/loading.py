"""Loading a model for a loop of your own, which has no run folder and no data to plan by, and saving it."""

from dataclasses import asdict, replace
from pathlib import Path

from reroll.configs import model_config
from reroll.conversation.encoder import Encoder
from reroll.conversation.settings import SETTINGS_FILE
from reroll.distributed import ranks
from reroll.errors import InputError
from reroll.models.config import LoraSettings
from reroll.models.devices import Placement, seed_everything
from reroll.models.language_model import LanguageModel
from reroll.models.memory.out_of_memory import MicroBatchSize
from reroll.models.memory.planning import Overrides, Plan, make_plan
from reroll.models.memory.workload import Training, Workload
from reroll.models.saving.folders import save_adapter, save_model
from reroll.models.saving.originals import Originals
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.models.setup import ModelSetup
from reroll.options.policy import PolicyOptions
from reroll.runs import storage
from reroll.training.setup.weights import check_weights, default_lr, resolve_lora, resolve_quantization
from reroll.training.update.optimizer import Optimizer
from reroll.training.update.update_rules import check_optimizer

# The memory is planned for `train`'s default round, with prompts of this length unless the user gives a limit.
_PROMPT_TOKENS = 256
_PROMPTS = 16
_GROUP_SIZE = 8
_ROUNDS = 100


def load_for_training(
    options: PolicyOptions,
) -> tuple[LanguageModel, ModelSetup, Plan, Optimizer, MicroBatchSize]:
    """Check the options, plan the memory and load the model. Returns the arguments of `Policy`."""
    ranks.init(options.device)
    setup = ModelSetup.open(options.model, model_config(options), chat_data=None)
    lora = resolve_lora(options, setup.source)
    setup = resolve_quantization(setup, lora.lora_rank)
    check_weights(setup, lora, classifier=False)
    check_optimizer(options, setup.placement.shard)

    def plan_and_load(placement: Placement) -> tuple[Plan, LanguageModel]:
        plan = _plan_for_usual_round(options, replace(setup, placement=placement), lora)
        seed_everything(options.seed)
        return plan, LanguageModel(
            setup.source,
            placement,
            trainable=True,
            activation_checkpointing=plan.activation_checkpointing,
            long_sequences=plan.long_sequences,
            **asdict(lora),
        )

    plan, network = setup.placement.load(plan_and_load)
    setup = replace(setup, placement=network.runtime.placement)
    selfcheck_scoring(network, plan.compile, plan.micro_batch_tokens)

    lr = options.lr
    if lr is None:
        lr = default_lr(options.base_lr, setup.source.width, lora.lora_rank)
    optimizer = Optimizer(network.parameters(), options, lr, network.ends(), network.loss_scale)
    micro_batch_size = MicroBatchSize(plan.micro_batch_tokens, sharded=setup.placement.shard)
    return network, setup, plan, optimizer, micro_batch_size


def _plan_for_usual_round(options: PolicyOptions, setup: ModelSetup, lora: LoraSettings) -> Plan:
    """Plan the memory for a round of `train`'s default size, since the user's own batches are not known yet."""
    prompt_tokens = options.max_prompt_tokens or _PROMPT_TOKENS
    workload = Workload(
        lengths=[(prompt_tokens, setup.max_new_tokens)],
        prompts=_PROMPTS,
        group_size=_GROUP_SIZE,
        samples=True,
        batches=_ROUNDS,
    )
    training = Training(
        lora_rank=lora.lora_rank,
        reference=lora.lora_rank > 0,
        shards=ranks.world_size() if setup.placement.shard else 1,
        lora_targets=lora.lora_targets,
        optimizer=options.optimizer,
    )
    overrides = Overrides(
        micro_batch_tokens=options.given_micro_batch_tokens,
        compile=options.compile,
        activation_checkpointing=options.given_activation_checkpointing,
        device_memory=options.device_memory,
        may_recompute=options.given_activation_checkpointing is not False,
    )
    return make_plan(setup.source, setup.placement, overrides, workload, training)


def save_to(folder: Path, network: LanguageModel, encoder: Encoder, adapter: bool) -> Path:
    """Write the model to a new folder, or over an earlier save. A crash leaves the old files or the new ones."""
    if adapter and not network.is_adapted:
        raise InputError(
            "adapter: this policy trains all its weights, so it has no adapter. Remove the option."
        )
    folder = folder.resolve()
    ranks.on_main(lambda: _check_folder(folder, network))
    save = save_adapter if adapter else save_model
    with network.unsharded(to_save=True) as whole:

        def write() -> None:
            with storage.writing(folder), storage.atomic_folder(folder) as partial:
                save(whole, partial)
                encoder.save(partial)
                Originals.of(network.source).restore(partial)

        ranks.on_main(write)
    return folder


def _check_folder(folder: Path, network: LanguageModel) -> None:
    """Refuse a folder in which saving would replace something that is not an earlier save."""
    if network.source.base and Path(network.source.base).resolve() == folder:
        raise InputError(f"save: {folder} holds the model that this one began as. Name another folder.")
    if folder.is_file():
        raise InputError(f"save: {folder} is a file. Name a folder.")
    has_visible_files = any(folder.glob("[!.]*"))
    is_earlier_save = (folder / SETTINGS_FILE).exists()
    if has_visible_files and not is_earlier_save:
        raise InputError(f"save: {folder} holds other files. Name a new or empty folder.")
    storage.make_folder(folder.parent)
