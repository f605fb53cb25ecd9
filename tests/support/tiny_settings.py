"""What a tiny model of a type needs beyond the rules of tiny_models.py, wherever that config occurs."""

_MIXED = ["sliding_attention", "full_attention"]
_SHARED_KV = {"num_hidden_layers": 4, "layer_types": _MIXED * 2, "num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_STAGES = ("depths", "num_heads", "num_groups")

OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "chameleon": {"vocabulary_map": {"<image>": 127}},
    "cohere_compass_text": {
        "rope_parameters": {kind: _ROPE | {"mrope_section": [3, 3, 2]} for kind in _MIXED}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "dense"]},
    "dory": {"initializer_range": 1.0},  # it divides its queries by this, and rounding would decide the rest
    "emu3": {"vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [32, 32],
    },
    "esm": {"vocab_size": 128, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "florence_vision": {"embed_dim": [16] * 4} | dict.fromkeys(_STAGES, (1, 1, 1, 1)),
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 64, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SHARED_KV | {"per_layer_config": {}},
    "glm5_next_text": {"index_kpool": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimi": {"codebook_dim": 64},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "qwen2_5_omni_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "wavtokenizer": {"codebook_dim": 64},
    "xmod": {"default_language": "en_XX"},
}
