"""Chat templates differ in where they take tools, reasoning and calls. A chat is put as its template expects it."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from reroll.conversation.images import ImageEncoder
from reroll.conversation.probes import MARKER, USER, call_id, calling_turn
from reroll.data.layouts.messages import REASONING_KEYS, SYSTEM_TOOL_KEYS
from reroll.data.layouts.tools import as_tools
from reroll.images.marks import in_parts, texts_of, without_images
from reroll.records import Message

_TAGGED = re.compile(r"<(?P<tag>\w+)>\n?(?P<reply>.*?)\n?</(?P=tag)>\s*", re.DOTALL)
_PROBE_TOOL = {"name": MARKER, "description": "b", "parameters": {"type": "object", "properties": {}}}


class Dialect:
    """What one chat template expects. Each fact is found by a probe, the first time that it is needed."""

    def __init__(self, probe: Callable[..., str], images: ImageEncoder) -> None:
        """`probe` renders a chat with some template arguments, and gives "" where the template fails on it."""
        self._probe = probe
        self._images = images
        self._takes_image_parts: dict[str, bool] = {}  # by role

    def translated(
        self, chat: list[Message], arguments: dict[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        """Return the chat and the template's other arguments, with each part where the template looks for it."""
        chat, arguments = self._with_tools_placed(chat, arguments)
        messages = []
        for message in chat:
            if message["role"] == "tool" and "images" not in message:
                for reply in self._untagged_replies(message["content"]):
                    messages.append(message | {"content": reply})
            elif message["role"] == "developer" and not self._knows_developer_role:
                messages.append(message | {"role": "system"})
            else:
                messages.append(self._with_fields_translated(message))
        return [self._with_content_translated(message) for message in messages], arguments

    @cached_property
    def image_text(self) -> str:
        """What the template writes for an image, such as its token between two that open and close it."""
        token = self._images.token
        parts = [{"type": "text", "text": MARKER}, {"type": "image"}, {"type": "text", "text": MARKER}]
        texts = self._probe([{"role": "user", "content": parts}]).split(MARKER)
        is_between = len(texts) == 3 and token in texts[1]
        return texts[1] if is_between else token

    def _with_content_translated(self, message: Message) -> Message:
        """Return a message with its images as parts, or else in its text. Some templates take only parts."""
        if "images" not in message:
            wants_parts = isinstance(message["content"], str) and self._takes_only_parts
            return (
                message | {"content": [{"type": "text", "text": message["content"]}]}
                if wants_parts
                else message
            )
        if self._writes_image_parts(message["role"]):
            return in_parts(message, lambda image: {"type": "image"})
        with_text = without_images(message) | {"content": self.image_text.join(texts_of(message))}
        return self._with_content_translated(with_text)

    def _writes_image_parts(self, role: str) -> bool:
        """Whether the template writes an image's token for a part in a message of this role."""
        if role not in self._takes_image_parts:
            token = self._images.token
            message = {"role": role, "content": [{"type": "image"}, {"type": "text", "text": MARKER}]}
            chat = [message] if role == "user" else [message, USER]
            if role == "tool":
                chat = [
                    USER,
                    calling_turn(["f"], arguments={}),
                    message | {"name": "f", "tool_call_id": call_id(0)},
                ]
            text = self._probe(chat)
            self._takes_image_parts[role] = text.count(token) == 1 and MARKER in text
        return self._takes_image_parts[role]

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether the template writes a message's text only if that is in a list of parts, as some for images do."""
        if MARKER in self._probe([{"role": "user", "content": MARKER}]):
            return False
        return MARKER in self._probe([{"role": "user", "content": [{"type": "text", "text": MARKER}]}])

    def _with_fields_translated(self, message: Message) -> Message:
        """Return a message with its reasoning under the template's key, and its calls in the template's form."""
        message = dict(message)
        if "reasoning_content" in message:
            message[self._reasoning_key] = message.pop("reasoning_content")
        if "tool_calls" in message and self._wants_arguments_as_text:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return message

    def _with_tools_placed(
        self, chat: list[Message], arguments: dict[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        """Move the descriptions of the tools to where the template reads them, and return the chat and arguments.

        Most templates take tools as an argument, and a few as text on the system message. Data has them either way.
        """
        tools = arguments.get("tools")
        key_in_data = _key_of_system_tools(chat)
        if key_in_data is not None:
            # The tools may already be on the system message under the very key that the template reads.
            if key_in_data == self._system_tools_key and not tools:
                return chat, arguments
            system = dict(chat[0])
            tools_in_system = system.pop(key_in_data)
            tools = tools or as_tools(tools_in_system)
            chat = [system, *chat[1:]]
        if not tools:
            return chat, arguments
        if self._system_tools_key is None or self._takes_tools_as_an_argument:
            return chat, arguments | {"tools": tools}
        return _with_tools_on_system(chat, tools, self._system_tools_key), arguments

    def _untagged_replies(self, content: Any) -> list[Any]:
        """Return the replies in a tool's turn, less any tags that the template would put around them again.

        If the template writes `<r>` around a reply, `<r>1</r><r>2</r>` gives ["1", "2"]. Content that is not made
        only of such parts is returned whole, as one reply.
        """
        if not isinstance(content, str):
            return [content]
        text = content.strip()
        replies = []
        position = 0
        while position < len(text):
            match = _TAGGED.match(text, position)
            if match is None or match["tag"] != self._reply_tag:
                return [content]
            replies.append(match["reply"])
            position = match.end()
        return replies or [content]

    @cached_property
    def _reply_tag(self) -> str | None:
        """The name of the tag that the template puts around a tool's reply, such as `tool_response`, if it has one.

        It is found by rendering a made-up chat in which the tool replies with `MARKER`.
        """
        reply = {"role": "tool", "name": "f", "tool_call_id": call_id(0), "content": MARKER}
        text = self._probe([USER, calling_turn(["f"], arguments={}), reply])
        match = re.search(rf"<(\w+)>\s*{MARKER}\s*</\1>", text)
        return match[1] if match else None

    @cached_property
    def _knows_developer_role(self) -> bool:
        """Whether the chat template has real support for the role `developer`.

        It must render such a message, and differently from one with a made-up role. A template that accepts any role at
        all is no sign that its model was trained on this one.
        """
        as_developer = self._probe([{"role": "developer", "content": MARKER}, USER])
        if MARKER not in as_developer:
            return False
        as_stranger = self._probe([{"role": "stranger", "content": MARKER}, USER])
        return as_developer.lower() != as_stranger.lower().replace("stranger", "developer")

    @cached_property
    def _system_tools_key(self) -> str | None:
        """The field of the system message from which the template reads tools, if it reads them from there."""
        for key in SYSTEM_TOOL_KEYS:
            system = {"role": "system", "content": "b", key: json.dumps([_PROBE_TOOL])}
            if MARKER in self._probe([system, USER]):
                return key
        return None

    @cached_property
    def _takes_tools_as_an_argument(self) -> bool:
        """Whether the template writes the tools that it gets in its `tools` argument."""
        return MARKER in self._probe([USER], tools=[{"type": "function", "function": _PROBE_TOOL}])

    @cached_property
    def _reasoning_key(self) -> str:
        """The field of a message from which the template reads reasoning, or the usual one if it reads none."""
        for key in REASONING_KEYS:
            reply = {"role": "assistant", "content": "b", key: MARKER}
            if MARKER in self._probe([USER, reply]):
                return key
        return REASONING_KEYS[0]

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Most templates take a mapping, and the rest garble one."""

        def writes_properly(arguments: Any) -> bool:
            text = self._probe([USER, calling_turn(["f"], arguments)])
            is_python_repr = "'key'" in text
            return MARKER in text and not is_python_repr

        mapping = {"key": MARKER}
        return not writes_properly(mapping) and writes_properly(json.dumps(mapping))


def _begins_with_system(chat: list[Message]) -> bool:
    return bool(chat) and chat[0]["role"] == "system"


def _key_of_system_tools(chat: list[Message]) -> str | None:
    """Return the field in which a chat's system message describes tools, or None if it describes none."""
    if _begins_with_system(chat):
        for key in SYSTEM_TOOL_KEYS:
            if key in chat[0]:
                return key
    return None


def _with_tools_on_system(chat: list[Message], tools: list[dict[str, Any]], key: str) -> list[Message]:
    """Return a chat whose system message has the tools as JSON text under `key`. One is added if there is none."""
    if not _begins_with_system(chat):
        chat = [{"role": "system", "content": ""}, *chat]
    functions = [tool.get("function", tool) for tool in tools]
    system = chat[0] | {key: json.dumps(functions, ensure_ascii=False, default=str)}
    return [system, *chat[1:]]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call with its arguments as JSON text."""
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = call["function"] | {"arguments": arguments}
    return call | {"function": function}
