"""A tiny config of each architecture, in which every special feature acts. The parity tests use them too."""

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0}
_OPT = {"hidden_size": 32, "ffn_dim": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
_BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 40,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 60,
    "decoder_start_token_id": 2,
    "forced_eos_token_id": None,
}
_WHISPER = {
    **{name: value for name, value in _BART.items() if name not in ("max_position_embeddings", "forced_eos_token_id")},
    "num_mel_bins": 5,
    "max_source_positions": 70,
    "max_target_positions": 30,
    "begin_suppress_tokens": None,
    "tie_word_embeddings": False,
}
_GEMMA = {**_LLAMA, "head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 4, "tie_word_embeddings": False}
_NEOX = {name: value for name, value in _LLAMA.items() if name != "num_key_value_heads"}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "decoder_sparse_step": 2}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    # A random head's output can nearly cancel, and with the usual 1e-6 its norm then magnifies rounding a thousandfold.
    "rms_norm_eps": 1e-3,
}
_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 32.0, "original_max_position_embeddings": 8}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_LATENT = {
    **_LLAMA,
    **_GROUPED,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
}
_GEMMA4 = {
    **_LLAMA,
    "head_dim": 4,
    "global_head_dim": 16,
    "sliding_window": 4,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 64,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": False,
}
_MAMBA = {"mamba_num_heads": 6, "mamba_head_dim": 4, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8}
_QWEN4 = {
    **_LLAMA,
    **_DELTA_NET,
    "head_dim": 16,
    "layer_types": ["linear_attention", "indexed_attention"],
    "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]},
    "hc_count": 3,
    "hc_lowrank": 8,
    # With few heads, many groups would score exactly 0, and PyTorch breaks such ties in no stated order.
    "indexer_n_heads": 16,
    "indexer_head_dim": 12,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
_NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}

TINY = {
    "gpt2": ("gpt2", {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 60, "tie_word_embeddings": False}),
    "llama": ("llama", _LLAMA),
    "t5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 4}),
    "ministral": (
        "ministral",
        {**_LLAMA, "head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen2": ("qwen2", {**_LLAMA, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 16}),
    "opt": ("opt", {**_OPT, "max_position_embeddings": 60, "tie_word_embeddings": False}),
    "bart": ("bart", _BART),
    "mbart": ("mbart", {**_BART, "scale_embedding": True, "tie_word_embeddings": False}),
    "m2m_100": ("m2m_100", {**_BART, "tie_word_embeddings": False}),
    "whisper": ("whisper", _WHISPER),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", {**_GEMMA, "sliding_window_pattern": 2, "rope_local_base_freq": 30.0}),
    "gpt_neox": ("gpt_neox", {**_NEOX, "rotary_pct": 0.5}),
    "olmo2": ("olmo2", _LLAMA),
    "phi3": ("phi3", {**_LLAMA, "partial_rotary_factor": 0.75, "sliding_window": 6}),
    "smollm3": (
        "smollm3",
        {
            **_LLAMA,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 4,
            "tie_word_embeddings": False,
        },
    ),
    "mixtral": ("mixtral", {**_LLAMA, "num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {**_LLAMA, **_EXPERTS}),
    "qwen3_5": ("qwen3_5_text", {**_LLAMA, **_DELTA_NET, "head_dim": 16, "full_attention_interval": 2}),
    "olmo3": (
        "olmo3",
        {
            **_LLAMA,
            "sliding_window": 4,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {"full_attention": _YARN},
        },
    ),
    "granite": (
        "granite",
        {
            **_LLAMA,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 0.8,
        },
    ),
    "ministral3": ("ministral3", {**_LLAMA, "head_dim": 8, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.3}}),
    "gpt_oss": (
        "gpt_oss",
        {
            **_LLAMA,
            "head_dim": 8,
            "sliding_window": 4,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,
        },
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {
            **_LLAMA,
            **_DELTA_NET,
            **_EXPERTS,
            "head_dim": 16,
            "full_attention_interval": 2,
            "shared_expert_intermediate_size": 24,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {**_LATENT, "first_k_dense_replace": 1, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.6}},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", {**_LATENT, "q_lora_rank": None, "n_group": 1, "topk_group": 1}),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {**_GEMMA4, "layer_types": ["sliding_attention", "full_attention"], "attention_k_eq_v": True},
    ),
    "qwen4": ("qwen4_text", {**_QWEN4, "output_gate_type": "sigmoid"}),
    "qwen4_moe": ("qwen4_moe_text", {**_QWEN4, **_EXPERTS, **_NGRAMS, "shared_expert_intermediate_size": 24}),
    "nemotron_h": (
        "nemotron_h",
        {
            **_LLAMA,
            **_MAMBA,
            **_GROUPED,
            "num_hidden_layers": 4,
            "hybrid_override_pattern": "M-*E",
            "head_dim": 8,
            "moe_shared_expert_intermediate_size": 24,
            "moe_latent_size": 16,
        },
    ),
    "marian": ("marian", {**_BART, "activation_function": "swish", "scale_embedding": True}),
}
"""Each entry is a `model_type` and what its config sets."""
