"""Everything about a model but its weights, so that input can be checked before they load."""

import copy
import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer

from reroll.conversation.settings import SETTINGS_FILE, ChatSettings
from reroll.errors import InputError, excerpt
from reroll.models import compat
from reroll.models.adapters import lora
from reroll.models.adapters.adapter_files import SavedAdapter
from reroll.models.loading import heads
from reroll.models.loading.generation import valid_generation
from reroll.models.loading.locations import absolute_if_folder, locate, locate_base, locate_run
from reroll.models.loading.messages import loading, quietly
from reroll.models.weights import quantization, towers
from reroll.runs.folder import Run
from reroll.runs.reading import read_whole
from reroll.runs.weight_rules import WeightRules


@dataclass(frozen=True)
class ModelSource:
    """A model's config, its tokenizer, and where its weights are to be read from."""

    name: str  # a Hub name or a folder
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]  # from the tokenizer, the config and the generation settings
    loaded: Any = None  # the model itself, if the caller passed an object and not a name
    adapter: SavedAdapter | None = None  # the adapter, if `name` names one
    base: str = ""  # where the weights are, beneath any adapter: a Hub name or an absolute path
    revision: str | None = None  # of `base`
    is_resized: bool = False  # whether its vocabulary has another size than that of `base`
    generation: Any = None  # its `GenerationConfig`, if it has one
    processor_files: dict[str, bytes] = field(default_factory=dict)
    placeholder_id: int | None = (
        None  # the token that an image's features replace, if the model can see images
    )
    expects_images: bool = (
        False  # whether the data has some, so that memory is planned and checks run at load
    )
    trust_remote_code: bool = False
    quantize: str | None = None
    # The precision from which training put `base` in 4 bits. Without `quantize`, it gets those values as floats.
    quantized_from: str | None = None
    rules: WeightRules = field(default_factory=WeightRules)
    chat_settings: ChatSettings | None = None  # those that reroll saved with it
    # The name and the revision that the tokenizer was read from, unless the user gave another tokenizer.
    own_tokenizer_location: tuple[str, str | None] | None = None

    @property
    def hub_options(self) -> dict[str, Any]:
        """The arguments that every `from_pretrained` call for this model needs."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def context(self) -> int | None:
        """The most tokens that the model reads, or None if its config sets no limit."""
        config = self.config.get_text_config()
        length = getattr(config, "max_position_embeddings", None)
        if not isinstance(length, int) or length <= 0:
            return None
        rope = getattr(config, "rope_parameters", None) or {}
        # Those who extend a context with YaRN often leave the old length in place.
        if rope.get("rope_type") == "yarn":
            original = rope.get("original_max_position_embeddings") or length
            return max(length, int(original * (rope.get("factor") or 1)))
        return length

    @property
    def width(self) -> int:
        return int(self.config.get_text_config().hidden_size)

    @property
    def vocab_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def is_our_adapter(self) -> bool:
        """Whether this is an adapter that reroll saved, which its chat settings file shows."""
        return self.adapter is not None and self.chat_settings is not None

    @property
    def is_classifier(self) -> bool:
        """Whether the model, or its adapter, has a head that scores a whole text."""
        if self.adapter and (self.adapter.labels or self.adapter.config.task_type == "SEQ_CLS"):
            return True
        if self.loaded is None:
            class_names = self.config.architectures or []
        else:
            class_names = [type(lora.inner(self.loaded)).__name__]
        return any(name.endswith("ForSequenceClassification") for name in class_names)

    def require_causal(self, option: str) -> None:
        """Raise an error about `option` unless the model can continue text."""
        if self.is_classifier or not heads.is_causal(self.config):
            kind = "a classifier" if self.is_classifier else f"a {self.config.model_type} model"
            raise InputError(
                f"{option}: {self.name} is {kind}, and cannot continue text. Name a causal language model; "
                "a reward model goes in --reward model:NAME."
            )


def open_source(
    model: Any,
    tokenizer: Any = None,
    option: str = "model",
    revision: str | None = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> ModelSource:
    """Read all but the weights of a model, given as a Hub name, a folder or an object. Errors name `option`."""

    def read() -> ModelSource:
        source = _without_tokenizer(model, option, revision, trust_remote_code)
        own_location = None if tokenizer else _tokenizer_location(source)
        opened_tokenizer = _open_tokenizer(tokenizer, own_location, source)
        processor_files = (
            _files_of_processor(tokenizer) if _is_processor(tokenizer) else source.processor_files
        )
        source = replace(
            source,
            name=source.name or type(model).__name__,
            tokenizer=opened_tokenizer,
            own_tokenizer_location=own_location,
            stop_ids=_stop_ids(opened_tokenizer, source),
            processor_files=processor_files,
            placeholder_id=towers.placeholder_id(source.config, opened_tokenizer, processor_files),
        )
        return replace(source, quantize=_resolve_quantize(source, quantize))

    if isinstance(model, str):
        # A run may be replacing the folder just now.
        return read_whole(Path(model).expanduser(), read)
    return read()


def _without_tokenizer(model: Any, option: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    """The source of a model that is given by name or as an object, with no tokenizer or stop ids yet."""
    if isinstance(model, str):
        name = locate(model, option)
        with loading(name, option):
            return _from_files(name, option, revision, trust_remote_code)
    if hasattr(model, "save_pretrained") and hasattr(model, "config"):
        return _from_object(model, revision, trust_remote_code)
    raise InputError(
        f"{option}: {excerpt(model)} is not a model. Give a Hub name, a folder or a transformers model."
    )


def _stop_ids(tokenizer: Any, source: ModelSource) -> frozenset[int]:
    """Every end-of-text token that the tokenizer, the config or the generation settings name."""
    stop_ids: set[int] = set()
    for settings in (tokenizer, source.config.get_text_config(), source.generation):
        eos = getattr(settings, "eos_token_id", None)
        if isinstance(eos, list):
            stop_ids.update(eos)
        elif eos is not None:
            stop_ids.add(eos)
    return frozenset(stop_ids)


def _from_files(name: str, option: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    """Describe the model or the adapter in a folder or on the Hub. The tokenizer is left for the caller to add."""
    chat_settings = _read_chat_settings(name, revision)
    adapter = SavedAdapter.find(name, revision)
    if adapter:
        base = locate_base(adapter, option)
        revision = adapter.config.revision
    else:
        base = absolute_if_folder(name)
    config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=trust_remote_code)
    source = ModelSource(
        name=name,
        config=config,
        tokenizer=None,
        stop_ids=frozenset(),
        base=base,
        revision=revision,
        processor_files=_processor_files(config, base, revision),
        generation=_read_generation(base, revision),
        chat_settings=chat_settings,
        trust_remote_code=trust_remote_code,
    )
    return _with_adapter(source, adapter) if adapter else source


def _with_adapter(source: ModelSource, adapter: SavedAdapter) -> ModelSource:
    """Add an adapter to its base's source. The config is changed to have the adapter's vocabulary and labels."""
    config = source.config
    text_config = config.get_text_config()
    base_vocab_size = text_config.vocab_size
    text_config.vocab_size = adapter.vocab_size(base_vocab_size)
    config.num_labels = adapter.labels or config.num_labels
    return replace(
        source,
        adapter=adapter,
        processor_files=_processor_files(config, source.name, adapter.revision) or source.processor_files,
        is_resized=text_config.vocab_size != base_vocab_size,
        quantized_from=_quantized_from(adapter, config),
    )


def _quantized_from(adapter: SavedAdapter, config: Any) -> str | None:
    """Return the precision that an adapter's base had before it was quantised to 4 bits, or None if it never was."""
    precision = adapter.quantized_from()
    if precision:
        return precision
    # An adapter that an earlier release wrote does not say how its base was held, but its run does.
    run = locate_run(adapter)
    if run is None:
        return None
    return quantization.precision_of_run(Run.open(run).info, config)


