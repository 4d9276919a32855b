"""A vLLM server's routes: token ids in and out, and new weights from a folder that both sides can read."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from reroll.errors import InputError, RerollError, first_line
from reroll.images.tokens import has_images
from reroll.models.loading.source import ModelSource
from reroll.records import Prompt
from reroll.sampling.interface import Groups, Request, SamplingParams
from reroll.sampling.stopping import StopCriteria
from reroll.urls import check_url

KEY_VARIABLE = "VLLM_API_KEY"
HOW_TO_START = "Start it with the command that `reroll serve-command` prints"
_COMPLETIONS_ROUTE = "/v1/completions"
_REQUESTS_AT_ONCE = 256
_MAX_STOPS = 4  # vLLM refuses more by default. Rows are cut here at the others.


class Unavailable(RerollError):
    """The server failed in a way that waiting, or pushing the weights again, may mend."""


class _Choice(NamedTuple):
    """One completion as the server drew it."""

    ids: list[int]
    logp: list[float]

    @property
    def is_complete(self) -> bool:
        """Whether there is at least one token, and a finite log-prob for each."""
        return 0 < len(self.ids) == len(self.logp) and math.isfinite(sum(self.logp))


def is_tied(source: ModelSource) -> bool:
    """Whether a model's output head shares its weights with its embeddings."""
    return bool(getattr(source.config.get_text_config(), "tie_word_embeddings", False))


