"""OpenAI's Responses API, without stored state: each request brings the whole conversation as a list of items."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PositiveInt, model_validator

from reroll.images.marks import followed_by
from reroll.records import Message
from reroll.rollouts.endpoint.bodies import NO_CONTENT, Body, Content, ContentWithImages, Role, tool_schema
from reroll.rollouts.endpoint.calls import ChatRequest, Reply, arguments_as_text, tool_call

Event = dict[str, Any]


class _MessageItem(BaseModel):
    type: Literal["message"]
    role: Role
    content: ContentWithImages = NO_CONTENT


class _ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""


class _CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str | None = None
    name: str
    arguments: str | dict[str, Any] = ""


class _OutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: ContentWithImages = NO_CONTENT


def _as_typed_items(value: Any) -> Any:
    """Spell out the short forms of `input`: a text is one message of the user, and a message may leave out its type."""
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        return value
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in value]


def _function_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's schema as a chat template takes it. This API writes the function's fields beside the type."""
    if tool.get("type") != "function":
        raise ValueError("only tools of the type function are served")
    return tool_schema({key: value for key, value in tool.items() if key != "type"})


_Item = Annotated[_MessageItem | _ReasoningItem | _CallItem | _OutputItem, Field(discriminator="type")]


class _TextSettings(BaseModel):
    format: dict[str, Any] | None = None


class ResponsesBody(Body):
    input: Annotated[list[_Item], Field(min_length=1), BeforeValidator(_as_typed_items)]
    instructions: str | None = None
    tools: list[Annotated[dict[str, Any], AfterValidator(_function_schema)]] | None = None
    text: _TextSettings | None = None
    max_output_tokens: PositiveInt | None = None
    previous_response_id: Any = None
    conversation: Any = None

    @model_validator(mode="after")
    def _needs_no_stored_state(self) -> Self:
        if self.previous_response_id or self.conversation:
            raise ValueError(
                "no response is stored, so previous_response_id and conversation cannot be served. "
                "Send the whole history in input"
            )
        return self

    def as_request(self) -> ChatRequest:
        """Convert this body of the Responses API to the form that both APIs share."""
        messages = _as_messages(self.input)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        return self._chat_request(
            messages=messages,
            tools=self.tools or [],
            output_format=(self.text or _TextSettings()).format or {},
            max_tokens=self.max_output_tokens,
        )

    def as_json(self, reply: Reply) -> dict[str, Any]:
        """Return the model's reply as a response object. This API has no `n`, so there is one choice."""
        (choice,) = reply.choices
        is_cut = choice.completion.truncated
        response = {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": _as_items(choice.message, reply.id),
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": [{"type": "function"} | tool["function"] for tool in self.tools or []],
            "usage": _usage(reply),
        }
        if self.return_token_ids:
            response |= {"prompt_token_ids": reply.prompt_ids, "token_ids": choice.completion.ids}
        return response

    def as_events(self, reply: Reply) -> Iterator[str]:
        """Yield the reply as server-sent events. Each text comes in one piece."""
        response = self.as_json(reply)
        begun: dict[str, Any] = response | {
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        events: list[Event] = [{"type": "response.created", "response": begun}]
        for index, item in enumerate(response["output"]):
            events += [event | {"output_index": index} for event in _item_events(item)]
        events.append({"type": f"response.{response['status']}", "response": response})

        for number, event in enumerate(events):
            yield f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': number})}\n\n"


def _as_messages(items: list[_Item]) -> list[Message]:
    """Turn items into chat messages. A turn of the model comes as an item each for reasoning, words and calls."""
    messages: list[Message] = []
    for item in items:
        if isinstance(item, _OutputItem):
            messages.append({"role": "tool", **item.output, "tool_call_id": item.call_id})
        elif isinstance(item, _MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, **item.content})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_turn(messages[-1], item)
    return messages


def _add_to_turn(turn: Message, item: _MessageItem | _ReasoningItem | _CallItem) -> None:
    """Add an item to the assistant's message that it is a part of."""
    if isinstance(item, _CallItem):
        turn.setdefault("tool_calls", []).append(tool_call(item.call_id, item.name, item.arguments))
    elif isinstance(item, _MessageItem):
        turn |= followed_by(turn, item.content)
    elif item.content or item.summary:
        turn["reasoning_content"] = item.content or item.summary


def _as_items(turn: Message, reply_id: str) -> list[dict[str, Any]]:
    """Turn the model's message into items of output: its reasoning, its words, and then each call."""
    items: list[dict[str, Any]] = []
    if "reasoning_content" in turn:
        part = {"type": "reasoning_text", "text": turn["reasoning_content"]}
        items.append({"type": "reasoning", "id": f"rs_{reply_id}", "summary": [], "content": [part]})

    if turn["content"] or "tool_calls" not in turn:
        part = {"type": "output_text", "text": turn["content"], "annotations": [], "logprobs": []}
        fields = {"id": f"msg_{reply_id}", "role": "assistant", "status": "completed", "content": [part]}
        items.append({"type": "message"} | fields)

    for call in turn.get("tool_calls", []):
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        function = {"name": call["function"]["name"], "arguments": arguments_as_text(call)}
        items.append({"type": "function_call", "status": "completed"} | ids | function)
    return items


def _item_events(item: dict[str, Any]) -> list[Event]:
    """Return the events that stream one item of output: it is added empty, filled, and done."""
    if item["type"] == "function_call":
        empty_item = item | {"arguments": "", "status": "in_progress"}
        filling = [
            {"type": "response.function_call_arguments.delta", "delta": item["arguments"]},
            {
                "type": "response.function_call_arguments.done",
                "name": item["name"],
                "arguments": item["arguments"],
            },
        ]
    else:
        empty_item = item | {"content": [], "status": "in_progress"}
        filling = [event | {"content_index": 0} for event in _part_events(item["content"][0])]
    return [
        {"type": "response.output_item.added", "item": empty_item},
        *(event | {"item_id": item["id"]} for event in filling),
        {"type": "response.output_item.done", "item": item},
    ]


def _part_events(part: dict[str, Any]) -> list[Event]:
    """Return the events that stream one part of words or of reasoning."""
    return [
        {"type": "response.content_part.added", "part": part | {"text": ""}},
        {"type": f"response.{part['type']}.delta", "delta": part["text"], "logprobs": []},
        {"type": f"response.{part['type']}.done", "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", "part": part},
    ]


def _usage(reply: Reply) -> dict[str, Any]:
    return {
        "input_tokens": len(reply.prompt_ids),
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": len(reply.prompt_ids) + reply.completion_tokens,
    }
