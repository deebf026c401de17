"""What to add to a class's default config, so that it is like those of its published checkpoints.

Some defaults do not run at all. Others switch a part of the model off, or set a factor to 1, which would hide a fault.
A few keys are here only because checkpoints have them and runtimes read them. Sizes are made smaller afterwards.
"""

from .sizes import Settings
from .tokenizer import VOCABULARY

_GROUPED: Settings = {"num_key_value_heads": 8}
_YARN: Settings = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
_DEEPSEEK: Settings = {
    "max_position_embeddings": 163840,
    "rope_parameters": _YARN
    | {"rope_theta": 1e4, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    "moe_layer_freq": 1,
}
_SIGMOID_ROUTER: Settings = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_NO_DRAFT_LAYERS: Settings = {"num_nextn_predict_layers": 0}
_GRANITE: Settings = _GROUPED | {
    "embedding_multiplier": 12.0,
    "logits_scaling": 8.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,
}
_HUNYUAN: Settings = _GROUPED | {
    "head_dim": 128,
    "use_qk_norm": True,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 1000.0, "factor": 1.0},
}
_CONVOLVED: Settings = {"layer_types": ["conv", "conv", "full_attention"] * 2}
_FACTORS = [1.05 + 0.125 * pair**2 for pair in range(16)]
_TWO_KINDS = ["sliding_attention", "full_attention"] * 3
_INTERVAL: Settings = {"full_attention_interval": 4}
_EXAONE: Settings = _GROUPED | {"head_dim": 128, "max_position_embeddings": 131072}
_ROOT_VOCABULARY: Settings = {"vocab_size": VOCABULARY}

# The layout of their weights, where `save_pretrained` has another: with no prefix, and with their experts stacked.
STORED_AS_BODY, STORED_AS_BUILT = ("gpt2",), ("qwen3_5_moe",)

