"""Every architecture of the sweep, at a size that builds in a moment."""

from collections.abc import Callable
from typing import Any

import torch

from . import inputs
from .architecture import Architecture, Kind
from .inputs import CLOSING, OPENING, PLACEHOLDER, UNUSED, VOCABULARY, Inputs, around, marked, picture

Settings = dict[str, Any]

ARCHITECTURES: dict[str, Architecture] = {}

TOKENS: Settings = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCKS: Settings = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
PLAIN: Settings = TOKENS | BLOCKS | {"max_position_embeddings": 512}
GROUPED: Settings = PLAIN | {"num_key_value_heads": 2}
DECODER: Settings = GROUPED | {"head_dim": 16}
WINDOWED: Settings = DECODER | {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
SHARED_CACHE: Settings = WINDOWED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
}
EXPERTS: Settings = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
GROUPED_EXPERTS: Settings = EXPERTS | {
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "n_group": 3,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
}
LATENT: Settings = PLAIN | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
SPARSE_ATTENTION: Settings = {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 12}
DELTA_RULE: Settings = DECODER | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
STATE_SPACE: Settings = TOKENS | {"hidden_size": 48, "num_hidden_layers": 2, "state_size": 8}
MAMBA_HEADS: Settings = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
# Sixteen patches.
TOWER: Settings = BLOCKS | {"hidden_size": 32, "num_attention_heads": 2, "image_size": 24, "patch_size": 6}
CLIP: Settings = TOWER | {"model_type": "clip_vision_model"}
SIGLIP: Settings = TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
LLAMA: Settings = DECODER | {"model_type": "llama"}
QUERIES: Settings = {
    "vision_config": TOWER,
    "qformer_config": PLAIN,
    "num_query_tokens": 4,
    "image_token_index": PLACEHOLDER,
}
PACKED_TOWER: Settings = {"depth": 2, "num_heads": 2, "patch_size": 6, "hidden_size": 32, "intermediate_size": 48}
PACKED_IDS: Settings = {
    "image_token_id": PLACEHOLDER,
    "video_token_id": UNUSED,
    "vision_start_token_id": OPENING,
    "vision_end_token_id": CLOSING,
}
THREE_AXES: Settings = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
DEEPSTACK: Settings = PACKED_TOWER | {
    "out_hidden_size": 48,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0],
}
BOTH_STACKS: Settings = TOKENS | {
    "d_model": 48,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 80 for side in ("encoder", "decoder")},
}
T5: Settings = TOKENS | {"d_model": 48, "d_kv": 8, "d_ff": 80, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}
CONVOLVED_SOUND: Settings = BLOCKS | {
    "conv_dim": [16, 16],
    "conv_kernel": [8, 4],
    "conv_stride": [5, 4],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
WHISPER: Settings = BOTH_STACKS | {"num_mel_bins": 20, "max_source_positions": 24}


def _adder(kind: Kind, usual_inputs: Callable[[], Inputs] = inputs.text) -> Callable[..., None]:
    def add(
        name: str,
        model_class: str,
        base: Settings,
        draw: Callable[[], Inputs] = usual_inputs,
        eager_only: bool = False,
        **settings: Any,
    ) -> None:
        ARCHITECTURES[name] = Architecture(name, kind, model_class, base | settings, draw, eager_only)

    return add


dense = _adder(Kind.DENSE)
dense("llama", "LlamaForCausalLM", DECODER)
dense(
    "llama_yarn",
    "LlamaForCausalLM",
    DECODER,
    rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128},
)
dense("mistral", "MistralForCausalLM", DECODER, sliding_window=10)
dense("qwen2", "Qwen2ForCausalLM", GROUPED)
dense("qwen3", "Qwen3ForCausalLM", DECODER)
dense("gemma", "GemmaForCausalLM", DECODER)
dense("gemma2", "Gemma2ForCausalLM", WINDOWED, eager_only=True, query_pre_attn_scalar=16)
dense("gemma3_text", "Gemma3ForCausalLM", WINDOWED, hidden_size=128, query_pre_attn_scalar=16)
dense(
    "gemma3n_text", "Gemma3nForCausalLM", SHARED_CACHE, laurel_rank=8, activation_sparsity_pattern=[0.9, 0.0, 0.0, 0.0]
)
dense("phi", "PhiForCausalLM", GROUPED, hidden_size=64)
dense("phi3", "Phi3ForCausalLM", GROUPED)
dense("granite", "GraniteForCausalLM", GROUPED, embedding_multiplier=6.0, residual_multiplier=0.3, logits_scaling=4.0)
dense("cohere2", "Cohere2ForCausalLM", GROUPED, sliding_window=10, layer_types=WINDOWED["layer_types"])
dense("olmo2", "Olmo2ForCausalLM", GROUPED)
dense("smollm3", "SmolLM3ForCausalLM", GROUPED, no_rope_layers=[1, 0])
dense("starcoder2", "Starcoder2ForCausalLM", GROUPED, sliding_window=10)
dense("stablelm", "StableLmForCausalLM", GROUPED, hidden_size=64)
dense("glm4", "Glm4ForCausalLM", DECODER)
dense("gpt2", "GPT2LMHeadModel", TOKENS, n_embd=48, n_layer=2, n_head=4)
dense("gpt_neox", "GPTNeoXForCausalLM", PLAIN, hidden_size=64)
dense("gptj", "GPTJForCausalLM", TOKENS, n_embd=48, n_layer=2, n_head=4, rotary_dim=8)
dense("opt", "OPTForCausalLM", PLAIN, ffn_dim=80, word_embed_proj_dim=48)
dense("xglm", "XGLMForCausalLM", TOKENS, d_model=48, ffn_dim=80, num_layers=2, attention_heads=4)
dense("ctrl", "CTRLLMHeadModel", TOKENS, n_embd=48, dff=80, n_layer=2, n_head=4)
dense("bloom", "BloomForCausalLM", TOKENS, hidden_size=48, n_layer=2, n_head=4)
dense("falcon", "FalconForCausalLM", TOKENS, hidden_size=48, num_hidden_layers=2, num_attention_heads=4)

