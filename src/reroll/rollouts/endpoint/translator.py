"""Between an agent's messages and the model's tokens, in both directions."""

import json
import re
from functools import cached_property
from typing import Any

from reroll.conversation.calls.parser import ToolParser
from reroll.conversation.encoder import Encoder
from reroll.conversation.observations import MOST_CHARACTERS_A_TOKEN, Observations
from reroll.conversation.probes import MARKER, USER, call_id
from reroll.conversation.quoting import Quoting
from reroll.conversation.reasoning import split_reasoning
from reroll.errors import BadRow, InputError
from reroll.images.marks import followed_by, images_in
from reroll.records import Completion, Message
from reroll.rollouts.endpoint.calls import ChatRequest, Refusal
from reroll.rollouts.endpoint.history import ServedTurn

TOO_LONG = "context_length_exceeded"
_KEPT_OPENINGS = 64  # The episodes of a group usually open with the same request.
_SYSTEM_ROLES = ("system", "developer")


class Translator:
    def __init__(self, encoder: Encoder, longest_prompt: int) -> None:
        self._encoder = encoder
        self._longest_prompt = longest_prompt
        self._quoting = Quoting(encoder.tokenizer)
        self._observations = Observations(encoder, longest_prompt)
        self._parser: ToolParser | None = None  # It is made for the first request that has tools.
        self._openings: dict[str, list[int]] = {}  # by the request's JSON, with the latest last

    def context(self, request: ChatRequest, parent: ServedTurn | None) -> list[int]:
        """Return the prompt tokens for a request, or raise a `Refusal` if it is too long or cannot be rendered.

        If the request continues the earlier turn `parent`, that turn's exact tokens are kept, and only the new
        messages are tokenised.
        """
        as_json = json.dumps([request.messages, request.template_kwargs], ensure_ascii=False, default=repr)
        # A request with this many characters cannot fit, so it is refused without the cost of tokenising it.
        if len(as_json) > self._longest_prompt * MOST_CHARACTERS_A_TOKEN:
            raise _too_long()
        self._check_tools(request)
        try:
            ids = self._continued(request, parent) if parent else self._opening(request, as_json)
        except (BadRow, InputError) as problem:
            raise Refusal(f"The model cannot read this conversation: {problem}.") from None
        if len(ids) > self._longest_prompt:
            raise _too_long()
        return ids

    def message(self, request: ChatRequest, context: list[int], turn: Completion) -> tuple[Message, bool]:
        """Parse a sampled completion into an assistant message, and say whether it has a malformed tool call.

        `context` is its prompt's tokens. A completion that is truncated or malformed comes back as plain text.
        """
        has_broken_call = False
        message = None
        if request.may_call_tools and self._parser and not turn.truncated:
            parsed = self._parser.parse(context, turn.ids, turn.text, request.template_kwargs["tools"])
            has_broken_call = parsed.error is not None
            message = None if has_broken_call else parsed.message
        if message is None:
            message = self._plain_message(context, turn.text)

        # OpenAI's APIs leave a stop text out of the reply.
        for stop in request.stop:
            message["content"] = message["content"].partition(stop)[0]
        return message, has_broken_call

    def _plain_message(self, context: list[int], text: str) -> Message:
        """Turn a completion without tool calls into an assistant message, with any reasoning in its own field."""
        reasoning, content = split_reasoning(self._encoder.tokenizer, context, text)
        message = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        return message

    def _check_tools(self, request: ChatRequest) -> None:
        """Make the tool-call parser at the first request with tools, or refuse it if the model cannot call tools."""
        if "tools" in request.template_kwargs and self._parser is None:
            try:
                self._parser = ToolParser(self._encoder, request.template_kwargs["tools"])
            except InputError as error:
                raise Refusal(str(error)) from None

    def _continued(self, request: ChatRequest, parent: ServedTurn) -> list[int]:
        """Return the prompt for a request that continues `parent`: that turn's tokens, then the new messages'."""
        added = _with_calls_numbered(request.messages)[len(parent.conversation) :]
        added = self._with_late_system_messages_fitted(added)
        tokens = parent.tokens
        # The last token tells whether the model closed its turn, or the template's closing tokens must be added.
        last_token = tokens[-1]
        return tokens + self._observations.ids(added, last_token, request.template_kwargs)

    def _opening(self, request: ChatRequest, as_json: str) -> list[int]:
        """Return the tokens of a request that continues no turn. Those of the latest such requests are kept."""
        ids = self._openings.pop(as_json, None) or self._encode_whole(request)
        self._openings[as_json] = ids
        if len(self._openings) > _KEPT_OPENINGS:
            del self._openings[next(iter(self._openings))]
        return ids

    def _encode_whole(self, request: ChatRequest) -> list[int]:
        """Render a whole conversation by the chat template, and return its tokens."""
        # Special tokens that a message spells are hidden from the template, and encoded as plain text below.
        quoting = self._quoting
        template_kwargs = quoting.hide(request.template_kwargs)
        messages = [
            quoting.hide(message) | {"content": quoting.hidden_content(message)}
            for message in request.messages
        ]
        messages = _with_calls_numbered(messages)
        messages = _with_one_system_message(messages)
        messages = messages[:1] + self._with_late_system_messages_fitted(messages[1:])
        chat: Any = self._encoder.conversation(messages)
        text = self._encoder.template.prompt(chat, template_kwargs)
        images = images_in(chat)
        ids = quoting.encode(self._encoder.images.expanded(text, images))
        return self._encoder.with_one_bos(self._encoder.images.with_images(ids, images))

    def _with_late_system_messages_fitted(self, messages: list[Message]) -> list[Message]:
        """Turn system messages into user messages, if the template takes one only at the start of a chat.

        Such a message joins any user message just before it, since some templates want the roles to alternate.
        """
        fitted: list[Message] = []
        for message in messages:
            if message["role"] not in _SYSTEM_ROLES or self._takes_late_system_messages:
                fitted.append(message)
            elif fitted and fitted[-1]["role"] == "user":
                fitted[-1] = _followed_by(fitted[-1], message)
            else:
                fitted.append(message | {"role": "user"})
        return fitted

    @cached_property
    def _takes_late_system_messages(self) -> bool:
        """Whether the template writes a system message where it stands, even in the middle of a chat."""
        # Render a made-up chat, and look for the system message's text after the assistant's.
        system_marker = MARKER[::-1]
        reply = {"role": "assistant", "content": MARKER}
        late_system_message = {"role": "system", "content": system_marker}
        try:
            text = self._encoder.template.prompt([USER, reply, late_system_message])
        except BadRow:
            return False
        _, _, after_reply = text.partition(MARKER)
        return system_marker in after_reply