PUBLISHED: dict[str, Settings] = {
    "afmoe": {"route_scale": 2.826, "mup_enabled": True, "route_norm": True, "score_func": "sigmoid"},
    "apertus": _GROUPED | {"qk_norm": True, "post_norm": False, "mlp_bias": False},
    "bailing_hybrid": _NO_DRAFT_LAYERS | {"group_norm_size": 1},
    "bamba": {"attn_layer_indices": [2], "attn_rotary_emb": 64},
    "bloom": {"hidden_size": 1024},
    "cohere2": _GROUPED | {"sliding_window_pattern": 4, "rotary_pct": 1.0},
    "dbrx": {
        "rope_theta": 5e5,
        "attn_config": {"clip_qkv": 8.0, "kv_n_heads": 8, "rope_theta": 5e5},
        "ffn_config": {"ffn_hidden_size": 3584, "moe_num_experts": 16, "moe_top_k": 4},
    },
    "deepseek_v2": _DEEPSEEK
    | {"num_experts_per_tok": 6, "first_k_dense_replace": 1, "routed_scaling_factor": 16.0, "scoring_func": "softmax"}
    | {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3},
    "deepseek_v3": _DEEPSEEK | _SIGMOID_ROUTER | _NO_DRAFT_LAYERS,
    "deepseek_v32": _DEEPSEEK | _SIGMOID_ROUTER | _NO_DRAFT_LAYERS,
    "deepseek_v4": _NO_DRAFT_LAYERS,
    "dots1": _SIGMOID_ROUTER
    | {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1}
    | {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "sliding_window": None},
    "ernie4_5_moe": {"moe_layer_end_index": 5, "moe_num_shared_experts": 1},
    # llama.cpp knows the size that has windows by its depth.
    "exaone4": _EXAONE
    | {
        "num_hidden_layers": 64,
        "sliding_window_pattern": "LLLG",
        "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 16,
    },
    "exaone_moe": _EXAONE | _SIGMOID_ROUTER | {"is_moe_layer": [False] + [True] * 5, "layer_types": _TWO_KINDS},
    "falcon": {"num_kv_heads": 1},
    "falcon_h1": {
        "head_dim": 128,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "embedding_multiplier": 5.66,
        "lm_head_multiplier": 0.4,
        "key_multiplier": 0.4,
        "attention_out_multiplier": 0.94,
        "mlp_multipliers": [0.88, 0.59],
        "ssm_in_multiplier": 1.25,
        "ssm_out_multiplier": 0.24,
        "ssm_multipliers": [0.35, 0.25, 0.35, 0.5, 0.35],
    },
    "gemma3": _ROOT_VOCABULARY,
    "gemma4": _ROOT_VOCABULARY,
    "gemma3_text": {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    "gemma3n_text": {
        "num_hidden_layers": 30,
        "num_kv_shared_layers": 10,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    "gemma4_text": {
        "layer_types": _TWO_KINDS,
        "num_kv_shared_layers": 2,
        "global_head_dim": 512,
        "final_logit_softcapping": 30.0,
    },
    "glm4_moe": _NO_DRAFT_LAYERS
    | {"head_dim": 128, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "glm4_moe_lite": _SIGMOID_ROUTER | _NO_DRAFT_LAYERS | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _SIGMOID_ROUTER | _NO_DRAFT_LAYERS | {"moe_layer_freq": 1},
    "gpt_bigcode": {"n_inner": 3072},
    "gpt2": {"n_ctx": 1024},
    "gpt_neox": {"rotary_pct": 0.25, "rotary_emb_base": 10000},
    "granite": _GRANITE,
    "granite_swa": _GRANITE | {"num_key_value_heads": 4},
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE,
    "granitemoehybrid": _GRANITE
    | {"layer_types": ["mamba", "mamba", "attention"] * 2, "position_embedding_type": "nope"},
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 1024},
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_v1_moe": _HUNYUAN
    | {
        "num_experts": 64,
        "moe_topk": 8,
        "moe_intermediate_size": [4096] * 6,
        "intermediate_size": 4096,
        "num_shared_expert": [1] * 6,
    },
    "laguna": {
        "layer_types": ["sliding_attention" if at % 4 else "full_attention" for at in range(6)],
        "moe_routed_scaling_factor": 2.5,
    },
    "lfm2": _CONVOLVED | {"block_dim": 2560, "block_ff_dim": 12288, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLVED,
    "llama": _GROUPED
    | {
        "max_position_embeddings": 131072,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
    },
    "longcat_flash": {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": {"intermediate_size": 8192},
    "minicpm3": {
        "max_position_embeddings": 32768,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "original_max_position_embeddings": 32768,
            "short_factor": _FACTORS,
            "long_factor": _FACTORS,
        },
    },
    "mellum": {"layer_types": _TWO_KINDS},
    "minimax_m2": {
        "shared_intermediate_size": 0,
        "rotary_dim": 64,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": True,
        "scoring_func": "sigmoid",
    },
    "mixtral": {"head_dim": 128},
    "nemotron": _GROUPED,
    "nemotron_h": {"hybrid_override_pattern": "ME*-ME", "routed_scaling_factor": 2.5},
    "olmo": {"clip_qkv": 8.0},
    "olmo3": {"rope_theta": 5e5, "max_position_embeddings": 65536},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "recurrent_gemma": {"num_key_value_heads": 1},
    "solar_open": {"intermediate_size": 10240, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0},
    "phi3": {"sliding_window": 2047},
    "qwen2": _GROUPED | {"rope_theta": 1e6},
    "qwen3": _GROUPED | {"rope_theta": 1e6},
    "qwen3_5_moe_text": _INTERVAL,
    "qwen3_5_text": _INTERVAL,
    "qwen3_moe": {"head_dim": 128, "norm_topk_prob": True},
    "qwen3_next": _INTERVAL,
    "starcoder2": {"sliding_window": 4096, "max_position_embeddings": 16384},
}
