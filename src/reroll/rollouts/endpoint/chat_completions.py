"""OpenAI's chat completions: the body of a request, and the reply as JSON or as a stream of events."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, PositiveInt

from reroll.records import Message
from reroll.rollouts.endpoint.bodies import NO_CONTENT, Body, ContentWithImages, Role, tool_schema
from reroll.rollouts.endpoint.calls import ChatRequest, Choice, Reply, arguments_as_text, tool_call

MOST_CHOICES = 64
_StopText = Annotated[str, Field(max_length=256)]


class _CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(BaseModel):
    id: str | None = None
    function: _CalledFunction


class _Message(BaseModel):
    role: Role
    content: ContentWithImages = NO_CONTENT
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def as_message(self) -> Message:
        """Return the message as a chat template takes it, with only the fields that its role can have."""
        message: Message = {"role": self.role, **self.content}
        if self.role == "tool":
            message |= {"tool_call_id": self.tool_call_id, "name": self.name}
        if self.role != "assistant":
            return message

        reasoning = self.reasoning or self.reasoning_content
        if reasoning and isinstance(reasoning, str):
            message["reasoning_content"] = reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls
            ]
        return message


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    schema_: Annotated[dict[str, Any], AfterValidator(tool_schema)] = Field(alias="function")


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _ResponseFormat(BaseModel):
    type: str = "text"
    json_schema: dict[str, Any] = {}


class ChatCompletionsBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: _StopText | Annotated[list[_StopText], Field(max_length=64)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stream_options: _StreamOptions | None = None

    def as_request(self) -> ChatRequest:
        """Convert this body of a chat completion to the form that both APIs share."""
        response_format = self.response_format or _ResponseFormat()
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return self._chat_request(
            messages=[message.as_message() for message in self.messages],
            tools=[tool.schema_ for tool in self.tools or []],
            output_format=response_format.json_schema | {"type": response_format.type},
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(text for text in stop if text),
            choices=self.n or 1,
        )

    def as_json(self, reply: Reply) -> dict[str, Any]:
        """Return the model's reply as the JSON body of a chat completion that is not streamed."""
        choices = []
        for index, choice in enumerate(reply.choices):
            fields = {"index": index, "message": _message(choice), "finish_reason": choice.finish_reason}
            choices.append(fields | {"logprobs": None} | self._token_ids(choice))
        fields = {"choices": choices, "usage": _usage(reply)}
        return self._header(reply, "chat.completion") | fields | self._prompt_token_ids(reply)

    def as_events(self, reply: Reply) -> Iterator[str]:
        """Yield the reply as server-sent events. A message comes whole, since its calls are known only at its end."""
        header = self._header(reply, "chat.completion.chunk")
        for index, choice in enumerate(reply.choices):
            delta = _message(choice)
            for call_index, call in enumerate(delta.get("tool_calls", [])):
                call["index"] = call_index
            content = {"index": index, "delta": delta, "finish_reason": None} | self._token_ids(choice)
            ending = {"index": index, "delta": {}, "finish_reason": choice.finish_reason}
            yield _event(header | {"choices": [content]} | self._prompt_token_ids(reply))
            yield _event(header | {"choices": [ending]})
        if self.stream_options and self.stream_options.include_usage:
            yield _event(header | {"choices": [], "usage": _usage(reply)})
        yield "data: [DONE]\n\n"

    def _header(self, reply: Reply, kind: str) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
        }

    def _prompt_token_ids(self, reply: Reply) -> dict[str, Any]:
        return {"prompt_token_ids": reply.prompt_ids} if self.return_token_ids else {}

    def _token_ids(self, choice: Choice) -> dict[str, Any]:
        return {"token_ids": choice.completion.ids} if self.return_token_ids else {}


def _message(choice: Choice) -> dict[str, Any]:
    """Return the model's turn as the API writes it. Its content is null only where it has calls and no words."""
    turn = choice.message
    message: dict[str, Any] = {"role": "assistant", "content": turn["content"], "refusal": None}
    if "reasoning_content" in turn:
        message["reasoning"] = turn["reasoning_content"]
    if "tool_calls" in turn:
        message["content"] = turn["content"] or None
        message["tool_calls"] = [
            call | {"function": {"name": call["function"]["name"], "arguments": arguments_as_text(call)}}
            for call in turn["tool_calls"]
        ]
    return message


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": len(reply.prompt_ids),
        "completion_tokens": reply.completion_tokens,
        "total_tokens": len(reply.prompt_ids) + reply.completion_tokens,
    }


def _event(chunk: dict[str, Any]) -> str:
    return f"data: {json.dumps(chunk)}\n\n"
