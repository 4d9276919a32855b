"""`reroll chat`: replies in the terminal, as they are drawn."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from reroll import seeds
from reroll.configs import model_config
from reroll.data.layouts.images import with_images_placed
from reroll.data.layouts.layout import Parts
from reroll.data.layouts.messages import as_role
from reroll.errors import BadRow, InputError
from reroll.images.image import Image
from reroll.images.values import as_image
from reroll.models.config import ModelConfig
from reroll.models.loading.source import ModelSource, open_source
from reroll.models.setup import ModelSetup
from reroll.options.rollouts import SamplingOptions
from reroll.options.runs import ChatOptions
from reroll.records import Example, Message, Prompt
from reroll.sampling.builtin import BuiltinSampler
from reroll.sampling.interface import Request, SamplingParams
from reroll.terminal import log, printable


class _Speaker:
    """One model in the conversation. A chat model remembers earlier turns, and a plain one continues each line."""

    def __init__(self, setup: ModelSetup, options: ChatOptions, images: list[Image]) -> None:
        self._setup = setup
        self._images = images
        self._seed = options.seed
        self.history: list[Message] = []
        params = options.pick(SamplingParams, max_new_tokens=setup.max_new_tokens)
        # The sampler plans its memory for the prompts to come. None is known yet, so one token stands in.
        placeholder = Prompt(Example(prompt="", columns={}, where=""), ids=[0])
        self._sampler = BuiltinSampler.load(setup, params, prompts=[placeholder], samples=1)

    def reply(self, message: str, exchange_index: int, show: Callable[[str], None]) -> str:
        """Sample a reply to the user's message, and remember both. `show` gets the whole text so far as it grows."""
        chat = [*self.history, {"role": "user", "content": message}]
        encoder = self._setup.encoder
        prompt = chat if encoder.is_chat else message
        if self._images and not (self.history and encoder.is_chat):
            prompt = _with_images(prompt, self._images)
        (prompt_ids,) = encoder.prompts(
            [Example(prompt, columns={}, where="chat", images=tuple(self._images))]
        )
        request = Request(
            prompt_ids,
            count=1,
            seed=seeds.derive(self._seed, "chat", exchange_index),
            limit=self._room_after(prompt_ids),
        )
        text = self._sampler.stream(request, show).text
        self.history = [*as_role(prompt, "user"), {"role": "assistant", "content": text}]
        return text

    def _room_after(self, prompt_ids: list[int]) -> int | None:
        """Return how many tokens fit in the model's context after a prompt, or None if the context has no limit."""
        context = self._setup.source.context
        length = len(prompt_ids)
        if length == 0 or (context and length >= context):
            raise InputError(
                f"That is {length} tokens, and the model reads 1 to {context}. An empty line starts anew."
            )
        return context - length if context else None


def chat(options: ChatOptions, baseline: dict[str, str] | None, is_chat: bool | None) -> dict[str, Any]:
    """Answer each of `options.message`, or else each typed line, and return the exchanges. A blank one starts anew.

    With a `baseline`, the model from which a run started answers too. It has that run's `model`, with any `revision`
    and `quantize` that it was loaded with. `is_chat` says whether a run was trained on chats, and is None for a model
    that comes from no run.
    """
    source = open_source(
        options.model,
        options.tokenizer,
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
    )
    options = _with_saved_sampling(options, source)
    is_chat = _uses_chat_template(options, source, trained_on_chats=is_chat)
    setups = _open_models(options, baseline, is_chat)
    images = _read_images(options.image, setups["model"])
    speakers = {
        name: _Speaker(setup.expecting_images(bool(images)), options, images)
        for name, setup in setups.items()
    }
    messages = options.message or _typed_lines()
    exchanges: list[dict[str, str]] = []
    for message in messages:
        if not message.strip():
            for speaker in speakers.values():
                speaker.history = []
            continue
        try:
            replies = _answer(speakers, message, exchange_index=len(exchanges))
        except InputError as error:
            if options.message:
                raise
            # A person at the keyboard can try another line.
            log.warning("%s", error)
        else:
            exchanges.append({"user": message, **replies})
    return {"exchanges": exchanges}