class VllmClient:
    def __init__(self, url: str, timeout: float, is_lora: bool) -> None:
        import openai  # It takes a second to import, and most runs have no server.

        self.url = check_url(url, "sampler", KEY_VARIABLE)
        self.timeout = timeout
        self.is_lora = is_lora
        self._openai = openai
        self._root_url = self.url.removesuffix("/v1")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=os.environ.get(KEY_VARIABLE) or "none",
            timeout=timeout,
            max_retries=0,  # A failure may be a restart, after which the weights must be pushed first.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self._model_name = ""
        self._adapter_name = ""

    def connect(self, source: ModelSource, params: SamplingParams, prompts: Sequence[Prompt]) -> None:
        """Learn the name of the server's model, and refuse a server that could not sample for this run."""
        _refuse_images(prompt.ids for prompt in prompts)
        card = self._base_model_card()
        self._model_name = card["id"]

        needed_tokens = max(len(prompt.ids) for prompt in prompts) + params.max_new_tokens
        server_tokens = card.get("max_model_len")
        if server_tokens and needed_tokens > server_tokens:
            raise InputError(
                f"sampler: the server reads {server_tokens} tokens, and this run needs {needed_tokens}. "
                "Raise its --max-model-len."
            )

        served_folder = card.get("root") or ""
        if is_tied(source) and not self.is_lora and not _is_untied(served_folder):
            raise InputError(
                f"sampler: the server's model ties its output head to its embeddings, and vLLM would keep the old "
                f"head after every update. {HOW_TO_START}, which serves an untied copy."
            )

    def load(self, folder: Path) -> None:
        """Have the server sample from the adapter or the full weights in `folder` from now on."""
        if self.is_lora:
            self._load_adapter(folder)
            return
        self._post("/pause?mode=wait")  # This also clears the server's cache of prefixes.
        try:
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self._post("/collective_rpc", call)
        finally:
            self._post("/resume")

    def complete(self, requests: Sequence[Request], params: SamplingParams, source: ModelSource) -> Groups:
        """Draw a group of completions for each request, with many calls to the server at once.

        Each request is a call with its own seed, since a prompt that is twice in one call gets one group twice.
        """
        _refuse_images(request.prompt for request in requests)
        criteria = StopCriteria(source.tokenizer, source.stop_ids, params)
        threads = ThreadPoolExecutor(min(_REQUESTS_AT_ONCE, len(requests)))
        try:
            replies = list(threads.map(lambda request: self._draw(request, params, source), requests))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait on a silent server.

        groups: Groups = []
        for request, choices in zip(requests, replies, strict=True):
            groups.append([criteria.cut(request.prompt, ids, logp, request.stop) for ids, logp in choices])
        return groups

    def close(self) -> None:
        self._client.close()

    def _base_model_card(self) -> dict[str, Any]:
        """Return what the server says of its model. It also lists adapters, each of which has a parent."""
        try:
            with self._failing_as_unavailable():
                cards = [card.to_dict() for card in self._client.models.list()]
                return next(card for card in cards if not card.get("parent"))
        except Unavailable as error:
            message = f"sampler: no vLLM server answers at {self.url} ({error}). {HOW_TO_START}."
            raise InputError(message) from None

    def _draw(self, request: Request, params: SamplingParams, source: ModelSource) -> list[_Choice]:
        """Ask the server for one request's completions, and raise `Unavailable` if its reply lacks any part."""
        reply = self._post(_COMPLETIONS_ROUTE, self._completions_body(request, params, source))
        with self._failing_as_unavailable():
            entries = sorted(json.loads(reply)["choices"], key=lambda entry: entry["index"])
            choices = [_Choice(entry["token_ids"], entry["logprobs"]["token_logprobs"]) for entry in entries]
            if len(choices) != request.count or not all(choice.is_complete for choice in choices):
                raise ValueError("completions or log-probs are missing")
        return choices

    def _completions_body(
        self, request: Request, params: SamplingParams, source: ModelSource
    ) -> dict[str, Any]:
        """Return the JSON body that asks vLLM for a request's completions, as token ids with their log-probs."""
        stop_texts = [text for text in params.stop + request.stop if text]
        return {
            "model": self._adapter_name or self._model_name,
            "prompt": request.prompt,
            "n": request.count,
            "seed": request.seed,
            "max_tokens": request.limit_within(params.max_new_tokens),
            "temperature": params.temperature,
            # The server's own defaults for these four must not change the distribution.
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop": stop_texts[:_MAX_STOPS],
            "stop_token_ids": sorted(source.stop_ids),
            "ignore_eos": True,  # Only the run's own stop tokens end a row.
            "logprobs": 0,  # This asks for the drawn token's log-prob, and no other's.
            "return_token_ids": True,
        }

    def _load_adapter(self, folder: Path) -> None:
        """Load the adapter in `folder` in place of the last one. It takes the folder's name, as vLLM caches by name."""
        new_name = folder.name
        names_to_unload = {self._adapter_name, new_name} - {""}
        for name in names_to_unload:
            with suppress(RerollError):  # The server may never have had it, or may have restarted.
                self._post("/v1/unload_lora_adapter", {"lora_name": name})
        self._post("/v1/load_lora_adapter", {"lora_name": new_name, "lora_path": str(folder)})
        self._adapter_name = new_name

    def _post(self, route: str, body: dict[str, Any] | None = None) -> str:
        """Send a JSON body to one of the server's routes, and return the text of its reply."""
        # A server that has restarted answers 404 for the adapter that it has lost. Elsewhere, 404 is for the route.
        with self._failing_as_unavailable(may_be_missing=route == _COMPLETIONS_ROUTE):
            return self._client.post(self._root_url + route, body=body, cast_to=str)

    @contextmanager
    def _failing_as_unavailable(self, may_be_missing: bool = True) -> Iterator[None]:
        """Within this, a failure that a retry may mend raises `Unavailable`, and any other refusal `InputError`.

        A status of 404 is worth a retry only with `may_be_missing`.
        """
        try:
            yield
        except self._openai.APIStatusError as error:
            status = error.status_code
            if status >= 500 or status == 429 or (status == 404 and may_be_missing):
                raise Unavailable(f"status {status}") from None
            remedy = f"Put its key in {KEY_VARIABLE}" if status in (401, 403) else HOW_TO_START
            message = f"sampler: {error.request.url.path} was refused: {first_line(error)}. {remedy}."
            raise InputError(message) from None
        except self._openai.APIError as error:
            raise Unavailable(first_line(error)) from None
        except (AttributeError, KeyError, TypeError, ValueError, StopIteration) as error:
            raise Unavailable(f"a reply that is not vLLM's: {first_line(error)}") from None


def _refuse_images(prompts: Iterable[list[int]]) -> None:
    """Refuse prompts that have images. A server is sent only token ids, and would sample blind."""
    if any(map(has_images, prompts)):
        raise InputError(
            "sampler: a server cannot be sent images. Remove the option, to sample in this process."
        )


def _is_untied(served_folder: str) -> bool:
    """Whether a model's folder can be read from here, and its config gives the output head weights of its own."""
    try:
        config = json.loads(Path(served_folder, "config.json").read_bytes())
        return config["tie_word_embeddings"] is False
    except (OSError, ValueError, KeyError):
        return False