mixture = _adder(Kind.MIXTURE)
mixture("mixtral", "MixtralForCausalLM", DECODER, num_local_experts=6)
mixture("qwen2_moe", "Qwen2MoeForCausalLM", GROUPED | EXPERTS, num_experts=10, shared_expert_intermediate_size=32)
mixture("qwen3_moe", "Qwen3MoeForCausalLM", DECODER | EXPERTS, num_experts=32, num_experts_per_tok=4)
mixture("olmoe", "OlmoeForCausalLM", GROUPED, num_experts=10, num_experts_per_tok=3)
mixture("granitemoe", "GraniteMoeForCausalLM", GROUPED, num_local_experts=6)
mixture("deepseek_v2", "DeepseekV2ForCausalLM", LATENT | GROUPED_EXPERTS, topk_method="group_limited_greedy")
# Its second layer hands the picks of its sparse attention on to the later ones.
mixture("hy_v4", "HYV4ForCausalLM", LATENT | GROUPED_EXPERTS | SPARSE_ATTENTION, eager_only=True, num_hidden_layers=4)
mixture("deepseek_v3", "DeepseekV3ForCausalLM", LATENT | GROUPED_EXPERTS)
mixture("deepseek_v32", "DeepseekV32ForCausalLM", LATENT | GROUPED_EXPERTS | SPARSE_ATTENTION)
mixture("glm4_moe", "Glm4MoeForCausalLM", DECODER | GROUPED_EXPERTS)
mixture("gpt_oss", "GptOssForCausalLM", WINDOWED, num_local_experts=6, num_experts_per_tok=2)
mixture("llama4_text", "Llama4ForCausalLM", DECODER, num_local_experts=4, intermediate_size_mlp=80)
mixture("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", GROUPED, moe_num_experts=8, moe_k=2, moe_intermediate_size=32)
mixture("phimoe", "PhimoeForCausalLM", GROUPED, num_local_experts=6)

