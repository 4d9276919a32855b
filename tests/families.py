"""Tiny configs of the model families in use today, each with whatever sets its family apart turned on."""

from typing import NamedTuple


class Family(NamedTuple):
    title: str
    is_fast: bool
    settings: dict  # of its config. `tiny.model(model_type)` builds it.


SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_MHA = SHAPE | {"num_key_value_heads": 4}
GQA = SHAPE | {"num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = GQA | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GRANITE = {
    "logits_scaling": 0.5, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "embedding_multiplier": 3.0,
}  # fmt: skip
# The last two layers read the keys and values of the first two.
_SHARING = _WINDOWED | {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 260, "final_logit_softcapping": 2.0,
}  # fmt: skip
_DELTA_NET = GQA | {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8,
}  # fmt: skip
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
_LATENT = {
    "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1,
    "first_k_dense_replace": 1,
}  # fmt: skip
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}

# By `model_type`.
FAMILIES = {
    "llama": Family("Llama", True, GQA),
    "qwen2": Family("Qwen2.5", True, GQA | {"tie_word_embeddings": True}),
    "qwen3": Family("Qwen3", True, GQA),
    "smollm3": Family("SmolLM3", True, GQA | {"no_rope_layers": [1, 0]}),
    "mistral": Family("Mistral", True, GQA | {"sliding_window": 4}),
    "phi3": Family(
        "Phi-3 and Phi-4-mini",
        True,
        GQA | {"sliding_window": 4, "rope_parameters": _LONGROPE, "original_max_position_embeddings": 256},
    ),
    "olmo3": Family("OLMo 3", True, _WINDOWED),
    "gemma2": Family(
        "Gemma 2",
        True,
        _WINDOWED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 2},
    ),
    "gemma3_text": Family("Gemma 3", True, _WINDOWED | {"sliding_window": 37}),
    "gemma3n_text": Family(
        "Gemma 3n", True, _SHARING | {"laurel_rank": 4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
    ),
    "gemma4_text": Family("Gemma 4", True, _SHARING | {"global_head_dim": 16}),
    "granite": Family("Granite", True, GQA | _GRANITE),
    "cohere2": Family("Command R7B", True, _WINDOWED | {"logit_scale": 0.5}),
    "qwen3_moe": Family("Qwen3-MoE", True, GQA | _EXPERTS),
    "mixtral": Family("Mixtral", True, GQA | _LOCAL_EXPERTS),
    "olmoe": Family("OLMoE", True, _MHA | {"num_experts": 4, "num_experts_per_tok": 2}),
    "granitemoe": Family("GraniteMoE", True, GQA | _GRANITE | _LOCAL_EXPERTS),
    "gpt_oss": Family("GPT-OSS", True, _WINDOWED | _LOCAL_EXPERTS),
    "deepseek_v3": Family("DeepSeek-V3", True, _MHA | _LATENT),
    "lfm2": Family("LFM2", True, GQA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "lfm2_moe": Family(
        "LFM2-MoE",
        True,
        GQA | _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "conv_bias": True},
    ),
    "qwen3_5_text": Family("Qwen3.5", True, _DELTA_NET),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE", True, _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3_next": Family("Qwen3-Next", True, _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "granitemoehybrid": Family(
        "Granite 4 hybrid",
        False,
        GQA | _GRANITE | _LOCAL_EXPERTS | _MAMBA
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
    "falcon_h1": Family("Falcon-H1", False, GQA | _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5}),
    "nemotron_h": Family(
        "Nemotron-H",
        False,
        {
            "hidden_size": 32, "hybrid_override_pattern": "M*-", "num_attention_heads": 4, "num_key_value_heads": 2,
            "head_dim": 8, "intermediate_size": 48, "mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4,
            "n_groups": 2, "chunk_size": 16,
        },
    ),
    "mamba": Family("Mamba", False, {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}  # fmt: skip
