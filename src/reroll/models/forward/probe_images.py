"""Finding out whether a model's images give on the fast path what they give in its own forward pass."""

from dataclasses import replace

import numpy as np
import PIL.Image
import torch

from reroll.conversation.images import ImageEncoder
from reroll.errors import BadRow, InputError, first_line
from reroll.images.image import Image
from reroll.models import compat
from reroll.models.forward import mixers
from reroll.models.forward.findings import Findings
from reroll.models.forward.packing import NO_TOKEN_LIMIT
from reroll.models.forward.runtime import Runtime
from reroll.models.forward.scorers import PackedScorer, RowScorer
from reroll.models.loading.messages import quietly
from reroll.records import TokenGroup
from reroll.terminal import log

# The image is wider than high, so that its rows and its columns cannot be confused.
_IMAGE_SHAPE = (64, 192, 3)
# How far two right answers may differ, as a share of their norm.
_HALF_TOLERANCE = 0.1
_FULL_TOLERANCE = 2e-3


def probe_images(runtime: Runtime) -> Findings:
    """Return the ways in which a model may run, now that it is to see images. If it leaves the fast path, say why."""
    findings = runtime.findings
    obstacle = _obstacle_to_packed_images(runtime)
    if obstacle is None:
        return findings

    mixers.give_back(runtime.module)
    if findings.own_attention:
        compat.set_attention_implementation(runtime.module.config, findings.own_attention)
    log.warning(
        "With images, %s takes the general path, which is exact but much slower: %s.",
        runtime.source.name,
        obstacle,
    )
    return Findings(obstacles=(*findings.obstacles, obstacle))


@torch.no_grad()
def _obstacle_to_packed_images(runtime: Runtime) -> str | None:
    """Return why a model's images cannot take the fast path, or None if they can.

    Every state of a row is compared, those of its image too. An `InputError` says that the model cannot read it at all.
    """
    assert runtime.tower is not None
    is_known_family = runtime.tower.family is not None
    # A model that will be sharded is still on the host.
    placement = replace(runtime.placement, device=runtime.module.device)
    runtime = replace(runtime, placement=placement, is_compiled=False)
    try:
        group = _group_with_an_image(runtime)
        with runtime.plainly(), quietly():
            expected = _hidden_states(RowScorer(runtime), group)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"model: reroll cannot give {runtime.source.name} an image ({first_line(error)}). "
            "Use a model of another family, or data without images."
        ) from None

    if not is_known_family:
        return "reroll does not know how its family reads images"
    if not runtime.findings.can_pack:
        return "only packed sequences take an image's features"
    try:
        actual = _hidden_states(PackedScorer(runtime), group)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it cannot take an image's features ({first_line(error)})"

    tolerance = _HALF_TOLERANCE if runtime.compute_dtype.itemsize == 2 else _FULL_TOLERANCE
    is_close = (actual - expected).norm() <= tolerance * expected.norm()
    return None if is_close else "an image's features change its outputs"


def _group_with_an_image(runtime: Runtime) -> TokenGroup:
    """Make one row of a picture of noise between some words, in which every token but the first is scored."""
    assert runtime.tower is not None
    source = runtime.source
    noise = np.random.default_rng(0).integers(256, size=_IMAGE_SHAPE, dtype=np.uint8)
    images = [Image.from_picture(PIL.Image.fromarray(noise))]
    encoder = ImageEncoder(source.name, runtime.tower.processor)
    text = encoder.expanded(f"a b {encoder.token} c d e", images)
    ids = encoder.with_images(source.tokenizer.encode(text, add_special_tokens=False), images)
    if source.context and len(ids) > source.context:
        raise BadRow("one does not fit in its context")
    return TokenGroup(prompt=ids[:1], completions=[ids[1:]])


def _hidden_states(scorer: PackedScorer | RowScorer, group: TokenGroup) -> torch.Tensor:
    (batch,) = scorer.pack([group], NO_TOKEN_LIMIT)
    return scorer.hidden_states(batch).float()