recurrent = _adder(Kind.RECURRENT)
recurrent("mamba", "MambaForCausalLM", STATE_SPACE)
recurrent("rwkv", "RwkvForCausalLM", TOKENS, hidden_size=48, num_hidden_layers=2)
recurrent("recurrent_gemma", "RecurrentGemmaForCausalLM", GROUPED, num_hidden_layers=3, attention_window_size=64)
recurrent("mamba2", "Mamba2ForCausalLM", STATE_SPACE, num_heads=6, head_dim=16, n_groups=1, chunk_size=16)
recurrent("falcon_mamba", "FalconMambaForCausalLM", STATE_SPACE)
recurrent(
    "jamba",
    "JambaForCausalLM",
    GROUPED,
    attn_layer_period=2,
    attn_layer_offset=1,
    num_experts=4,
    mamba_d_state=8,
    use_mamba_kernels=False,
)
recurrent("bamba", "BambaForCausalLM", GROUPED | MAMBA_HEADS, attn_layer_indices=[1])
recurrent("falcon_h1", "FalconH1ForCausalLM", DECODER | MAMBA_HEADS, mamba_d_ssm=96)
recurrent("lfm2", "Lfm2ForCausalLM", GROUPED, layer_types=["conv", "full_attention"])
recurrent("qwen3_next", "Qwen3NextForCausalLM", DELTA_RULE | EXPERTS, num_experts=6, shared_expert_intermediate_size=32)
recurrent("qwen3_5_text", "Qwen3_5ForCausalLM", DELTA_RULE, head_dim=32)

seeing = _adder(Kind.VISION_LANGUAGE, lambda: around(16) | picture(1))
seeing(
    "llava",
    "LlavaForConditionalGeneration",
    {"text_config": LLAMA, "vision_config": CLIP, "image_token_index": PLACEHOLDER},
)
seeing(
    "llava_next",
    "LlavaNextForConditionalGeneration",
    {"text_config": LLAMA, "vision_config": CLIP, "image_token_index": PLACEHOLDER},
    lambda: around(56) | picture(1, 3) | {"image_sizes": torch.tensor([[48, 24]])},
    image_grid_pinpoints=[[48, 24], [24, 48]],
)
seeing(
    "paligemma",
    "PaliGemmaForConditionalGeneration",
    {"text_config": DECODER | {"model_type": "gemma"}, "vision_config": SIGLIP, "image_token_index": PLACEHOLDER},
    lambda: around(16) | picture(1) | {"token_type_ids": torch.zeros(1, 36, dtype=torch.long)},
    projection_dim=48,
    hidden_size=48,
    vocab_size=VOCABULARY,
)
seeing(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    {"text_config": WINDOWED, "vision_config": SIGLIP, "image_token_index": PLACEHOLDER},
    lambda: marked(around(4), "token_type_ids") | picture(1),
    mm_tokens_per_image=4,
)
seeing(
    "idefics3",
    "Idefics3ForConditionalGeneration",
    {"text_config": LLAMA, "vision_config": TOWER, "image_token_id": PLACEHOLDER, "pad_token_id": 0},
    lambda: around(12) | picture(1, 3),
)
seeing(
    "mistral3",
    "Mistral3ForConditionalGeneration",
    {"text_config": DECODER | {"model_type": "mistral"}, "image_token_index": PLACEHOLDER},
    lambda: around(4) | picture(1) | {"image_sizes": torch.tensor([[24, 24]])},
    vision_config=TOWER | {"model_type": "pixtral", "head_dim": 16},
)
seeing(
    "internvl",
    "InternVLForConditionalGeneration",
    {"text_config": GROUPED | {"model_type": "qwen2"}, "image_token_id": PLACEHOLDER},
    lambda: around(4) | picture(1),
    vision_config=TOWER | {"image_size": [24, 24], "patch_size": [6, 6]},
)
seeing(
    "blip",
    "BlipForConditionalGeneration",
    {"text_config": PLAIN | {"sep_token_id": 2}, "vision_config": TOWER},
    lambda: inputs.text() | picture(1),
)
seeing(
    "blip_2",
    "Blip2ForConditionalGeneration",
    QUERIES | {"text_config": PLAIN | {"model_type": "opt", "ffn_dim": 80, "word_embed_proj_dim": 48}},
    lambda: around(4) | picture(1),
)
seeing(
    "instructblip",
    "InstructBlipForConditionalGeneration",
    QUERIES | {"text_config": T5 | {"model_type": "t5"}},
    lambda: around(4) | picture(1) | inputs.decoder_start() | {"qformer_input_ids": inputs.tokens(6)},
)
seeing(
    "kosmos2",
    "Kosmos2ForConditionalGeneration",
    {"text_config": TOKENS | {"embed_dim": 48, "layers": 2, "ffn_dim": 80, "attention_heads": 4}},
    lambda: marked(around(4), "image_embeds_position_mask") | picture(1),
    vision_config=TOWER,
    latent_query_num=4,
)
seeing(
    "qwen2_vl",
    "Qwen2VLForConditionalGeneration",
    PACKED_IDS | {"text_config": GROUPED | THREE_AXES | {"hidden_size": 64}},
    inputs.packed_patches,
    vision_config={"depth": 2, "num_heads": 2, "patch_size": 6, "embed_dim": 32, "hidden_size": 64},
)
seeing(
    "qwen2_5_vl",
    "Qwen2_5_VLForConditionalGeneration",
    PACKED_IDS | {"text_config": GROUPED | THREE_AXES | {"hidden_size": 64}},
    inputs.packed_patches,
    vision_config=PACKED_TOWER | {"out_hidden_size": 64, "window_size": 24, "fullatt_block_indexes": [1]},
)
seeing(
    "qwen3_vl",
    "Qwen3VLForConditionalGeneration",
    PACKED_IDS | {"text_config": DECODER | THREE_AXES, "vision_config": DEEPSTACK},
    inputs.packed_patches,
)
seeing(
    "qwen3_vl_moe",
    "Qwen3VLMoeForConditionalGeneration",
    PACKED_IDS | {"text_config": DECODER | THREE_AXES | EXPERTS | {"num_experts": 6}, "vision_config": DEEPSTACK},
    inputs.packed_patches,
)

