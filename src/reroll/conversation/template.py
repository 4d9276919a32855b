"""A tokenizer's chat template, held to what it is given: nothing that it would leave out goes unsaid."""

import inspect
from functools import cached_property
from typing import Any

from reroll.conversation.dialects import Dialect
from reroll.conversation.images import ImageEncoder
from reroll.conversation.probes import MARKER
from reroll.data.layouts.messages import SYSTEM_TOOL_KEYS
from reroll.errors import BadRow, excerpt, first_line
from reroll.records import Message
from reroll.terminal import log

Kwargs = dict[str, Any] | None

_REMEDY = "Pass a --chat-template that writes them, such as `plain`"


class ChatTemplate:
    """Renders chats as text for one model. `kwargs` are the run's template arguments, and `name` is the model's."""

    def __init__(self, tokenizer: Any, kwargs: dict[str, Any], name: str, images: ImageEncoder) -> None:
        self._tokenizer = tokenizer
        self.kwargs = kwargs
        self.name = name
        self._dialect = Dialect(self._probe, images)
        # These roles, and other parts of a chat, need no further check that the template writes them.
        self._checked = {"user", "assistant"}
        self._notices_logged: set[str] = set()

    def render(self, chat: list[Message], kwargs: Kwargs = None, **flags: bool) -> str:
        """Return a chat as text. Raise a `BadRow` if the template fails on it, or leaves out a part of it.

        `kwargs` are a row's own template arguments, and win over the run's. `flags` go to `apply_chat_template`.
        """
        if kwargs:
            reserved = kwargs.keys() & self._reserved_arguments
            if reserved:
                raise BadRow(
                    f"chat_template_kwargs sets {min(reserved)}, which is not a row's to set. Remove it"
                )
        text = self._apply(chat, kwargs, flags)
        self._check_messages_are_written(chat, kwargs, flags, text)
        self._check_tools_are_written(chat, kwargs, flags, text)
        return text

    def prompt(self, chat: list[Message], kwargs: Kwargs = None) -> str:
        """Render a chat to sample from. A final assistant message is continued, and otherwise a new one is opened."""
        is_begun = chat[-1]["role"] == "assistant"
        return self.render(chat, kwargs, add_generation_prompt=not is_begun, continue_final_message=is_begun)

    @property
    def image_text(self) -> str:
        """What stands for an image in a text that does not go through the template."""
        return self._dialect.image_text

    def notice(self, message: str) -> None:
        """Log a warning about the template, but only the first time that any row gives rise to it."""
        if message not in self._notices_logged:
            self._notices_logged.add(message)
            log.warning("%s's chat template %s", self.name, message)

    @cached_property
    def _reserved_arguments(self) -> set[str]:
        """The arguments of `apply_chat_template` that a row of data may not set.

        With `chat_template`, for example, a data file could make us run a template of its own.
        """
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return set(parameters) - {"tools", "documents"}

    def _probe(self, chat: list[Message], **arguments: Any) -> str:
        """Render a made-up chat exactly as it is given, or return "" if the template fails on it."""
        arguments = self.kwargs | arguments
        try:
            return str(self._tokenizer.apply_chat_template(chat, tokenize=False, **arguments))
        except Exception:
            return ""

    def _apply(self, chat: list[Message], kwargs: Kwargs, flags: dict[str, bool]) -> str:
        """Adapt a chat to the fields that this template expects, and render it. Any failure becomes a `BadRow`."""
        arguments = self.kwargs | (kwargs or {}) | flags
        messages, arguments = self._dialect.translated(chat, arguments)
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except Exception as error:
            raise BadRow(
                f"the chat template fails on {excerpt(chat, 200)}: {first_line(error)}. "
                "Mend that chat, or pass another --chat-template"
            ) from None

    def _check_messages_are_written(
        self, chat: list[Message], kwargs: Kwargs, flags: dict[str, bool], text: str
    ) -> None:
        """Raise a `BadRow` if `text`, the rendered chat, leaves out a role or a kind of call that the chat has.

        A part is written if a change to it changes the text. Each kind of part is checked only until it passes once.
        """

        def check(part: str, index: int, changes: dict[str, Any], problem: str) -> None:
            changed_chat = list(chat)
            changed_chat[index] = chat[index] | changes
            if self._apply(changed_chat, kwargs, flags) == text:
                raise BadRow(f"{self.name}'s chat template leaves out {problem}")
            self._checked.add(part)

        for index, message in enumerate(chat):
            role = message["role"]
            if role not in self._checked:
                changes = {"content": message["content"] + MARKER}
                check(role, index, changes, problem=f"turns of the role {role}. {_REMEDY}")
            if "tool_calls" in message and "tool_calls" not in self._checked:
                changes = {"tool_calls": [_renamed(call, MARKER) for call in message["tool_calls"]]}
                check("tool_calls", index, changes, problem=f"tool calls. {_REMEDY}")
            if "function_calls" in message and "function_calls" not in self._checked:
                changes = {"function_calls": MARKER}
                check("function_calls", index, changes, problem="function_calls. Write them as tool_calls")

    def _check_tools_are_written(
        self, chat: list[Message], kwargs: Kwargs, flags: dict[str, bool], text: str
    ) -> None:
        """For the first chat that describes tools, warn if its rendered `text` would be the same without them."""
        kwargs = kwargs or {}
        if "tools" in self._checked or not _describes_tools(chat, kwargs):
            return
        self._checked.add("tools")
        chat_without_tools = [_without_tools(message) for message in chat]
        if self._apply(chat_without_tools, kwargs | {"tools": None}, flags) == text:
            self.notice(f"leaves out the descriptions of the tools, so the model never sees them. {_REMEDY}.")


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a copy of a tool call that calls a function of another name."""
    return call | {"function": call["function"] | {"name": name}}


def _describes_tools(chat: list[Message], kwargs: dict[str, Any]) -> bool:
    """Whether a row has tools, among its template arguments or on its chat's first message."""
    if "tools" in kwargs:
        return True
    return bool(chat) and any(key in chat[0] for key in SYSTEM_TOOL_KEYS)


def _without_tools(message: Message) -> Message:
    """Return a copy of a message without the fields in which it may describe tools."""
    return {key: value for key, value in message.items() if key not in SYSTEM_TOOL_KEYS}
