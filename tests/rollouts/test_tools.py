"""What the model is told of a tool, and what the tool is given."""

import dataclasses
import datetime
import enum
import functools
import sqlite3
import typing
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from transformers.utils import get_json_schema

import reroll
from reroll.rollouts.tools.functions import BadArguments, call_tool, describe_tools
from tests.rollouts.scripted import END, add, call, play, words_for


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Span(typing.TypedDict, total=False):
    start: typing.Required[datetime.date]
    days: int


@dataclasses.dataclass
class Stay:
    span: Span
    title: str = "untitled"


class Tree(pydantic.BaseModel):
    colour: Colour
    children: list["Tree"] = []


DAY = datetime.date(2025, 3, 1)
# A hint, what the model sends, what the tool gets, and something that it must not be given.
HINTS = [
    (Colour, 2, Colour.BLUE, 3),
    (list[list[Colour]], [[1], [2]], [[Colour.RED], [Colour.BLUE]], [1]),
    (dict[str, Colour | None], {"a": 1}, {"a": Colour.RED}, {"a": 7}),
    (tuple[int, ...], [1, 2], (1, 2), ["a"]),
    (set[str], ["a"], {"a"}, "a"),
    (datetime.date, "2025-03-01", DAY, []),
    (Path, "a/b", Path("a/b"), []),
    (Span, {"start": "2025-03-01"}, {"start": DAY}, {"days": 2}),
    (list[Stay] | None, [{"span": {"start": "2025-03-01"}}], [Stay({"start": DAY})], [{"title": "a"}]),
    (Tree, {"colour": 1, "children": [{"colour": 2}]}, Tree(colour=1, children=[Tree(colour=2)]), {}),
    (Literal["a", "b"], "b", "b", "c"),
    (Annotated[set[int], pydantic.Field(max_length=1)], [1], {1}, [1, 2]),
]


def taking(hint, received):
    def tool(value: hint):
        """Take it.

        Args:
            value: The thing.
        """
        received.append(value)

    return tool


def described(tool):
    (schema,) = describe_tools({"tool": tool})
    return schema["function"]


@pytest.mark.parametrize(("hint", "sent", "expected", "wrong"), HINTS, ids=str)
def test_an_argument_arrives_as_its_type_and_its_schema_says_what_is_taken(hint, sent, expected, wrong):
    received = []
    tool = taking(hint, received)
    call_tool(tool, {"value": sent})
    assert received == [expected]
    assert type(received[0]) is type(expected)
    with pytest.raises(BadArguments, match="value"):
        call_tool(tool, {"value": wrong})

    parameters = described(tool)["parameters"]
    assert "$ref" not in str(parameters)
    assert parameters["properties"]["value"]["description"] == "The thing."
    validator = jsonschema.Draft202012Validator(parameters)
    assert validator.is_valid({"value": sent})
    assert not validator.is_valid({"value": wrong})


@pytest.mark.parametrize("template", sorted(set(END) - {"smollm2"}))
def test_chat_templates_can_write_these_schemas(template):
    words = words_for(template)
    for hint, *_ in HINTS:
        schemas = describe_tools({"tool": taking(hint, [])})
        text = words.apply_chat_template([{"role": "user", "content": "Go."}], schemas, tokenize=False)
        assert "The thing." in text
        assert hint is not Span or "days" in text


def test_a_schema_that_transformers_can_write_is_left_as_it_is():
    def order(drink: str, sugar: int | None = None) -> str:
        """Order a drink.

        Args:
            drink: Which. (choices: ["tea", "milk"])
            sugar: Spoons.

        Returns:
            The bill.
        """

    assert describe_tools({"order": order}) == [get_json_schema(order)]


def test_other_styles_of_description():
    def numpy_style(
        day: datetime.date, note: Annotated[str, pydantic.Field(description="Why.")] = "", **rest
    ):
        """Book a day.

        Parameters
        ----------
        day : date
            When.
        """

    class Search:
        """Look it up."""

        def __call__(self, colour: Colour, /, limit: int = pydantic.Field(3, description="How many.", le=9)):
            return colour.name * limit

    assert described(numpy_style) == {
        "name": "tool",
        "description": "Book a day.",
        "parameters": {
            "type": "object",
            "properties": {
                "day": {"type": "string", "format": "date", "description": "When."},
                "note": {"type": "string", "description": "Why."},
            },
            "required": ["day"],
        },
    }
    assert described(Search())["parameters"]["required"] == ["colour"]
    assert call_tool(Search(), {"colour": 1})["content"] == "REDREDRED"
    with pytest.raises(BadArguments, match="limit"):
        call_tool(Search(), {"colour": 1, "limit": 10})


def test_bound_arguments_are_hidden_and_stay_bound():
    def query(database: sqlite3.Connection, sql: str, key: "NeverImported", **rest) -> str:  # noqa: F821
        """Run it."""
        return f"{database} {sql} {key}"

    tool = functools.partial(query, "db", key="secret", user="me")
    assert list(described(tool)["parameters"]["properties"]) == ["sql"]
    assert call_tool(tool, {"sql": "select"})["content"] == "db select secret"
    for name in ("key", "user"):
        with pytest.raises(BadArguments, match=f"{name}: there is no such argument"):
            call_tool(tool, {"sql": "select", name: "mine"})
    assert described(functools.partial(add, 1))["parameters"]["required"] == ["b"]
    with pytest.raises(reroll.InputError, match=r"database has a type that JSON cannot.*partial"):
        described(query)


def test_near_misses_are_converted_and_the_models_message_is_left_alone():
    def note(code: str, count: int, tags: list, unit: str = None):  # noqa: RUF013
        """Note it."""
        tags.append("seen")
        return repr((code, count, unit))

    arguments = {"code": 1234, "count": "5", "tags": [], "unit": None}
    assert call_tool(functools.cache(add), {"a": "2", "b": 3})["content"] == "5"
    assert call_tool(note, arguments)["content"] == "('1234', 5, None)"
    assert arguments["tags"] == []


def test_a_bad_record_is_an_error_that_the_model_can_mend(monkeypatch):
    class Hotel:
        async def book(self, stay: Stay) -> str:
            """Book a stay."""
            return stay.span["start"].strftime("%A")

    turns = [
        call("book", '{"stay": {"span": {}}}'),
        call("book", '{"stay": {"span": {"start": "2025-03-01"}}}'),
    ]
    run, (seen,) = play(monkeypatch, [*turns, "Done.<|im_end|>"], environment=Hotel)
    error, booked = [message["content"] for message in seen["completions"][0][1::2]]
    assert "stay.span.start: Field required" in error
    assert (booked, run.metrics[0]["tool_errors"]) == ("Saturday", 0.5)