def _from_object(model: Any, revision: str | None, trust_remote_code: bool) -> ModelSource:
    """Describe a model that the caller has loaded. The tokenizer is left for the caller to add."""
    config = model.config
    name = config.name_or_path
    adapter_config = lora.config_of(model)
    if adapter_config:
        lora.check_kind(adapter_config, name="model: it")  # An error then reads "model: it is a ...".

    is_resized = False
    processor_files = {}
    chat_settings = None
    if name:
        with suppress(OSError, ValueError), quietly():  # The files that it was loaded from may be gone.
            stored = AutoConfig.from_pretrained(
                name, local_files_only=True, trust_remote_code=trust_remote_code
            )
            is_resized = stored.get_text_config().vocab_size != config.get_text_config().vocab_size
            processor_files = _processor_files(config, name, revision)
            chat_settings = _read_chat_settings(name, revision)
    return ModelSource(
        name=name,
        config=config,
        tokenizer=None,
        stop_ids=frozenset(),
        loaded=model,
        base=absolute_if_folder(name),
        revision=revision,
        is_resized=is_resized,
        generation=getattr(model, "generation_config", None),
        chat_settings=chat_settings,
        processor_files=processor_files,
        trust_remote_code=trust_remote_code,
    )


def _processor_files(config: Any, name: str, revision: str | None) -> dict[str, bytes]:
    """The files of a model's image or audio processor, by name. A model for text alone has none."""
    return towers.processor_files(name, revision) if towers.has_tower(config) else {}


