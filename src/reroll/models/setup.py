"""A model's tokenizer, chat settings and length limits, worked out before its weights load."""

from dataclasses import dataclass, replace
from typing import Any

from reroll.conversation.encoder import Encoder
from reroll.conversation.images import ImageEncoder
from reroll.conversation.lengths import Limits
from reroll.conversation.settings import ChatSettings, read_template
from reroll.conversation.tokenised import Tokeniser
from reroll.data.examples import Data
from reroll.errors import InputError
from reroll.models.config import ModelConfig
from reroll.models.devices import Placement
from reroll.models.loading.source import ModelSource, open_source
from reroll.models.vision.processor import Processor, with_tiles_within
from reroll.records import Prompt
from reroll.terminal import log

DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class ModelSetup:
    """All that is needed to turn data into one model's tokens, and to load that model later."""

    config: ModelConfig
    source: ModelSource
    encoder: Encoder
    placement: Placement

    @classmethod
    def open(
        cls,
        model: Any,
        config: ModelConfig,
        chat_data: bool | None,
        option: str = "model",
        causal: bool = True,
    ) -> "ModelSetup":
        """Read a model's config and tokenizer, and settle its device and its chat settings. Errors name `option`.

        `chat_data` says whether the prompts are chats. It is None where they are not known yet.
        """
        chat = config.chat
        template = read_template(chat.chat_template) if chat.chat_template else None
        placement = Placement.choose(config.device)
        source = open_source(
            model,
            tokenizer=config.tokenizer,
            option=option,
            revision=config.revision,
            trust_remote_code=config.device.trust_remote_code,
            quantize=config.quantize,
        )
        if causal:
            source.require_causal(option)
        if template:
            source.tokenizer.chat_template = template
        if not causal:  # A reward model reads only text.
            source = replace(source, placeholder_id=None)
        if config.max_pixels:
            source = replace(
                source, processor_files=with_tiles_within(source.processor_files, config.max_pixels)
            )

        saved = source.chat_settings or ChatSettings()
        encoder = make_encoder(source, config, saved.overridden_by(chat), chat_data=bool(chat_data))
        setup = cls(config, replace(source, stop_ids=encoder.stop_ids), encoder, placement)
        if chat_data is not None:
            setup.note_unused_template()
        return setup

    def note_unused_template(self) -> None:
        """Warn if the model has a chat template that is not applied, unless an option or a saved setting says so."""
        is_chosen = self.config.chat.chat is not None or self.source.chat_settings is not None
        if self.source.tokenizer.chat_template and not self.encoder.is_chat and not is_chosen:
            log.warning(
                "%s has a chat template, but the prompts are plain text and go in as they are. --chat applies it.",
                self.source.name,
            )

    def for_chats(self) -> "ModelSetup":
        """The same setup for prompts that are chats, where the end of a turn stops the model too."""
        encoder = make_encoder(self.source, self.config, self.encoder.settings, chat_data=True)
        return replace(self, source=replace(self.source, stop_ids=encoder.stop_ids), encoder=encoder)

    def expecting_images(self, has_images: bool) -> "ModelSetup":
        """The same setup, which knows before the weights load whether the data has images."""
        return replace(self, source=replace(self.source, expects_images=has_images))

    @property
    def max_new_tokens(self) -> int:
        """The most tokens in a completion: the option, or a default that takes at most half of the context."""
        context = self.source.context
        default = DEFAULT_NEW_TOKENS if context is None else min(DEFAULT_NEW_TOKENS, context // 2)
        new_tokens = self.config.max_new_tokens or default
        if context is not None and new_tokens >= context:
            raise InputError(
                f"max_new_tokens: {new_tokens} leaves no room for a prompt in {self.source.name}'s "
                f"{context} tokens. Lower it."
            )
        return new_tokens

    @property
    def max_prompt_tokens(self) -> int | None:
        """The most tokens in a prompt that is to be sampled from, or None if nothing limits them."""
        return self._prompt_limit(total=self.source.context, reserved=self.max_new_tokens)

    def prompts(self, data: Data) -> list[Prompt]:
        """Tokenise the data's prompts, leaving room in the context for a completion to each."""
        return self._tokeniser(data, total=self.source.context, reserved=self.max_new_tokens).prompts()

    def tokeniser(self, data: Data, max_length: int | None) -> Tokeniser:
        """A tokeniser for data that has its completions, whose texts may have up to `max_length` tokens."""
        context = self.source.context
        if max_length and context and max_length > context:
            raise InputError(f"max_length: {self.source.name} reads at most {context} tokens. Lower it.")
        return self._tokeniser(data, total=max_length or context, reserved=1)

    def _tokeniser(self, data: Data, total: int | None, reserved: int) -> Tokeniser:
        """A tokeniser for texts of up to `total` tokens, of which a prompt must leave `reserved` free."""
        prompt_tokens = self._prompt_limit(total, reserved)
        return Tokeniser(data, self.encoder, Limits(prompt_tokens, total, self.config.overlong))

    def _prompt_limit(self, total: int | None, reserved: int) -> int | None:
        """Return the lower of the option `max_prompt_tokens` and `total - reserved`, or None if neither is set."""
        prompt_limits = []
        if self.config.max_prompt_tokens:
            prompt_limits.append(self.config.max_prompt_tokens)
        if total is not None:
            prompt_limits.append(total - reserved)
        return min(prompt_limits, default=None)


def make_encoder(
    source: ModelSource, config: ModelConfig, settings: ChatSettings, chat_data: bool
) -> Encoder:
    """The encoder that turns prompts into a model's tokens. `chat_data` says whether the prompts are chats."""
    processor = None if source.placeholder_id is None else Processor(source)
    images = ImageEncoder(source.name, processor, config.max_pixels)
    return Encoder(
        source.tokenizer, source.stop_ids, settings, chat_data, source.name, source.vocab_size, images
    )
