"""A sequence classifier as a reward. It reads text, through its own tokenizer and template."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reroll.conversation.encoder import Encoder
from reroll.conversation.settings import ChatSettings
from reroll.errors import InputError, nearest
from reroll.images.marks import without_images
from reroll.models.classifier import Classifier
from reroll.models.config import DeviceConfig
from reroll.models.devices import Placement
from reroll.models.loading.source import open_source
from reroll.models.loading.trained import meta_model
from reroll.models.memory.out_of_memory import MicroBatchSize
from reroll.models.memory.planning import CPU_MICRO_BATCH_TOKENS
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.records import Example, Text
from reroll.rewards.base import Reward, RewardBatch
from reroll.runs.folder import INFO, Run
from reroll.terminal import log

# This is enough to keep a GPU busy, beside a policy that takes most of its memory.
_GPU_MICRO_BATCH_TOKENS = 8192


class ModelReward(Reward):
    name = "model"

    def __init__(self, model: Any, device: DeviceConfig) -> None:
        """Check a classifier without loading its weights. `model` is NAME, NAME#LABEL or a loaded classifier."""
        label = ""
        if isinstance(model, str):
            model, _, label = model.partition("#")
            if not model:
                raise InputError("reward: `model:` names no model. Write model:NAME_OR_FOLDER.")

        self._device = device
        self._source = open_source(model, option="reward", trust_remote_code=device.trust_remote_code)
        if not self._source.is_classifier:
            raise InputError(
                f"reward: {self._source.name} is not a sequence classifier. Train one with `reroll reward-model`."
            )
        self._label_index = _label_index(label, self._source.config.id2label, self._source.name)
        self._saved_chat_settings = self._source.chat_settings
        self._has_chat_data = False
        self._has_warned = False

    def check(self, examples: Sequence[Example]) -> None:
        """Note whether any prompt is a chat, which decides how the classifier's texts are written."""
        if any(not isinstance(example.prompt, str) for example in examples):
            self._has_chat_data = True
        self.note_unseen_images(examples)

    def load(self) -> None:
        """Load the classifier onto its device, and choose its kernels and the size of its micro-batches."""
        self._classifier = Placement.choose(self._device).load(partial(Classifier, self._source))
        selfcheck_scoring(self._classifier)
        is_on_gpu = self._classifier.device.type == "cuda"
        default_tokens = _GPU_MICRO_BATCH_TOKENS if is_on_gpu else CPU_MICRO_BATCH_TOKENS
        self._micro_batch = MicroBatchSize(self._device.given_micro_batch_tokens or default_tokens)
        self._encoders: dict[bool, Encoder] = {}

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Score with a classifier whose weights are all on this rank, until the block ends."""
        sharded = self._classifier
        with sharded.unsharded() as whole:
            self._classifier = whole
            try:
                yield
            finally:
                self._classifier = sharded

    def metadata(self) -> dict[str, Any]:
        """Return the reward model's name, its size and its held-out accuracy, for the run folder."""
        name = self._source.name
        weightless = meta_model(self._source, classifier=True, trainable=False)
        parameters = weightless.base_model.num_parameters()
        accuracy = _held_out_accuracy(Path(name))
        return {"reward_model": {"name": name, "parameters": parameters, "accuracy": accuracy}}

    def fingerprint(self) -> str | None:
        # A sharded model's digest would change with the number of ranks.
        return None if self._classifier.is_sharded else self._classifier.fingerprint(rounded=True)

    @torch.no_grad()
    def score(self, batch: RewardBatch) -> list[float | None]:
        """Run the classifier on each prompt with its completion. An empty text, or no finite output, gives None."""
        completed_examples = [
            replace(example, prompt=_text_only(example.prompt), completion=_text_only(completion), images=())
            for example, completion in zip(batch.examples, batch.completions, strict=True)
        ]
        texts = self._encoder(batch.as_chat).wholes(completed_examples)
        texts = self._cut_to_fit(texts, batch)

        rows_with_text = [row for row, text in enumerate(texts) if text]
        outputs = self._classify([texts[row] for row in rows_with_text], batch.group_size)

        scores: list[float | None] = [None] * len(texts)
        for row, output in zip(rows_with_text, outputs, strict=True):
            if math.isfinite(output):
                scores[row] = output
        return scores

    def _classify(self, texts: list[list[int]], group_size: int) -> list[float]:
        """Return the classifier's score of each tokenised text, working in micro-batches that fit in memory."""
        groups = self._classifier.groups(texts, group_size)

        def run_micro_batches(max_tokens: int) -> list[tuple[list[int], torch.Tensor]]:
            results = []
            for micro_batch in self._classifier.scorer.pack(groups, max_tokens):
                logits = self._classifier.logits(micro_batch)
                results.append((micro_batch.row_indices, self._scores_from(logits)))
            return results

        # Packing reorders the texts, so each score goes back to its text's place.
        scores = [math.nan] * len(texts)
        for rows, values in self._micro_batch.run(run_micro_batches):
            for row, value in zip(rows, values.tolist(), strict=True):
                scores[row] = value
        return scores

    def _encoder(self, as_chat: bool) -> Encoder:
        """Return the cached encoder that turns a prompt and its completion into the reward model's tokens.

        A reward model that reroll trained has saved its chat settings, and uses those. Any other gets plain prompts as
        chat messages if the policy does, which `as_chat` says, and if it has a chat template.
        """
        if as_chat not in self._encoders:
            source = self._source
            wraps_prompts = as_chat and bool(source.tokenizer.chat_template)
            settings = self._saved_chat_settings or ChatSettings(wrap_plain_prompts=wraps_prompts)
            encoder = Encoder(source.tokenizer, source.stop_ids, settings, self._has_chat_data, source.name)
            self._encoders[as_chat] = encoder
        return self._encoders[as_chat]

    def _scores_from(self, logits: torch.Tensor) -> torch.Tensor:
        """Turn logits of shape (texts, labels) into scores: a single output as it is, or the label's probability."""
        if self._label_index is None:
            return logits[:, 0]
        are_labels_independent = self._source.config.problem_type == "multi_label_classification"
        probabilities = logits.sigmoid() if are_labels_independent else logits.softmax(-1)
        return probabilities[:, self._label_index]

    def _cut_to_fit(self, texts: list[list[int]], batch: RewardBatch) -> list[list[int]]:
        """Cut the beginning off each text that is too long for the classifier, since the completion is at its end."""
        limit = self._classifier.max_text_tokens
        if limit is None:
            return texts
        too_long = sum(len(text) > limit for text in texts)
        if not too_long:
            return texts

        batch.logged[f"{self.name}/cut"] = too_long
        if not self._has_warned:
            self._has_warned = True
            message = (
                "%s reads %d tokens, so %d of %d texts lost their beginning. "
                "The metric %s/cut counts them from here on."
            )
            log.warning(message, self._source.name, limit, too_long, len(texts), self.name)

        # The first token stays, since it may be one that the model expects, such as [CLS].
        tail_length = limit - 1
        return [text if len(text) <= limit else text[:1] + text[-tail_length:] for text in texts]


def _label_index(label: str, id2label: dict[Any, Any], model_name: str) -> int | None:
    """Find which of a classifier's outputs has this label, in any case. Return None if it has only one output."""
    indices = {str(name): int(index) for index, name in id2label.items()}
    if label in indices:
        matches = [indices[label]]
    else:
        matches = [index for name, index in indices.items() if name.lower() == label.lower()]

    has_several_outputs = len(indices) > 1
    if not matches and (label or has_several_outputs):
        raise InputError(
            f"reward: {model_name} has the labels {', '.join(indices)}.{nearest(label, indices)} "
            f"Name the one to raise, as model:{model_name}#{list(indices)[-1]}."
        )
    return matches[0] if has_several_outputs else None


def _held_out_accuracy(model_folder: Path) -> float | None:
    """Return the accuracy in the last evaluation of the reroll run that made this model, if there is one."""
    run_folder = model_folder.parent
    if model_folder.name != "model" or not (run_folder / INFO).exists():
        return None
    evaluations = Run.open(run_folder).evaluations
    return evaluations[-1].get("accuracy") if evaluations else None


def _text_only(text: Text) -> Text:
    return text if isinstance(text, str) else [without_images(message) for message in text]