def _resolve_quantize(source: ModelSource, wanted: str | None) -> str | None:
    """How the model will be quantised: in 4 bits if it is stored or was trained so, and else as `wanted`."""
    stored = quantization.stored_as(source.config)
    is_stored_otherwise = stored not in (None, wanted) and not quantization.is_expanded(source.config)
    if wanted and is_stored_otherwise:
        raise InputError(f"quantize: {source.name} is already quantised, as {stored}. Remove the option.")
    quantize = wanted
    if stored == "4bit" or source.quantized_from:
        quantize = "4bit"
    if quantize:
        quantization.check_installed()
    return quantize


def _read_chat_settings(name: str, revision: str | None) -> ChatSettings | None:
    """The chat settings that reroll saved with a model, in its folder or on the Hub, or None if it has none."""
    path = compat.optional_file(name, SETTINGS_FILE, revision)
    return ChatSettings.read(Path(path)) if path else None


def _read_generation(name: str, revision: str | None) -> Any:
    """A model's `GenerationConfig`, or None if its file is missing or cannot be read."""
    with suppress(OSError, ValueError):
        path = transformers.utils.cached_file(name, "generation_config.json", revision=revision)
        if path:
            return valid_generation(json.loads(Path(path).read_bytes()))
    return None


def _open_tokenizer(requested: Any, own_location: tuple[str, str | None] | None, source: ModelSource) -> Any:
    """A copy of the tokenizer that the user passed, the one that the user named, or else the model's own."""
    if _is_processor(requested):
        tokenizer = copy.deepcopy(requested.tokenizer)
        tokenizer.chat_template = requested.chat_template or tokenizer.chat_template
        return tokenizer
    if requested is not None and not isinstance(requested, str):
        return copy.deepcopy(requested)
    location, revision = own_location or (locate(str(requested), "tokenizer"), None)

    with loading(location, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(
            location, revision=revision, trust_remote_code=source.trust_remote_code
        )
    # Where its files are missing, transformers makes an empty one.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"tokenizer: {location} has no tokenizer files. Name one with --tokenizer.")
    # An older checkpoint with a tower keeps its template with its processor.
    if not tokenizer.chat_template and "chat_template.json" in source.processor_files:
        with loading(source.name, "model"):
            tokenizer.chat_template = json.loads(source.processor_files["chat_template.json"])[
                "chat_template"
            ]
    return tokenizer


def _is_processor(tokenizer: Any) -> bool:
    """Whether the option `tokenizer` is a whole processor, as TRL's `processing_class` may be."""
    return hasattr(tokenizer, "image_processor") and hasattr(tokenizer, "tokenizer")


def _files_of_processor(processor: Any) -> dict[str, bytes]:
    """The files that a processor from Python would be saved in, by name."""
    with tempfile.TemporaryDirectory() as folder, quietly():
        processor.save_pretrained(folder)
        return towers.processor_files(folder, revision=None)


def _tokenizer_location(source: ModelSource) -> tuple[str, str | None]:
    """The name and the revision under which a model's tokenizer lies. An adapter without one has its base's."""
    if not source.name:
        raise InputError(
            "tokenizer: this model was not loaded from a folder, so it has none. Pass tokenizer=..."
        )
    if source.adapter is None:
        return source.name, source.revision
    with loading(source.name, "tokenizer"):
        config_file = compat.optional_file(source.name, "tokenizer_config.json", source.adapter.revision)
    if config_file:
        return source.name, source.adapter.revision
    return source.base, source.revision