def _too_long() -> Refusal:
    message = (
        "This conversation is longer than the model's maximum context length, which is max_prompt_tokens. "
        "Shorten it, or raise that option."
    )
    return Refusal(message, TOO_LONG)


def _followed_by(message: Message, other: Message) -> Message:
    """Return a message with another's text added as a paragraph."""
    return followed_by(message, other, "\n\n")


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join the system messages that open a chat, since many templates write only the first."""
    messages = list(messages)
    while len(messages) > 1 and all(message["role"] in _SYSTEM_ROLES for message in messages[:2]):
        messages[:2] = [_followed_by(messages[0], messages[1])]
    return messages


def _with_calls_numbered(messages: list[Message]) -> list[Message]:
    """Renumber a chat's tool calls with ids that every template accepts, and update the tools' replies to match.

    Each reply also gets its tool's name. One that is not a plain word becomes `unknown`, since a template may write
    the name as a role.
    """
    calls: dict[str | None, dict[str, Any]] = {}  # by the client's id
    count = 0
    numbered = []
    for message in messages:
        if "tool_calls" in message:
            renamed = [
                call | {"id": call_id(count + index)} for index, call in enumerate(message["tool_calls"])
            ]
            count += len(renamed)
            calls |= {old["id"]: new for old, new in zip(message["tool_calls"], renamed, strict=True)}
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool":
            # A reply to a call that is not in the chat keeps its own name, and gets an id that no earlier call has.
            unknown_call = {"id": call_id(count), "function": {"name": message.get("name") or ""}}
            call = calls.get(message["tool_call_id"], unknown_call)
            name = call["function"]["name"]
            is_plain = re.fullmatch(r"[\w.-]{1,64}", name)
            message = message | {"tool_call_id": call["id"], "name": name if is_plain else "unknown"}
        numbered.append(message)
    return numbered
