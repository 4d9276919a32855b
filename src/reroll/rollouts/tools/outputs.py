"""What tools and environments return, as text, images and messages for the model."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reroll.images.image import Image
from reroll.images.marks import MARK, content_of, followed_by, pieces_of
from reroll.images.values import as_image, is_image_part, is_picture, unwrapped
from reroll.records import Message

_KEYS_OF_AN_IMAGE_PART = {"type", "image", "image_url", "url", "path", "detail"}


class ServerReply(NamedTuple):
    """A result from an MCP server that has images."""

    text: str  # for a model that cannot see them, in which each is only named
    parts: list[str | dict[str, Any]]


def as_reply(value: Any, sees_images: bool) -> Message:
    """Return the `content`, and any `images`, of a tool's reply. To a model without a tower, a path stays a path."""
    if isinstance(value, ServerReply):
        value = value.parts if sees_images else value.text
    if isinstance(value, os.PathLike) and not sees_images:
        value = str(value)
    return as_content(value)


def as_content(value: Any) -> Message:
    """Return a message's `content`, and its `images` if the value is a picture or a list that has some."""
    if isinstance(value, Iterator):
        value = list(value)
    items = value if isinstance(value, list | tuple) else [value]
    if not any(map(_is_image, items)):
        return {"content": as_text(value)}
    return content_of(map(_as_piece, items))


def _is_image(item: Any) -> bool:
    """Whether an item is a picture, or a part of a message that holds one."""
    if is_image_part(item):
        # A record such as a search result may have the type `image` too, and other fields.
        filled = {key for key, value in item.items() if value is not None}
        return filled <= _KEYS_OF_AN_IMAGE_PART and unwrapped(item) is not None
    return is_picture(item)


def _as_piece(item: Any) -> str | Image:
    if _is_image(item):
        return as_image(item)
    return str(item["text"]) if _is_text_part(item) else str(item)


def as_text(value: Any) -> str:
    """Write a value as Python prints it. A list of text parts, in the form that TRL takes, is joined instead."""
    if isinstance(value, Iterator):
        value = list(value)
    if isinstance(value, list) and value and all(map(_is_text_part, value)):
        return "".join(str(part["text"]) for part in value)
    return str(value)


def as_messages(value: Any) -> list[Message]:
    """Return a list of messages from one message or several, or from a text, which the user is taken to say."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if isinstance(value, Mapping):
        value = [value]
    messages = []
    for message in value:
        content = message.get("content") if message.get("tool_calls") else message["content"]
        fields = {key: item for key, item in message.items() if key != "images"}
        fields |= {"role": message["role"], **as_content("" if content is None else content)}
        messages.append(_with_listed_images(fields, message.get("images") or []))
    return messages


def _with_listed_images(message: Message, listed: Any) -> Message:
    """Add the pictures that a message lists beside its text: at its marks if it has one for each, or else first."""
    images = [as_image(item) for item in listed]
    if not images:
        return message
    if "images" not in message and message["content"].count(MARK) == len(images):
        return message | {"images": images}
    return message | followed_by(content_of(images), message)


def as_observation(value: Any) -> list[Message]:
    """Return messages as they are, and anything else as one message from the user."""
    listed = value if isinstance(value, list) else [value]
    if listed and all(map(_is_message, listed)):
        return as_messages(listed)
    is_shown = is_picture(value) or value
    return as_messages([{"role": "user", "content": value if is_shown else None}])


def is_observation_with_info(value: Any) -> bool:
    """Whether this is the pair that Gymnasium's `reset` returns: an observation, and a dict that is no message."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    _, info = value
    return isinstance(info, Mapping) and not _is_message(info)


def with_opening(prompt: list[Message], observation: Any) -> list[Message]:
    """Add what an environment's `reset` returned to the prompt.

    Text is appended to the content of the prompt's last message. Messages are put after the prompt's own.
    """
    if is_observation_with_info(observation):
        observation, _ = observation
    if observation is None or (isinstance(observation, list | tuple) and not observation):
        return prompt
    listed = observation if isinstance(observation, list | tuple) else [observation]
    if all(map(_is_message, listed)):
        return _followed_by(prompt, as_messages(listed))

    return [*prompt[:-1], followed_by(prompt[-1], as_content(observation))]


def _followed_by(prompt: list[Message], opening: list[Message]) -> list[Message]:
    """Return the prompt's messages that are not empty, and then the environment's opening ones."""
    if _repeats(opening, prompt):
        return opening
    chat = [message for message in prompt if message["content"] or message.get("tool_calls")]
    # Many templates take a system message only at the start, and no two turns of one role in a row.
    if opening[0]["role"] == "system":
        system_message, *opening = opening
        if chat and chat[0]["role"] == "system":
            chat = _joined(chat[:1], [system_message]) + chat[1:]
        else:
            chat = [system_message, *chat]
    return _joined(chat, opening)


def _is_text_part(item: Any) -> bool:
    """Whether an item has only the type `text` and a text. Joining a record with more fields would lose those."""
    if not isinstance(item, Mapping):
        return False
    filled = {key for key, value in item.items() if value is not None}
    return filled == {"type", "text"} and item["type"] == "text"


def _is_message(item: Any) -> bool:
    """Whether an item is a chat message: it has a role, and content or tool calls."""
    return isinstance(item, Mapping) and "role" in item and ("content" in item or "tool_calls" in item)


def _repeats(opening: list[Message], prompt: list[Message]) -> bool:
    """Whether an environment's opening messages already include every message of the prompt."""

    def said(message: Message) -> tuple[Any, ...]:
        return message["role"], message["content"], message.get("images")

    turns = [said(message) for message in opening]
    return all(said(message) in turns for message in prompt)


def _joined(first: list[Message], second: list[Message]) -> list[Message]:
    """Return one chat after another. Where two messages of one role would meet, they become one."""
    if not first or not second or first[-1]["role"] != second[0]["role"]:
        return first + second
    merged = first[-1] | second[0] | content_of([*pieces_of(first[-1]), "\n\n", *pieces_of(second[0])])
    return [*first[:-1], merged, *second[1:]]
