"""The endpoint as OpenAI's own client sees it."""

import json
import socket
import threading
import time
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from reroll.limits import MAX_REQUEST_BYTES
from reroll.rollouts.endpoint.dispatcher import Dispatcher
from tests.rollouts.agents.kit import ADD, answer_by, in_one_episode, train, user
from tests.rollouts.scripted import words_for

TWO_CALLS = (
    "<think>\nWhy.\n</think>\n\nSo.\n"
    '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call><|im_end|>'
)
FLAT_ADD = {"type": "function"} | ADD["function"]
WITH_IDS = {"extra_body": {"return_token_ids": True}}


@pytest.fixture
def script(monkeypatch):
    """The model makes two calls where it has tools, and answers once it has their replies."""

    def choose(text):
        if "<tools>" in text and "<tool_response>" not in text:
            return TWO_CALLS
        return "<think>\nHm.\n</think>\n\nOne. Two. Three.<|im_end|>"

    answer_by(monkeypatch, words_for("qwen3"), choose)


def chat(client, *messages, **settings):
    return client.chat.completions.create(model="any", messages=list(messages) or [user("Go.")], **settings)


def test_a_chat_completion_has_every_standard_field_and_a_stream_adds_up_to_the_same(script):
    def agent(client):
        raw = client.chat.completions.with_raw_response.create(
            model="any", messages=[user("Go.")], tools=[ADD]
        )
        with client.chat.completions.stream(
            model="any",
            messages=[user("Go.")],
            tools=[{**ADD, "function": ADD["function"] | {"strict": True}}],
            stream_options={"include_usage": True},
        ) as stream:
            return ChatCompletion.model_validate_json(raw.text), stream.get_final_completion()

    for reply in in_one_episode(agent):
        (choice,) = reply.choices
        assert (choice.finish_reason, choice.message.content, choice.message.reasoning) == (
            "tool_calls",
            "So.",
            "Why.",
        )
        calls = choice.message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
        assert len({call.id for call in calls}) == 2
        assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
        assert reply.model == "any"


@pytest.mark.parametrize("streams", [False, True])
def test_responses_go_on_from_their_own_items_and_match_chat_completions(script, streams):
    def respond(client, items):
        settings = {
            "model": "any",
            "instructions": "Be brief.",
            "input": items,
            "tools": [FLAT_ADD],
        } | WITH_IDS
        if not streams:
            return Response.model_validate_json(client.responses.with_raw_response.create(**settings).text)
        with client.responses.stream(**settings) as stream:
            pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
            response = stream.get_final_response()
        assert "".join(pieces) == response.output_text
        return response

    def agent(client):
        first = respond(client, "Go.")
        items = [item.model_dump(exclude_none=True) for item in first.output]
        outputs = [
            {"type": "function_call_output", "call_id": item["call_id"], "output": "7"} for item in items[2:]
        ]
        second = respond(client, [user("Go."), *items, *outputs])
        return (
            first,
            second,
            chat(client, {"role": "system", "content": "Be brief."}, user("Go."), tools=[ADD], **WITH_IDS),
        )

    first, second, by_chat = in_one_episode(agent)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert first.prompt_token_ids == by_chat.prompt_token_ids
    earlier = first.prompt_token_ids + first.token_ids
    assert second.prompt_token_ids[: len(earlier)] == earlier
    assert (second.status, second.output_text) == ("completed", "One. Two. Three.")


def test_stop_texts_and_the_lowest_token_limit_are_obeyed(script):
    def agent(client):
        stopped = chat(client, stop=["Three", " Two"]).choices[0]
        lengths = [
            chat(client, **limit).usage.completion_tokens
            for limit in ({"max_tokens": 3}, {"max_completion_tokens": 4}, {"max_tokens": 999})
        ]
        cut = client.responses.create(model="any", input="Go.", max_output_tokens=5)
        return stopped, lengths, chat(client, max_tokens=12).choices[0], cut

    stopped, lengths, cut_choice, cut_response = in_one_episode(agent, max_turn_tokens=32)
    assert (stopped.message.content, stopped.finish_reason) == ("One.", "stop")
    assert lengths == [3, 4, 32]
    assert (cut_choice.finish_reason, cut_choice.message.content, cut_choice.message.reasoning) == (
        "length",
        "",
        "Hm.",
    )
    assert (cut_response.status, cut_response.usage.output_tokens) == ("incomplete", 5)


def test_the_run_decides_the_distribution_and_says_so_once(caplog):
    def run(**settings):
        texts = []

        def agent(client):
            texts.extend(choice.message.content for choice in chat(client, n=2, **settings).choices)
            return len(texts)

        assert train(agent).metrics[0]["turns"] == 2
        return sorted(texts)

    plain = run(temperature=1, top_p=1)
    assert "overridden" not in caplog.text
    assert run(temperature=0, top_p=0.01, seed=1) == plain
    assert len(set(plain)) == 4
    assert caplog.text.count("overridden") == 1