def _read_images(paths: list[str], setup: ModelSetup) -> list[Image]:
    """Check the files of the option `image`, and that the model can see them."""
    if paths and not setup.encoder.images.sees_images:
        raise InputError(
            f"image: {setup.source.name} has no vision tower with a processor. Remove the option."
        )
    try:
        return [as_image(path) for path in paths]
    except BadRow as problem:
        raise InputError(f"image: {problem}.") from None


def _with_images(prompt: str | list[Message], images: list[Image]) -> str | list[Message]:
    """Put images where a chat's first message has marks for them, or else before its text."""
    try:
        parts, _ = with_images_placed(Parts(prompt), images)
    except BadRow as problem:
        raise InputError(f"image: {problem}.") from None
    return parts.prompt


def _with_saved_sampling(options: ChatOptions, source: ModelSource) -> ChatOptions:
    """Fill the sampling options that the user left out with those that an export was trained with."""
    if source.chat_settings is None:
        return options
    # A file from the Hub may set only how text is sampled, and never an option such as `trust_remote_code`.
    names = SamplingOptions.model_fields
    saved = {name: value for name, value in source.chat_settings.sampling.items() if name in names}
    given = {name: getattr(options, name) for name in options.model_fields_set}
    return ChatOptions.resolve(None, saved | given)


def _open_models(
    options: ChatOptions, baseline: dict[str, str] | None, is_chat: bool
) -> dict[str, ModelSetup]:
    """Open the model under the name "model", and any baseline under the name "start"."""
    config = model_config(options)
    config = replace(config, chat=replace(config.chat, chat=is_chat))
    setups = {"model": ModelSetup.open(options.model, config, is_chat)}
    if baseline:
        setups["start"] = _open_baseline(baseline, setups["model"], config, is_chat)
    return setups


def _uses_chat_template(options: ChatOptions, source: ModelSource, trained_on_chats: bool | None) -> bool:
    """Whether lines are sent as a chat: as `--chat` says, else as the run was trained, else if there is a template."""
    if options.chat is not None:
        return options.chat
    if trained_on_chats is not None:
        return trained_on_chats
    return bool(source.tokenizer.chat_template)


def _open_baseline(
    baseline: dict[str, str], trained: ModelSetup, config: ModelConfig, is_chat: bool
) -> ModelSetup:
    """Open the model from which a run started, so that it gets the very prompts and stop tokens of the trained one."""
    config = replace(
        config,
        tokenizer=trained.source.tokenizer,
        revision=baseline.get("revision", config.revision),
        quantize=baseline.get("quantize", config.quantize),
    )
    start = ModelSetup.open(baseline["model"], config, is_chat)
    source = replace(
        start.source, stop_ids=trained.source.stop_ids, processor_files=trained.source.processor_files
    )
    return replace(start, encoder=trained.encoder, source=source)


def _typed_lines() -> Iterator[str]:
    """Yield the lines of standard input until it ends. At a terminal, each is asked for with `> `."""
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


def _answer(speakers: dict[str, _Speaker], message: str, exchange_index: int) -> dict[str, str]:
    """Have each model reply to a message, show the replies as they are drawn, and return them by the model's name."""
    console = Console()
    replies = dict.fromkeys(speakers, "")
    has_several_models = len(speakers) > 1
    if has_several_models and console.is_terminal:
        with Live(console=console, vertical_overflow="visible") as live:
            for name, speaker in speakers.items():
                speaker.reply(message, exchange_index, show=partial(_show_side_by_side, live, replies, name))
        return replies
    for name, speaker in speakers.items():
        if has_several_models:
            print(f"{name}: ", end="")
        speaker.reply(message, exchange_index, show=partial(_print_new_text, replies, name))
        print()
    return replies


def _show_side_by_side(live: Live, replies: dict[str, str], name: str, text: str) -> None:
    """Store one model's reply so far in `replies`, and draw all the replies again, each in a column."""
    replies[name] = text
    table = Table(expand=True)
    for model_name in replies:
        table.add_column(model_name, ratio=1, overflow="fold")
    cells = [Text(printable(reply)) for reply in replies.values()]
    table.add_row(*cells)
    live.update(table)


def _print_new_text(replies: dict[str, str], name: str, text: str) -> None:
    """Print what a model's reply has gained since the last call, and store the reply so far in `replies`."""
    printed_length = len(replies[name])
    print(printable(text[printed_length:]), end="", flush=True)
    replies[name] = text