hearing = _adder(Kind.AUDIO, inputs.waveform)
hearing(
    "whisper",
    "WhisperForConditionalGeneration",
    WHISPER,
    lambda: inputs.spectrogram() | inputs.decoder_start(),
    begin_suppress_tokens=None,
)
hearing("wav2vec2", "Wav2Vec2ForCTC", TOKENS | CONVOLVED_SOUND)
hearing("hubert", "HubertModel", CONVOLVED_SOUND)
hearing("wavlm", "WavLMModel", CONVOLVED_SOUND)
hearing("wav2vec2_conformer", "Wav2Vec2ConformerModel", CONVOLVED_SOUND, conv_depthwise_kernel_size=7)
hearing(
    "audio_spectrogram_transformer",
    "ASTModel",
    BLOCKS,
    lambda: {"input_values": torch.randn(1, 56, 36)},
    max_length=56,
    num_mel_bins=36,
)
hearing(
    "qwen2_audio",
    "Qwen2AudioForConditionalGeneration",
    {"text_config": GROUPED | {"model_type": "qwen2"}, "audio_token_index": PLACEHOLDER},
    lambda: (
        around(12)
        | inputs.spectrogram()
        | {"feature_attention_mask": torch.ones(1, 48).long(), "attention_mask": torch.ones(1, 32).long()}
    ),
    audio_config=WHISPER | {"model_type": "qwen2_audio_encoder"},
)

translating = _adder(Kind.ENCODER_DECODER, inputs.translation)
translating("t5", "T5ForConditionalGeneration", T5)
translating("umt5", "UMT5ForConditionalGeneration", T5)
translating("bart", "BartForConditionalGeneration", BOTH_STACKS)
translating("marian", "MarianMTModel", BOTH_STACKS)
translating("m2m_100", "M2M100ForConditionalGeneration", BOTH_STACKS)
translating(
    "switch_transformers",
    "SwitchTransformersForConditionalGeneration",
    T5,
    num_decoder_layers=2,
    num_experts=4,
    num_sparse_encoder_layers=1,
    num_sparse_decoder_layers=1,
)

encoding = _adder(Kind.ENCODER, inputs.padded_text)
encoding("bert", "BertForMaskedLM", PLAIN)
encoding("deberta_v2", "DebertaV2Model", PLAIN, relative_attention=True, pos_att_type=["p2c", "c2p"])
encoding("modernbert", "ModernBertModel", PLAIN, local_attention=10, cls_token_id=1, sep_token_id=2)
encoding("vit", "ViTModel", TOWER, lambda: picture(2))
encoding("dinov2", "Dinov2Model", TOWER, lambda: picture(1, side=36))
encoding(
    "convnext", "ConvNextModel", {}, lambda: picture(1, side=48), num_stages=2, hidden_sizes=[16, 32], depths=[1, 2]
)
encoding(
    "clip",
    "CLIPModel",
    {"text_config": PLAIN, "vision_config": TOWER, "projection_dim": 32},
    lambda: {"input_ids": inputs.tokens(12, batch=2)} | picture(2),
)
encoding(
    "timm_wrapper",
    "TimmWrapperModel",
    {"architecture": "test_vit"},
    lambda: picture(1, side=160),
)