def test_no_token_is_forced(script, caplog):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}

    def agent(client):
        answered = [user("<tool_response>")]
        required = chat(client, *answered, tools=[ADD], tool_choice="required")
        return (
            required,
            chat(client, tools=[ADD], tool_choice="none"),
            chat(client, response_format=schema, **WITH_IDS),
        )

    required, forbidden, formatted = in_one_episode(agent)
    assert required.choices[0].message.tool_calls is None
    assert forbidden.choices[0].message.tool_calls is None
    assert formatted.choices[0].message.content == "One. Two. Three."
    assert '{"type": "integer"}' in words_for("qwen3").decode(formatted.prompt_token_ids)
    assert caplog.text.count("No token is forced") == 1


def test_bad_requests_get_errors_that_are_not_retried():
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]
    bad = {
        "context_length_exceeded": ("chat/completions", json.dumps({"messages": [user("x" * 4296)]})),
        "maximum context length": ("responses", json.dumps({"input": "x" * 4_000_000})),
        "not valid JSON": ("chat/completions", '{"messages": ['),
        "invalid_json": ("chat/completions", "[" * 100_000),
        "limit of 16 MiB": ("chat/completions", " " * (MAX_REQUEST_BYTES + 1)),
        "In messages:": ("chat/completions", '{"messages": []}'),
        "In messages.role": ("chat/completions", '{"messages": [{"role": "<|im_start|>", "content": "a"}]}'),
        "is not a PNG": ("chat/completions", json.dumps({"messages": [user(image)]})),
        "In max_tokens": ("chat/completions", json.dumps({"messages": [user("a")], "max_tokens": 0})),
        "In tools.function": (
            "chat/completions",
            json.dumps({"messages": [user("a")], "tools": [{"function": {}}]}),
        ),
        "not a row's to set": (
            "chat/completions",
            json.dumps({"messages": [user("a")], "chat_template_kwargs": {"chat_template": "x"}}),
        ),
        "whole history": ("responses", '{"input": "a", "previous_response_id": "resp_1"}'),
        "type function": ("responses", '{"input": "a", "tools": [{"type": "web_search"}]}'),
        "POST /v1/responses": ("embeddings", "{}"),
    }

    def agent(client):
        with httpx.Client(
            base_url=str(client.base_url), headers=client.auth_headers, trust_env=False
        ) as http:
            return {cause: http.post(route, content=body) for cause, (route, body) in bad.items()}

    for cause, response in in_one_episode(agent).items():
        assert response.status_code in (400, 404, 413), cause
        assert cause in response.text
        assert "429" not in response.text
        assert response.headers["x-should-retry"] == "false"


def test_arguments_that_no_tokenizer_can_take_stay_text():
    def nested(depth):
        return '{"a": ' + "[" * depth + "]" * depth + "}"

    def agent(client):
        replies = []
        for arguments in ('{"a": "\\ud83d"}', nested(190), nested(520)):
            call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
            result = {"role": "tool", "tool_call_id": "1", "content": "5"}
            messages = [user("Go."), {"role": "assistant", "tool_calls": [call]}, result]
            replies.append(client.chat.completions.create(model="policy", messages=messages, max_tokens=1))
        return replies

    assert [reply.usage.completion_tokens for reply in in_one_episode(agent)] == [1, 1, 1]


def test_only_the_key_of_an_open_episode_is_served_and_only_on_loopback_while_the_run_lasts():
    earlier, refusals, addresses = [], [], set()

    def agent(client, base_url, api_key):
        port = urlsplit(base_url).port
        connections = psutil.Process().net_connections()
        addresses.update(
            found.laddr for found in connections if found.status == "LISTEN" and found.laddr.port == port
        )
        for key in ["wrong", *earlier]:
            with pytest.raises(openai.AuthenticationError) as refusal:
                chat(client.with_options(api_key=key))
            refusals.append(refusal.value.code)
        earlier.append(api_key)
        assert client.models.list().data[0].id == "policy"
        return len(chat(client).choices[0].message.content)

    run = train(agent, episode_concurrency=1, updates=2)
    assert [line["episode_failures"] for line in run.metrics] == [0, 0]
    assert len(set(earlier)) == 4
    assert refusals == ["invalid_api_key"] * 10
    (address,) = addresses
    assert address.ip == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_a_request_that_was_sent_again_counts_once(monkeypatch):
    may_answer, real_step = threading.Event(), Dispatcher.step

    def step(self):
        if may_answer.wait(0.01):
            real_step(self)

    monkeypatch.setattr(Dispatcher, "step", step)
    lengths = []

    def agent(client):
        impatient = client.with_options(timeout=0.1, max_retries=0)
        for text in ("Asked again.", "Given up."):
            with pytest.raises(openai.APITimeoutError):
                chat(impatient, user(text))
        time.sleep(0.1)  # The server has to hear that the client hung up.
        may_answer.set()
        unmarked = chat(client, user("Asked again."))
        marked = chat(client, user("Asked again."), extra_headers={"x-stainless-retry-count": "1"})
        assert marked.id == unmarked.id
        lengths.append(unmarked.usage.completion_tokens)
        return 1

    (metrics,) = train(agent, group_size=1, advantage="reinforce++").metrics
    assert (metrics["turns"], [metrics["completion_length"]]) == (1, lengths)
