"""Images in half precision, with Triton's kernels and the decode step's fixed shapes."""

import pytest

import reroll
from tests.images import seeing
from tests.images.test_commands import RUN, by_tokens, rows


@pytest.mark.slow
@pytest.mark.parametrize("family", seeing.FAST)
@pytest.mark.parametrize(
    "weights", [{}, {"lora_rank": 4, "quantize": "4bit", "activation_checkpointing": True}]
)
def test_images_stay_on_the_fast_path_with_tritons_kernels_and_graphs(card, family, weights):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = seeing.save("model", family, **shape)
    options = RUN | weights | {"precision": "bf16", "compile": False, "reuse": 2, "kl_coef": 0.01}
    run = reroll.train(model=model, data=rows(2), reward=by_tokens, **options)
    assert run.info["fast_path"]
    assert set(run.info["tuned"].values()) == {"on"}
    assert "cuda_graphs" in run.info["tuned"]
    assert run.metrics[0]["sampler_gap"] < 0.03
