"""Shrinks the default config of any causal model of transformers, and keeps each kind of layer that it has."""

import torch
import transformers

VOCAB = 96


def _each(value: object, names: str) -> dict:
    return dict.fromkeys(names.split(), value)


_SIZES = {
    **_each(VOCAB, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size output_vocab_size"),
    **_each(32, "hidden_size d_model n_embd emb_dim embedding_size embed_dim word_embed_proj_dim lru_width"),
    **_each(32, "input_embedding_size output_embedding_size embedding_dim attention_hidden_size out_hidden_size"),
    **_each(24, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner dff dim_ff d_inner"),
    **_each(24, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mlp_dim"),
    **_each(24, "first_dense_intermediate_size mlp_only_intermediate_size feed_forward_size"),
    **_each(16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **_each(16, "moe_shared_expert_intermediate_size expert_ffn_hidden_size router_hidden_size"),
    **_each(4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    **_each(4, "decoder_attention_heads encoder_attention_heads"),
    **_each(2, "num_key_value_heads num_kv_heads swa_num_key_value_heads"),
    **_each(8, "head_dim d_head dim_head kv_channels swa_head_dim global_head_dim v_head_dim qk_rope_head_dim"),
    **_each(8, "qk_nope_head_dim index_head_dim query_pre_attn_scalar hidden_size_per_layer_input laurel_rank"),
    **_each(16, "q_lora_rank kv_lora_rank o_lora_rank qk_head_dim"),
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts zero_expert_num"),
    **_each(1, "n_group topk_group n_groups mamba_n_groups mamba_ngroups encoder_layers first_k_dense_replace"),
    **_each(1, "num_dense_layers num_expert_group depth"),
    **_each(4, "sliding_window sliding_window_size window_size attention_window_size"),
    **_each(8, "linear_key_head_dim linear_value_head_dim linear_head_dim state_size ssm_state_size mamba_d_state"),
    **_each(2, "linear_num_key_heads"),
    **_each(4, "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads time_step_rank mamba_dt_rank"),
    **_each(16, "mamba_d_head mamba_head_dim"),
    **_each(8, "chunk_size mamba_chunk_size"),
    **_each(64, "max_position_embeddings n_positions max_target_positions max_seq_len mamba_d_ssm"),
    **_each(0, "num_kv_shared_layers num_nextn_predict_layers num_mtp_layers"),
}
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_MOST_LAYERS = 4

_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_CONVOLUTIONS = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"], "n_mamba_heads": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_OWN: dict[str, dict] = {
    **_each({"head_dim": 8}, "hunyuan_v1_dense hunyuan_v1_moe ministral"),
    **_each(_CONVOLUTIONS, "lfm2 lfm2_moe"),
    **_each(_ROUTED, "deepseek_v2 dots1"),
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    },
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "mamba2": {"head_dim": 16},
    "moshi": {"sliding_window": 32},
    "nemotron": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {**_ZAMBA, "attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {**_ZAMBA, "num_key_value_heads": 4, "attention_hidden_size": 64, "kv_channels": 8},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a model needs beside the sizes above, to be valid or to have its special layers at this depth."""


def tiny_config(kind: str, **changes: object) -> transformers.PreTrainedConfig:
    default = transformers.CONFIG_MAPPING[kind]()
    return type(default)(**{**_shrunk(default), **_OWN.get(kind, {}), **changes})


def _shrunk(default: transformers.PreTrainedConfig) -> dict:
    fields = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    sizes = {name: _SIZES[name] for name, value in fields.items() if name in _SIZES and type(value) is int}
    if "kv_lora_rank" in sizes:  # Latent attention makes a key for each head.
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    if "is_decoder" in fields:
        sizes["is_decoder"] = True
    for name, value in fields.items():
        if "token_i" in name and isinstance(value, int | list):
            sizes[name] = value if isinstance(value, int) and value < VOCAB else VOCAB - 1
        elif isinstance(value, transformers.PreTrainedConfig):
            sizes[name] = type(value)(**{**_shrunk(value), **_OWN.get(value.model_type, {})})
    for name in _LAYERS:
        if type(depth := fields.get(name)) is int:
            lists = {key: x for key, x in fields.items() if isinstance(x, list | tuple) and len(x) == depth > 4}
            kinds = [[str(each[at]) for each in lists.values()] for at in range(depth)]
            kept = [at for at in range(depth) if kinds[at] not in kinds[:at]][:_MOST_LAYERS]
            kept = kept if len(kept) > 1 else [0, 0]
            sizes |= {name: len(kept), **{key: [each[at] for at in kept] for key, each in lists.items()}}
    return sizes


@torch.no_grad()
def tiny_model(kind: str, **changes: object) -> transformers.PreTrainedModel:
    """Its weights are large and all different, so that every part of it shows in the logits."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(kind, **changes), attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.1 if weight.ndim < 2 else min(0.3, weight.shape[-1] ** -0.5))
    return model.eval()
