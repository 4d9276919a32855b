"""The rules that decide which of a model's weights a run holds and trains.

A checkpoint has only the trained weights, so it opens only under the rules that its run began with. A new run has the
defaults, and `migrations.py` gives those of a stored run.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightRules:
    # Vision and audio towers are loaded, and then wait on the host. If not, the model is read as a causal language
    # model, and any towers that this includes stay in it and are trained.
    sets_towers_aside: bool = True
    # A tower is also found beside a part named `text_model`, as in SmolVLM. If not, it stays in and is trained.
    knows_text_model: bool = True
    # LoRA adapts the layers that `lora_targets` names, or the text model's. If not, PEFT's `all-linear` chooses.
    chooses_lora_targets: bool = True
    # Layers that the caller froze in a model from Python stay frozen.
    keeps_frozen_layers: bool = True
    # An adapter that the model comes with keeps its precision, and is not rounded to that of its base.
    keeps_adapter_precision: bool = True
    # A PEFT model from Python goes on training its adapter where `lora_rank` is not given. If not, it is merged.
    continues_loaded_adapter: bool = True
