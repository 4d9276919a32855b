"""Cells to texts. A text is a plain string or a chat, and data sets write chats in many shapes.

All come out as OpenAI's messages: a `role` and a `content`, with `tool_calls` and `reasoning_content` where a turn has
them. An assistant turn that is not to be trained has the `weight` 0. `images/marks.py` says how a message holds images.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from reroll.data.layouts.tools import as_tool_calls, parsed
from reroll.errors import BadRow, excerpt
from reroll.images.image import Image
from reroll.images.marks import MARK
from reroll.images.values import is_image_part
from reroll.records import Message, Text

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Our messages use the first.
SYSTEM_TOOL_KEYS = ("tools", "functions")  # where a system message may describe the tools
# Some templates, such as Phi-4-mini's and OLMo 3's, take tools or calls as a text beside a message's content.
_TEXT_KEYS_BY_ROLE = {"system": SYSTEM_TOOL_KEYS, "assistant": ("function_calls",)}
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call", "tool_calls")  # The text of such a turn is the call.
_MASK_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_text(value: Any) -> Text:
    """Convert a cell to a plain string or a list of messages, or raise `BadRow` if it is neither."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise BadRow(
                "the text holds half of a surrogate pair, as from a cut emoji. Remove that \\ud… escape"
            )
        return value
    if isinstance(value, int | float) and value == value:  # NaN is unequal to itself.
        return str(value)
    if isinstance(value, dict):
        return [_as_message(value)]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return as_text(value[0])  # Some data sets wrap a lone text in a list.
    if isinstance(value, list):
        messages = [_as_message(item) for item in _without_response_items(value)]
        return _with_calls_joined(messages)
    raise BadRow(
        f'{excerpt(value)} is not text. Give a string, or messages like {{"role": "user", "content": "..."}}'
    )


def as_reply(value: Any) -> Text:
    """Convert a completion's cell to a plain string or a list of messages.

    Of a list of worked solutions, the first is taken. A list or an object that holds no message is written as JSON.
    """
    if not isinstance(value, list | dict) or value == []:
        return as_text(value)
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, str) for item in items):
        return as_text(items[0])
    has_messages = any(isinstance(item, dict) and item.keys() & {"role", "from", "content"} for item in items)
    return as_text(value if has_messages else _as_json(value))


