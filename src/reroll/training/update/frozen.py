"""A second model, which is never trained, and scores the tokens that the policy wrote."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from reroll.distributed import ranks
from reroll.errors import InputError
from reroll.models.language_model import LanguageModel
from reroll.models.loading.source import ModelSource, open_source
from reroll.models.loading.trained import meta_model
from reroll.models.memory.out_of_memory import MicroBatchSize
from reroll.models.selfcheck.scoring import selfcheck_scoring
from reroll.models.setup import ModelSetup
from reroll.models.vision.processor import with_tiles_within
from reroll.records import TokenGroup
from reroll.runs.folder import is_replaced_by_run


class FrozenModel:
    """A teacher or a reference model. It is checked when it is opened, and has no weights until `load`."""

    def __init__(self, source: ModelSource, setup: ModelSetup, longest: int | None) -> None:
        self.source = source
        self._placement = setup.placement
        self._longest = longest

    @classmethod
    def open(cls, spec: Any, option: str, setup: ModelSetup, longest: int, out: Path) -> "FrozenModel":
        """Find the model that an option names, and check that it can score the policy's tokens.

        `longest` is the most tokens in a sequence of this run, and `out` is the run's folder.
        """
        policy = setup.source
        # A model from Python may come without a tokenizer, and is then taken to share the policy's.
        has_files = isinstance(spec, str) or getattr(spec, "name_or_path", None)
        tokenizer = None if has_files else policy.tokenizer
        source = open_source(spec, tokenizer, option, trust_remote_code=setup.config.device.trust_remote_code)
        source.require_causal(option)
        _check_vocabulary(source, policy, option)
        if policy.expects_images and source.placeholder_id is None:
            raise InputError(
                f"{option}: the data has images, and {source.name} cannot see them. Name one that can."
            )
        if source.placeholder_id is not None and setup.config.max_pixels:
            source = replace(
                source, processor_files=with_tiles_within(source.processor_files, setup.config.max_pixels)
            )
        source = replace(source, expects_images=policy.expects_images)
        if Path(source.base).is_absolute() and is_replaced_by_run(Path(source.base), out):
            raise InputError(f"out: the run would replace the base of its {option}. Name another folder.")
        if source.context is not None and source.context < longest:
            raise InputError(
                f"{option}: {source.name} reads {source.context} tokens, and this run needs {longest}. "
                "Lower max_new_tokens or max_prompt_tokens."
            )
        return cls(source, setup, longest)

    def count_weights(self) -> int:
        """The number of the model's weights, counted without loading them."""
        return int(meta_model(self.source, trainable=False).num_parameters())

    def load(self, micro_batch_size: MicroBatchSize) -> None:
        """Load the weights onto the policy's device, and turn on the kernels that pass their checks."""
        self._micro_batch_size = micro_batch_size
        self._model = self._placement.load(partial(LanguageModel, self.source, longest=self._longest))
        selfcheck_scoring(self._model)

    def fingerprint(self) -> str | None:
        """A digest of the weights. A sharded model has none, since it would change with the number of ranks."""
        return None if self._model.is_sharded else self._model.fingerprint(rounded=True)

    def log_probs(self, groups: list[TokenGroup], temperature: float) -> Tensor:
        """The log-prob of every trained token, in float64 on the CPU."""
        if self.source.placeholder_id is None and any(group.has_images for group in groups):
            raise InputError(
                f"An episode has an image, and {self.source.name} cannot see it. Name a model that can."
            )
        readable = [_within_vocabulary(group, self.source.vocab_size) for group in groups]
        token_count = sum(sum(group.lengths) for group in groups)

        def score(max_tokens: int) -> Tensor:
            micro_batches = self._model.micro_batches(readable, max_tokens)
            return self._model.log_probs(micro_batches, token_count, temperature)

        # Each rank scores only some of the tokens and has zeros for the rest, so the sum over ranks has them all.
        logp = self._micro_batch_size.run(score)
        return ranks.all_reduce(logp.cpu()).double()


def _within_vocabulary(group: TokenGroup, vocab_size: int) -> TokenGroup:
    """The group with each completion token that lies beyond a vocabulary replaced by that vocabulary's last.

    The policy may have more embeddings than another model of its family, as padding, and may draw one of those.
    """
    completions = []
    for ids in group.completions:
        completions.append([min(token, vocab_size - 1) for token in ids])
    return replace(group, completions=completions)


def _check_vocabulary(source: ModelSource, policy: ModelSource, option: str) -> None:
    """Refuse a model whose tokenizer does not give each of the policy's tokens the same id."""
    vocabulary = source.tokenizer.get_vocab()
    for token, index in policy.tokenizer.get_vocab().items():
        if vocabulary.get(token) != index:
            raise InputError(
                f"{option}: {source.name} has another tokenizer than {policy.name}: the token {token!r} is number "
                f"{index} for the policy, and {vocabulary.get(token, 'missing')} there. Use one of its family."
            )
