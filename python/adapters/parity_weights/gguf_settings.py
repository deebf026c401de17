"""Every setting of a GGUF file, beside what the checkpoint's config calls for. An absent one is llama.cpp's default."""

import json
import re
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from .config import is_number
from .formats import Array
from .listing import Listing
from .settings import HEADS, WIDTH, Section, Stated
from .source import EXPERT_COUNTS, Source

# llama.cpp keeps these settings as tensors.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
ABSENT, DEFAULT_THETA = "absent", 10000.0
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
_GATING = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}

# The config's keys for a setting that is copied as it is.
_COPIED = {
    "embedding_length": WIDTH,
    "attention.head_count": HEADS,
    "attention.clamp_kqv": ("clip_qkv", "attn_config.clip_qkv"),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "attention.temperature_scale": ("rope_parameters.llama_4_scaling_beta",),
    "attention.relative_buckets_count": ("relative_attention_num_buckets",),
    "attention.max_alibi_bias": ("attn_config.alibi_bias_max",),
    "attention.value_length_mla": ("v_head_dim",),
    "attention.indexer.head_count": ("index_n_heads",),
    "attention.indexer.key_length": ("index_head_dim",),
    "attention.indexer.top_k": ("index_topk",),
    "decoder_block_count": ("num_decoder_layers",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier", "scale_emb"),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling", "logit_scale"),
    "expert_count": (*EXPERT_COUNTS, "ffn_config.moe_num_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "ffn_config.moe_top_k"),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": (
        "routed_scaling_factor",
        "route_scale",
        "moe_routed_scaling_factor",
        "router_scaling_factor",
    ),
    "expert_weights_norm": ("norm_topk_prob", "route_norm"),
    "interleave_moe_layer_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "hrm.layers_per_stack": ("num_layers_per_stack",),
    "hrm.h_cycles": ("H_cycles",),
    "hrm.l_cycles": ("L_cycles",),
    "hrm.prefix_lm": ("prefix_lm",),
    "ssm.group_count": ("linear_num_key_heads", "mamba_n_groups", "n_groups"),
    "ssm.state_size": ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size"),
}
# llama.cpp refuses a file in which one of these is not the size of its tensors.
_SIZES = {
    "vocab_size": ("vocab_size",),
    "feed_forward_length": ("intermediate_size", "n_inner", "hidden_dim", "hidden_size"),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size", "shared_intermediate_size"),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "attention.q_lora_rank": ("q_lora_rank",),
    "attention.kv_lora_rank": ("kv_lora_rank",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"),
    "ssm.inner_size": ("mamba_d_ssm", "intermediate_size"),
    "ssm.time_step_rank": ("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads", "num_heads", "time_step_rank"),
    "shortconv.l_cache": ("conv_L_cache",),
    "projection_dim": ("out_hidden_size",),
}
# These only tell llama.cpp which code to run, or how to use the model's output.
_FOR_A_RUN = (
    "tensor_data_layout",
    "projector_type",
    "pooling_type",
    "classifier.pooling_type",
    "classifier.output_labels",
)

# What llama.cpp takes for an absent setting, in the architectures that read it.
_GRANITE = {"embedding_scale": 1.0, "residual_scale": 1.0, "logit_scale": ABSENT}
_ROUTED = {"expert_weights_scale": 1.0, "expert_weights_norm": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid", "minicpm"), _GRANITE),
    **dict.fromkeys(("deepseek2", "glm4moe", "dots1", "bailingmoe2", "afmoe", "nemotron_h_moe"), _ROUTED),
    "command-r": {"logit_scale": 1.0},
    "cohere2": {"logit_scale": ABSENT},
    "gemma2": {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "attention.sliding_window": 4096},
    "gemma3": {"final_logit_softcapping": 0.0, "rope.freq_base_swa": DEFAULT_THETA},
    "gemma3n": {"final_logit_softcapping": 30.0, "rope.freq_base_swa": DEFAULT_THETA},
    "gemma4": {"final_logit_softcapping": 30.0, "rope.freq_base_swa": DEFAULT_THETA, "attention.shared_kv_layers": 0},
    "gemma-embedding": {"rope.freq_base_swa": DEFAULT_THETA},
    "modern-bert": {"rope.freq_base_swa": DEFAULT_THETA},
    "exaone4": {"attention.sliding_window": 4096},
    "phi3": {"attention.sliding_window": 0},
    "olmo": {"attention.clamp_kqv": 0.0},
    "gptneox": {"use_parallel_residual": ABSENT},
    "bert": {"attention.causal": True},
}
# In these, every layer but each so-manyth has the window, unless the file lists them.
_WINDOW_PERIODS = {"olmo2": 4, "exaone4": 4, "gemma3n": 5}


class Settings:
    """`values` are the file's, without the architecture's name before each key."""

    def __init__(
        self, architecture: str, prefix: str, values: dict[str, Any], section: Section, source: Source
    ) -> None:
        self._architecture, self._prefix, self._values = architecture, prefix, values
        self._section, self._source = section, source

    def _block_count(self) -> Stated:
        """The layers that draft further tokens may be in the file or not."""
        stated = self._section.layers()
        return stated._replace(value=stated.value and stated.value + self._values.get("nextn_predict_layers", 0))

    def _draft_layers(self) -> Stated | None:
        keys = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
        return self._section.first(*keys, default=0) if self._values["nextn_predict_layers"] else None

    def _dense_layers(self) -> Stated:
        """Those before the first that has experts."""
        found = (re.search(r"layers\.([0-9]+)\..*experts", name) for name in self._source.tensors)
        return Stated(
            "leading_dense_layers",
            min((int(layer[1]) for layer in found if layer), default=self._section.layers().value),
        )

    def _context_length(self) -> Stated | None:
        """A recurrent model has no limit, and RoBERTa's positions start after its padding."""
        section, value = self._section, self._values["context_length"]
        stated = section.first("max_position_embeddings", "n_positions", "n_ctx")
        if stated.value is None or any(key.startswith("ssm.") for key in self._values) or section.rope("alpha").value:
            return None
        return (
            stated._replace(value=value)
            if stated.value - value == section.get("pad_token_id", default=0) + 1
            else stated
        )

    def _gating(self) -> Stated:
        """Where the config names no function, a router with a correction has a sigmoid."""
        is_corrected = any(name.endswith(("correction_bias", "expert_bias")) for name in self._source.tensors)
        stated = self._section.first(
            "scoring_func", "score_func", "score_function", default="sigmoid" if is_corrected else "softmax"
        )
        return stated._replace(value=_GATING.get(stated.value, stated.value))

    def _derived(self) -> dict[str, Callable[[], Stated | None]]:
        """`None` is for a setting that has no effect on this model."""
        section, rope = self._section, self._section.rope
        is_yarn, is_long = section.rope_type == "yarn", section.rope_type in ("longrope", "su")
        latent, turning = section.get("kv_lora_rank"), section.get("qk_rope_head_dim", default=0)
        is_absorbed, head = "attention.key_length_mla" in self._values, section.head_size
        whole_key = section.get("qk_nope_head_dim", default=0) + turning

        def by_layer(kind: str) -> Stated:
            drafts = [False] * self._values.get("nextn_predict_layers", 0)
            return Stated("layer_types", [own == kind for own in section.layer_types] + drafts or None)

        def is_periodic() -> Stated:
            pattern = self._values.get("attention.sliding_window_pattern")
            return (
                section.first("sliding_window_pattern", "global_attn_every_n_layers")
                if is_number(pattern)
                else by_layer("sliding_attention")
            )

        return {
            "block_count": self._block_count,
            "context_length": self._context_length,
            "attention.head_count_kv": lambda: Stated("latent_heads", 1) if is_absorbed else section.key_value_heads(),
            "attention.key_length": lambda: Stated(
                "head_dim", latent + turning if is_absorbed else whole_key if latent else head()
            ),
            "attention.value_length": lambda: Stated(
                "v_head_dim", latent if is_absorbed else section.get("v_head_dim", default=head())
            ),
            "attention.key_length_mla": lambda: Stated("qk_head_dim", whole_key),
            "attention.key_length_swa": lambda: Stated("sliding_attention.head_dim", head("sliding_attention")),
            "attention.value_length_swa": lambda: Stated("sliding_attention.head_dim", head("sliding_attention")),
            "attention.scale": section.attention_scale,
            "attention.causal": lambda: Stated("is_causal", self._is_causal()),
            "attention.sliding_window": self._window,
            "attention.sliding_window_pattern": is_periodic,
            "attention.indexer.types": lambda: Stated(
                "indexer_types", [kind == "full" for kind in section.get("indexer_types")]
            ),
            "attention.recurrent_layers": lambda: by_layer("linear_attention"),
            **dict.fromkeys(_EPSILONS, section.epsilon),
            "full_attention_interval": lambda: (
                None
                if "attention.recurrent_layers" in self._values
                else Stated("full_attention_interval", section.layer_types.index("full_attention") + 1)
            ),
            "rope.freq_base": section.theta,
            "rope.freq_base_swa": lambda: Stated(
                "sliding_attention.rope_theta", section.theta("sliding_attention").value
            ),
            "rope.dimension_count": lambda: section.rotary_size() if section.theta().value else None,
            "rope.dimension_count_swa": lambda: Stated(
                "sliding_attention.rotary_dim", section.rotary_size("sliding_attention").value
            ),
            "rope.dimension_sections": lambda: Stated(
                "mrope_section", [*rope("mrope_section", [11, 11, 10]).value, 0][:4]
            ),
            "rope.scaling.type": lambda: Stated(
                "rope_type", section.rope_type if is_yarn or section.rope_type == "linear" else "none"
            ),
            "rope.scaling.factor": lambda: (
                rope("factor") if is_yarn or section.rope_type == "linear" else Stated("factor", 1.0)
            ),
            "rope.scaling.original_context_length": lambda: (
                rope("original_max_position_embeddings", section.get("max_position_embeddings"))
                if is_yarn or is_long
                else None
            ),
            "rope.scaling.attn_factor": lambda: Stated("attention_factor", section.longrope_gain() if is_long else 1.0),
            "rope.scaling.yarn_attn_factor": lambda: rope("attention_factor", rope("attn_factor").value),
            "rope.scaling.yarn_beta_fast": lambda: rope("beta_fast", 32.0),
            "rope.scaling.yarn_beta_slow": lambda: rope("beta_slow", 1.0),
            "rope.scaling.yarn_log_multiplier": lambda: Stated(
                "mscale_all_dim", rope("mscale_all_dim", 0).value * (0.1 if latent else 1)
            ),
            # In Granite, it says whether there is any RoPE.
            "rope.scaling.finetuned": lambda: Stated(
                "has_rope",
                section.get(
                    "position_embedding_type", default="rope" if section.model_type in ("bamba", "granite") else None
                )
                == "rope",
            ),
            "nextn_predict_layers": self._draft_layers,
            "leading_dense_block_count": self._dense_layers,
            "expert_shared_count": lambda: section.first(
                "n_shared_experts",
                "num_shared_experts",
                "moe_num_shared_experts",
                default=int(any("shared_expert" in name for name in self._source.tensors)),
            ),
            "expert_gating_func": self._gating,
            "ssm.dt_b_c_rms": lambda: Stated("mixer_has_norms", section.model_type == "falcon_mamba"),
            "activation_sparsity_scale": lambda: Stated(
                "activation_sparsity_pattern",
                [
                    NormalDist().inv_cdf(share) if share else -np.inf
                    for share in section.get("activation_sparsity_pattern")
                ],
            ),
            **self._of_a_tower(),
        }

    def _of_a_tower(self) -> dict[str, Callable[[], Stated | None]]:
        section, whole, pictures = self._section, self._source.config, self._source.picture_settings
        activation = str(section.get("hidden_act", default=""))
        depth = range(section.layers().value or 0)
        return {
            # The tower's own code takes any size where its config has none.
            "image_size": lambda: section.first("image_size") if section.get("image_size") else None,
            "preproc_image_size": lambda: Stated("longest_edge", pictures().get("size", {}).get("longest_edge")),
            "image_mean": lambda: Stated("image_mean", pictures().get("image_mean")),
            "image_std": lambda: Stated("image_std", pictures().get("image_std")),
            "projector.scale_factor": lambda: Stated("scale_factor", whole.get("scale_factor", 2)),
            "n_wa_pattern": lambda: Stated("fullatt_block_indexes", section.get("fullatt_block_indexes")[0] + 1),
            "is_deepstack_layers": lambda: Stated(
                "deepstack_visual_indexes", [at in section.get("deepstack_visual_indexes") for at in depth]
            ),
            "n_deepstack_layers": lambda: Stated(
                "deepstack_layers",
                len(Section(self._source, "vision_config").get("deepstack_visual_indexes", default=[])),
            ),
            "use_gelu": lambda: Stated("has_gelu", activation.startswith("gelu")),
            "use_silu": lambda: Stated("has_silu", activation in ("silu", "swish")),
        }

    def _is_causal(self) -> bool:
        section = self._section
        is_encoder = "bert" in section.model_type and not section.get("is_decoder")
        return section.get("is_causal", default=not is_encoder and not section.get("use_bidirectional_attention"))

    def _window(self) -> Stated | None:
        """A window that no layer uses may still be written."""
        stated = self._section.window()
        is_idle = not stated.value and self._values.get("attention.sliding_window") == self._section.get(
            "sliding_window"
        )
        return None if is_idle else stated

    def _size(self, key: str, value: Any) -> Stated:
        stated = list(self._section.each(*_SIZES[key]))
        sizes = {size for tensor in self._source.tensors.values() for size in tensor.shape}
        if all(own in sizes or own == 0 for own in np.atleast_1d(value)) or any(own.value == value for own in stated):
            return Stated(key, value)
        return Stated(key, stated[0].value if stated else None)

    def _defaults(self) -> dict[str, Any]:
        """Of the settings that this model has."""
        section, values = self._section, self._values
        defaults: dict[str, Any] = {"block_count": ABSENT, "embedding_length": ABSENT}
        if not values.keys() & _EPSILONS:
            defaults[_EPSILONS["rms" not in section.epsilon().key]] = ABSENT
        if section.prefix:
            return defaults | {"attention.head_count": ABSENT, "use_gelu": False, "use_silu": False}
        if heads := np.max(values.get("attention.head_count", 1)):
            size = values.get("embedding_length", 0) // int(heads)
            defaults |= {"attention.head_count": 0, "attention.head_count_kv": values.get("attention.head_count")}
            defaults |= {"attention.key_length": size, "attention.value_length": size}
            if section.theta().value and values.get("rope.scaling.finetuned", True):
                defaults |= {
                    "rope.freq_base": DEFAULT_THETA,
                    "rope.dimension_count": values.get("attention.key_length", size),
                }
                defaults |= {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 1.0}
                defaults |= {"rope.scaling.original_context_length": values.get("context_length")}
            if section.get("attention_multiplier") and self._architecture.startswith("granite"):
                defaults["attention.scale"] = size**-0.5
        if "sliding_attention" in section.layer_types:
            defaults |= {
                "attention.sliding_window": 0,
                "rope.freq_base_swa": values.get("rope.freq_base", DEFAULT_THETA),
            }
            if period := _WINDOW_PERIODS.get(self._architecture):
                defaults["attention.sliding_window_pattern"] = [
                    at % period < period - 1 for at in range(len(section.layer_types))
                ]
        if section.get(*_COPIED["expert_count"]):
            defaults |= {"expert_count": 0, "expert_used_count": 0}
        return defaults | _DEFAULTS.get(self._architecture, {})

    def _in_effect(self, key: str, value: Any) -> Any:
        if key == "rope.scaling.type" and value in ("linear", "longrope"):
            # Either divides by the factor, and does nothing else.
            is_scaled = self._values.get("rope.scaling.factor", 1) not in (0, 1) or self._section.rope_type == "linear"
            return "linear" if is_scaled else "none"
        return value

    def compare(self, listing: Listing) -> None:
        derived, section = self._derived(), self._section
        for key, value in (self._defaults() | self._values).items():
            is_absent = key not in self._values
            stored_as = f"{self._prefix}.{key}" + (
                " (absent, so llama.cpp's default)" if is_absent and value != ABSENT else ""
            )
            if key in _FOR_A_RUN:
                listing.leave_to_a_run(stored_as)
                continue
            if key in derived:
                stated = _worked_out(key, derived[key])
            elif key in _SIZES:
                stated = self._size(key, value)
            else:
                stated = section.first(*_COPIED.get(key, ()), key.replace(".", "_"))
            has_no_attention = key.startswith("attention.head_count") and not section.get("num_attention_heads")
            if stated is None or (value == 0 and has_no_attention):
                continue
            if stated.value is not None:
                _add(listing, section.prefix + stated.key, stored_as, self._in_effect(key, value), stated.value)
            elif key.endswith(("softcapping", "clamp_kqv")):
                _add(listing, stated.key, stored_as, value, 0.0)
            elif key == "expert_weights_norm":
                # The model's code has no switch for it.
                listing.leave_to_a_run(stored_as)
            elif not is_absent:
                reason = f"it is {json.dumps(value)[:60]}, and parity finds nothing in config.json to compare with"
                listing.add_unread(stored_as, reason, is_setting=True)
        if (
            0 < section.window().value < section.get("max_position_embeddings", default=np.inf)
            and not section.layer_types
            and "attention.sliding_window" not in self._values
        ):
            listing.leave_to_a_run("the window, which this architecture's files do not state")

    def compare_rope_tensors(self, tensors: dict[str, Array], listing: Listing) -> None:
        section = self._section
        if not section.theta().value and not tensors:
            return
        ones = np.ones(section.rotary_size().value // 2)
        expected = [
            section.frequency_divisors(),
            *(section.rope(key, ones).value for key in ("long_factor", "short_factor")),
        ]
        for name, key, due in zip(
            ROPE_TENSORS, ("frequency_divisors", "long_factor", "short_factor"), expected, strict=True
        ):
            if name in tensors or np.any(np.asarray(due) != 1):
                stored_as = name if name in tensors else f"{name} (absent, so all ones)"
                # The converter works Llama 3's out in f32, where a difference of near numbers loses digits.
                dtype = "f16" if section.rope_type == "llama3" else "f32"
                _add(listing, key, stored_as, tensors.get(name, ones).tolist(), list(due), dtype)


def _worked_out(key: str, derive: Callable[[], Stated | None]) -> Stated | None:
    try:
        return derive()
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        # The config lacks what this setting follows from.
        return Stated(key, None)


def _add(listing: Listing, key: str, stored_as: str, value: Any, expected: Any, dtype: str = "f32") -> None:
    """A list of numbers has one for each layer or channel. Where the config has one number, 0 is a layer without it."""
    if isinstance(value, list) and is_number(expected):
        pairs = [(at, own, expected) for at, own in enumerate(value) if own]
    elif (
        isinstance(value, list)
        and isinstance(expected, list)
        and len(value) == len(expected)
        and all(map(is_number, value))
    ):
        pairs = [(at, own, due) for at, (own, due) in enumerate(zip(value, expected, strict=True))]
    else:
        pairs = []
    for at, own, due in pairs:
        listing.add_setting(key, f"element {at} of {stored_as}", own, float(due), dtype)
    if not pairs:
        listing.add_setting(key, stored_as, value, expected, dtype)