def as_chat(value: Any) -> Text:
    """Convert a chat's cell to messages. Bare texts, or [request, reply] pairs, go to user and assistant in turn."""
    if not isinstance(value, list):
        return as_text(value)
    turns = value
    if all(isinstance(item, list) and len(item) == 2 for item in turns):
        turns = [text for pair in turns for text in pair]
    if all(isinstance(turn, str | int | float) for turn in turns):
        roles = ("user", "assistant")
        turns = [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
    return as_text(turns)


def as_role(text: Text, role: str) -> list[Message]:
    """Wrap a plain string as one message of this role. A chat is returned as it is."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_trained(message: Message) -> bool:
    """Whether a message is an assistant turn that is not masked."""
    return message["role"] == "assistant" and message.get("weight") != 0


def split_reply(chat: list[Message]) -> tuple[list[Message], list[Message] | None]:
    """Return a chat's turns before its final assistant turn, and that turn. One that ends otherwise has no reply."""
    if chat and chat[-1]["role"] == "assistant":
        return chat[:-1], chat[-1:]
    return chat, None


def _without_response_items(items: list[Any]) -> Iterator[Any]:
    """Yield a chat's items, with those of OpenAI's Responses API turned into messages.

    There a call, its output and reasoning are items that have a type and no role. Reasoning joins the turn after it.
    """
    reasoning = ""
    for item in items:
        if not isinstance(item, dict):
            yield item
            continue
        item_type = None if _speaker(item) else item.get("type")
        if item_type == "reasoning":
            text, _ = _joined_parts(item.get("content") or item.get("summary") or [])
            reasoning += text
            continue

        if item_type == "function_call":
            call = {"name": item.get("name"), "arguments": item.get("arguments")}
            if item.get("call_id"):
                call["id"] = item["call_id"]
            item = {"role": "assistant", "tool_calls": [call]}
        elif item_type == "function_call_output":
            item = {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
        if reasoning:
            item = item | {"reasoning_content": reasoning}
            reasoning = ""
        yield item


def _speaker(item: dict[str, Any]) -> Any:
    """Return who speaks in a turn, under OpenAI's key or ShareGPT's."""
    return item.get("role") or item.get("from")


def _as_message(item: Any) -> Message:
    """Convert one turn, in any data set's shape, to a message with a standard role and a plain `content`."""
    speaker = _speaker(item) if isinstance(item, dict) else None
    if not isinstance(speaker, str):
        raise BadRow(f'{excerpt(item)} is not a message. Write it as {{"role": "user", "content": "..."}}')
    role, content, calls = _role_content_and_calls(item, speaker)

    reasoning = _reasoning_of(item)
    images = []
    if isinstance(content, list):
        images = [_image_of(part) for part in content if is_image_part(part)]
        content, reasoning_in_parts = _joined_parts(content)
        reasoning = reasoning or reasoning_in_parts
    template_texts = _texts_for_the_template(item, role)
    if content is None and (calls or reasoning or template_texts):
        content = ""
    if not isinstance(content, str | int | float):
        raise BadRow(f"the message {excerpt(item)} has no text. Give it a content")

    tool_calls = as_tool_calls(calls) if calls else None
    message: Message = {"role": role, "content": as_text(content)}
    if images:
        _check_images_can_stand_in(message, len(images))
        message["images"] = images
    if item.get("name"):
        message["name"] = item["name"]
    if tool_calls:
        message["tool_calls"] = tool_calls
    if item.get("tool_call_id"):
        message["tool_call_id"] = item["tool_call_id"]
    if reasoning and isinstance(reasoning, str):
        message["reasoning_content"] = as_text(reasoning)
    message |= template_texts
    if role == "assistant" and _is_masked(item):
        message["weight"] = 0
    return message


def _image_of(part: dict[str, Any]) -> Image:
    """Return the handle in an image part. It has one only if the rows were read for a model that can see it."""
    image = part.get("image")
    if not isinstance(image, Image):
        raise BadRow(
            "a message has an image, which only a model with a vision tower and a processor can read. "
            "Use such a model, or remove the image"
        )
    return image


def _check_images_can_stand_in(message: Message, image_count: int) -> None:
    """Refuse images in a message that the model is to write, or whose text has marks for other images too."""
    if message["role"] == "assistant":
        raise BadRow("an assistant's message has an image, and a model writes only text. Remove the image")
    if message["content"].count(MARK) != image_count:
        raise BadRow(f"a message has an image in a part, and also spells {MARK}. Give its images in one way")


def _role_content_and_calls(item: dict[str, Any], speaker: str) -> tuple[str, Any, Any]:
    """Return a turn's standard role, its content and its tool calls, wherever its data set keeps them."""
    speaker = speaker.strip().lower()
    content = item.get("content")
    if content is None:
        content = item.get("value")
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker in _CALLING_ROLES:
        return "assistant", "", calls or content

    role = _ROLES.get(speaker, speaker)
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = _as_json(content)  # It is the value that the tool returned.
    return role, content, calls


def _reasoning_of(item: dict[str, Any]) -> Any:
    """Return the reasoning that a turn has under any of the usual keys, or None."""
    for key in REASONING_KEYS:
        if item.get(key):
            return item[key]
    return None


def _texts_for_the_template(item: dict[str, Any], role: str) -> dict[str, str]:
    """Return, each as text, the tools of a system turn or the `function_calls` of an assistant turn.

    Some chat templates read these beside the message's content.
    """
    texts = {}
    for key in _TEXT_KEYS_BY_ROLE.get(role, ()):
        value = item.get(key)
        if value:
            texts[key] = value if isinstance(value, str) else _as_json(parsed(value))
    return texts


def _as_json(value: Any) -> str:
    """Write a value as JSON text. Anything that JSON cannot hold, such as a date, is written as a string."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _are_parts(content: Any) -> bool:
    """Whether a message's content is made of parts such as `{"type": "text", "text": "..."}`."""

    def is_part(item: Any) -> bool:
        is_text = isinstance(item, dict) and item.get("type") in ("text", "output_text")
        return is_text or (is_image_part(item) and isinstance(item.get("image"), Image))

    return all(map(is_part, content))


def _joined_parts(parts: list[Any]) -> tuple[str, str]:
    """Join the parts of a message's content into its text and its reasoning. An image leaves a mark in the text."""
    texts = []
    thoughts = []
    for part in parts:
        part_type, text = ("text", MARK) if is_image_part(part) else _type_and_text(part)
        is_reasoning = part_type in REASONING_KEYS
        if not isinstance(text, str) or not (is_reasoning or part_type.endswith("text")):
            raise BadRow("a message holds something other than text and images. Remove its video and sound")
        if is_reasoning:
            thoughts.append(text)
        else:
            texts.append(text)
    return "".join(texts), "".join(thoughts)


def _type_and_text(part: Any) -> tuple[str, Any]:
    """Return the type of one part of a message's content, and what it holds, which is None if nothing is found."""
    if not isinstance(part, dict):
        return "text", part
    part_type = part.get("type") or "text"
    # The type may also be the key, as in {"type": "thinking", "thinking": "..."}.
    for key in ("text", "value", "content", part_type):
        if part.get(key) is not None:
            return part_type, part[key]
    return part_type, None


def _is_masked(item: dict[str, Any]) -> bool:
    """Whether a turn is marked as not to be trained, by a key such as `weight` or `loss` that is 0 or false."""
    for key in _MASK_KEYS:
        value = item.get(key)
        if value is None:
            continue
        spelling = str(value).lower()
        if spelling in ("0", "0.0", "false"):
            return True
        if spelling not in ("1", "1.0", "true"):
            raise BadRow(
                f"a turn has {key} {excerpt(value)}, but it is trained whole or not at all. Use 0 or 1"
            )
    return False


def _with_calls_joined(chat: list[Message]) -> list[Message]:
    """Merge each turn that is only a tool call into the trained assistant turn before it.

    Some layouts give each call a turn of its own, but a model makes them all in one, after any text.
    """
    joined: list[Message] = []
    for message in chat:
        is_only_a_call = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
        if is_only_a_call and joined and is_trained(joined[-1]):
            previous = joined[-1]
            previous["tool_calls"] = previous.get("tool_calls", []) + message["tool_calls"]
        else:
            joined.append(message)
    return joined
