"""What the bodies of both APIs' requests have in common. Pydantic checks them, and ignores unknown fields."""

import json
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, PositiveInt, TypeAdapter

from reroll.errors import BadRow
from reroll.images.image import Image
from reroll.images.marks import content_of
from reroll.images.values import from_url, is_image_part, unwrapped
from reroll.records import Message
from reroll.rollouts.endpoint.calls import ChatRequest

Role = Literal["system", "developer", "user", "assistant", "tool"]
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


def _joined(content: Any) -> Any:
    """Turn a message's content into one text, if it is null or a list of parts. Pydantic checks any other value."""
    if content is None:
        return ""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS:
            raise ValueError("only parts of text are served here, and a user's or a tool's may be images too")
        texts.append(str(part.get("text") or part.get("refusal") or ""))
    return "\n".join(texts)


def _with_images(content: Any) -> Message:
    """Turn a message's content into its fields `content` and `images`. An image must come as a `data:` URL."""
    if not isinstance(content, list) or not any(map(is_image_part, content)):
        return {"content": _TEXT.validate_python(content)}
    pieces: list[str | Image] = []
    for is_image, run in groupby(content, key=is_image_part):
        parts = list(run)
        try:
            pieces += [from_url(unwrapped(part)) for part in parts] if is_image else [_joined(parts)]
        except BadRow as problem:
            raise ValueError(str(problem)) from None
    return content_of(pieces)


Content = Annotated[str, BeforeValidator(_joined)]
_TEXT: TypeAdapter[str] = TypeAdapter(Content)
ContentWithImages = Annotated[Message, PlainValidator(_with_images)]
NO_CONTENT: Message = {"content": ""}


class _Parameters(BaseModel):
    properties: dict[str, dict[str, Any]] = {}


class _Function(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: _Parameters | None = None


def tool_schema(function: Any) -> dict[str, Any]:
    """Check a function's description, and return it as a chat template takes it. Its keys keep their order."""
    _Function.model_validate(function)
    schema = {key: value for key, value in function.items() if value is not None}
    schema.setdefault("description", "")
    schema.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": schema}


class Body(BaseModel):
    model: str = "policy"
    stream: bool | None = None
    tool_choice: str | dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_ids: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None

    def _chat_request(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        output_format: dict[str, Any],
        max_tokens: PositiveInt | None,
        stop: tuple[str, ...] = (),
        choices: int = 1,
    ) -> ChatRequest:
        """Build a `ChatRequest` from this body's common fields and from those that each API spells in its own way.

        `output_format` is empty or has a `type`, and for the type `json_schema` also a `schema`.
        """
        template_kwargs = dict(self.chat_template_kwargs or {})
        template_kwargs.pop("tools", None)  # Only the request's own `tools`, which were checked, are shown.
        if tools:
            template_kwargs["tools"] = tools
        if output_format.get("schema"):
            messages = _with_schema_shown(messages, output_format["schema"])

        demands_a_call = self.tool_choice not in (None, "auto", "none")
        demands_a_format = output_format.get("type") not in (None, "text")
        return ChatRequest(
            messages=messages,
            template_kwargs=template_kwargs,
            may_call_tools=bool(tools) and self.tool_choice != "none",
            max_tokens=max_tokens,
            stop=stop,
            choices=choices,
            temperature=self.temperature,
            other_sampling_settings=self._has_other_sampling_settings(),
            asks_for_forcing=demands_a_call or demands_a_format,
        )

    def _has_other_sampling_settings(self) -> bool:
        """Whether the request would change the distribution, or its random numbers, other than by a temperature."""
        # Each setting is compared with the values that turn it off.
        filters = self.top_p not in (None, 1) or self.top_k not in (None, 0, -1) or bool(self.min_p)
        penalties = (
            self.frequency_penalty or self.presence_penalty or self.repetition_penalty not in (None, 1)
        )
        return filters or bool(penalties) or bool(self.logit_bias) or self.seed is not None


def _with_schema_shown(messages: list[Message], schema: Any) -> list[Message]:
    """Ask for JSON of this schema in the system message. Decoding is not constrained, so the model must be told."""
    instruction = (
        f"Give your final answer as JSON that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
    )
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{instruction}"}, *rest]
    return [{"role": "system", "content": instruction}, *messages]
