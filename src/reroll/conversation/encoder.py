"""Texts to token ids. Every stage goes through here, so a prompt has the same ids in all of them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from reroll.conversation.images import ImageEncoder
from reroll.conversation.probes import MARKER, USER
from reroll.conversation.settings import PLAIN_TEMPLATE, ChatSettings
from reroll.conversation.targets import reply_text
from reroll.conversation.template import ChatTemplate
from reroll.data.layouts.messages import as_role
from reroll.errors import BadRow, InputError
from reroll.images.image import Image
from reroll.images.marks import MARK, images_in
from reroll.records import Example, Text
from reroll.terminal import log
from reroll.transcripts import plain

T = TypeVar("T")
_TEXTS_AT_ONCE = 1024
# Stop tokens at most this far apart are one ending, such as end of turn, a line break, end of text.
_MAX_STOP_DISTANCE = 2


class Exchange(NamedTuple):
    """The token ids of a prompt, and of what the model should write after it."""

    prompt: list[int]
    completion: list[int]  # It ends with one stop token.


class Encoder:
    """Turns examples into token ids for one model, through its chat template where they are chats."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: frozenset[int],
        settings: ChatSettings,
        chat_data: bool,
        name: str,
        vocab_size: int | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        """`chat_data` says that the data has chats. `name` and `vocab_size` are the model's.

        Without `images`, the model reads only text, and an image is refused.
        """
        self.tokenizer = tokenizer
        self.settings = settings
        self.images = images or ImageEncoder(name)
        self.template = ChatTemplate(tokenizer, settings.template_kwargs, name, self.images)
        self.is_chat = chat_data or settings.wrap_plain_prompts
        if self.is_chat and not tokenizer.chat_template:
            log.warning(
                "%s has no chat template, so chats are written as a plain transcript. --chat-template sets another.",
                name,
            )
            tokenizer.chat_template = PLAIN_TEMPLATE
        self._vocab_size = vocab_size
        self._tokenizer_size = len(tokenizer)
        self._adds_bos = _adds_bos(tokenizer)
        # All texts share one int object for each id, which keeps a million prompts small in memory.
        self._shared_ids = list(range(self._tokenizer_size))

        end_of_turn = self._find_end_of_turn() if self.is_chat else None
        self.stop_ids = stop_ids if end_of_turn is None else stop_ids | {end_of_turn}
        self._closing_id = _closing_id(end_of_turn, tokenizer.eos_token_id, stop_ids)

    def conversation(self, prompt: Text) -> Text:
        """Return a prompt as the model gets it: wrapped as a chat and with the system prompt, if the settings ask."""
        is_plain = isinstance(prompt, str)
        if is_plain and (not prompt or not self.settings.wrap_plain_prompts):
            return prompt
        chat = as_role(prompt, "user")
        system_prompt = self.settings.system_prompt
        if system_prompt and chat[0]["role"] != "system":
            return as_role(system_prompt, "system") + chat
        return chat

    def prompts(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return the ids of each example's prompt, ready to sample from."""
        prompt_ids = self._encode_with_images(examples, _for_each(self._render_prompt, examples))
        self._check_model_has_tokens(prompt_ids, examples)
        return prompt_ids

    def exchanges(self, examples: Sequence[Example]) -> list[Exchange]:
        """Tokenise each example as a prompt and a target completion, which ends with exactly one stop token."""
        if self._closing_id is None:
            raise InputError(
                "tokenizer: it has no end-of-text token, so no completion could end. Give it an eos_token."
            )
        prompts = _for_each(self._render_prompt, examples)
        replies = _for_each(self._render_reply, examples, prompts)
        # A reply is tokenised after its prompt, since alone it might begin with other tokens.
        wholes = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        all_whole_ids = self._encode_with_images(examples, wholes)
        all_prompt_ids = self._encode_with_images(examples, prompts)

        exchanges = []
        for example, reply, prompt_ids, whole_ids in zip(
            examples, replies, all_prompt_ids, all_whole_ids, strict=True
        ):
            reply_ids = self._reply_ids(reply, prompt_ids, whole_ids)
            end = self._end_of_reply(reply_ids, example)
            completion = [*reply_ids, self._closing_id] if end is None else reply_ids[:end]
            exchanges.append(Exchange(prompt_ids, completion))
        self._check_model_has_tokens([prompt + completion for prompt, completion in exchanges], examples)
        return exchanges

    def wholes(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return the ids of each example's prompt and completion as one text, the way a reward model reads them."""
        texts = _for_each(self._render_whole, examples)
        whole_ids = self._encode(texts, add_special_tokens=True)
        self._check_model_has_tokens(whole_ids, examples)
        return whole_ids

    def save(self, folder: Path) -> None:
        """Write the tokenizer and the chat settings in a model's folder."""
        self.tokenizer.save_pretrained(folder)
        self.settings.save(folder)

    def _conversation_of(self, example: Example) -> Text:
        """Return an example's prompt as the model gets it. The marks in a plain one become its images."""
        chat = self.conversation(example.prompt)
        if not example.images or not isinstance(example.prompt, str):
            return chat
        if isinstance(chat, str):
            return chat.replace(MARK, self.template.image_text)
        return [*chat[:-1], chat[-1] | {"images": list(example.images)}]

    def _render_prompt(self, example: Example) -> str:
        """Return an example's prompt as the text to sample from."""
        chat = self._conversation_of(example)
        if isinstance(chat, str):
            return chat
        return self.template.prompt(chat, example.template_kwargs)

    def _render_whole(self, example: Example) -> str:
        """Return an example's prompt and completion as one finished text."""
        chat = self._conversation_of(example)
        completion = example.completion or ""
        if isinstance(chat, str):
            return chat + plain(completion)
        reply = as_role(completion, "assistant")
        if chat[-1]["role"] == "assistant":
            # The prompt begins the assistant's turn, and the completion finishes that same turn.
            finished_turn = reply[0] | {"content": chat[-1]["content"] + reply[0]["content"]}
            messages = [*chat[:-1], finished_turn, *reply[1:]]
        else:
            messages = chat + reply
        return self.template.render(messages, example.template_kwargs)

    def _render_reply(self, example: Example, prompt: str) -> str:
        """Return the example's completion as the text to train on after `prompt`, which is its rendered prompt."""
        chat = self._conversation_of(example)
        completion = example.completion or ""
        if isinstance(chat, str) or chat[-1]["role"] == "assistant":
            # The completion goes on with text that has begun, so there is no new turn to open.
            whole = self._render_whole(example)
            return whole.removeprefix(prompt) if whole.startswith(prompt) else plain(completion)
        turns = as_role(completion, "assistant")
        return reply_text(self.template, chat, prompt, turns, example.template_kwargs)

    def _reply_ids(self, reply: str, prompt_ids: list[int], whole_ids: list[int]) -> list[int]:
        """Return the ids of a reply, given the ids of its prompt and those of the two texts together."""
        prompt_length = len(prompt_ids)
        if whole_ids[:prompt_length] == prompt_ids:
            return whole_ids[prompt_length:]
        # One token spans the end of the prompt. The prompt must keep the ids that it has in sampling.
        (reply_ids,) = self._tokenize([reply])
        return reply_ids

    def _end_of_reply(self, reply_ids: list[int], example: Example) -> int | None:
        """Return the index just past the stop token that ends a reply, or None if it has no such token.

        A template may write more after that token, which is not trained. In plain text, it has to be the last token.
        """
        stops = [index for index, token in enumerate(reply_ids) if token in self.stop_ids]
        if not stops:
            return None
        ends_with_stop = stops[-1] == len(reply_ids) - 1
        if not ends_with_stop and isinstance(self.conversation(example.prompt), str):
            return None
        # Of several stop tokens that end the reply together, the model stops at the first.
        while len(stops) > 1 and stops[-1] - stops[-2] <= _MAX_STOP_DISTANCE:
            stops.pop()
        return stops[-1] + 1

    def _check_model_has_tokens(self, all_ids: list[list[int]], examples: Sequence[Example]) -> None:
        """Raise an `InputError` if an example's ids have a token for which the model has no embedding."""
        if not self._vocab_size or self._vocab_size >= self._tokenizer_size:
            return
        for ids, example in zip(all_ids, examples, strict=True):
            token = max(ids, default=0)
            if token >= self._vocab_size:
                raise InputError(
                    f"{example.where}: the token {self.tokenizer.convert_ids_to_tokens(token)} is number {token}, "
                    f"and {self.template.name} has {self._vocab_size} embeddings. Use the model's own tokenizer, "
                    "or save the model again after resize_token_embeddings(len(tokenizer))."
                )

    def _encode_with_images(self, examples: Sequence[Example], texts: list[str]) -> list[list[int]]:
        """Return the ids of a rendered text for each example, with all the tokens of its prompt's images."""
        if not self.images.sees_images:
            return self._encode(texts)

        def expand(example: Example, text: str) -> str:
            return self.images.expanded(text, _prompt_images(example))

        def add_images(example: Example, ids: list[int]) -> list[int]:
            return self.images.with_images(ids, _prompt_images(example))

        return _for_each(add_images, examples, self._encode(_for_each(expand, examples, texts)))

    def _encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """Return the ids of texts that begin a sequence, with one BOS token first if the tokenizer uses one."""
        return [self.with_one_bos(ids) for ids in self._tokenize(texts, add_special_tokens)]

    def _tokenize(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """Return the ids that the tokenizer gives each text."""
        all_ids = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = self.tokenizer(
                texts[start : start + _TEXTS_AT_ONCE],
                add_special_tokens=add_special_tokens,
                return_attention_mask=False,
                verbose=False,
            )
            all_ids += [self._with_shared_ints(ids) for ids in batch["input_ids"]]
        return all_ids

    def _with_shared_ints(self, ids: list[int]) -> list[int]:
        """Return the same ids, as the int objects that all texts share, to save memory."""
        shared = self._shared_ids
        return [shared[token] if token < len(shared) else token for token in ids]

    def with_one_bos(self, ids: list[int]) -> list[int]:
        """Return ids that begin with exactly one BOS token, if the tokenizer adds one. A template may write it too."""
        if not self._adds_bos:
            return ids
        bos = self.tokenizer.bos_token_id
        while ids and ids[0] == bos:
            ids = ids[1:]
        return [bos, *ids]

    def _find_end_of_turn(self) -> int | None:
        """Return the special token with which the template closes an assistant turn, or None if it has none."""
        probe = Example(prompt=[USER], columns={}, where=self.template.name, completion=MARKER)
        # Render a made-up chat whose reply is `MARKER`, and look at the first token after that.
        (text,) = _for_each(self._render_whole, [probe])
        _, _, after_reply = text.rpartition(MARKER)
        (ids,) = self._tokenize([after_reply.lstrip()])
        special_ids = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        if ids and ids[0] in special_ids:
            return ids[0]
        return None


def _prompt_images(example: Example) -> list[Image]:
    """Return the images of an example's prompt, in order."""
    return list(example.images) if isinstance(example.prompt, str) else images_in(example.prompt)


def _adds_bos(tokenizer: Any) -> bool:
    """Whether a tokenizer puts a BOS token before a text when it is left to add its special tokens."""
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a")["input_ids"][:1] == [bos]


def _closing_id(end_of_turn: int | None, end_of_text: int | None, stop_ids: frozenset[int]) -> int | None:
    """Return the token that is added to a reply which has no stop token, or None if the model has none at all."""
    if end_of_turn is not None:
        return end_of_turn
    if end_of_text is not None:
        return end_of_text
    return min(stop_ids, default=None)


def _for_each(work: Callable[..., T], examples: Sequence[Example], *more: Sequence[Any]) -> list[T]:
    """Call `work` on each example, and on its item in each of `more`. A `BadRow` is given its file and line."""
    results = []
    for example, *arguments in zip(examples, *more, strict=True):
        try:
            results.append(work(example, *arguments))
        except BadRow as problem:
            raise InputError(f"{example.where}: {problem}.") from None
    return results
