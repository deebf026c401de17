"""Ways to damage a file from llama.cpp's converter, each with the stages that must then fail."""

from dataclasses import dataclass, field
from typing import Any

from .to_gguf import Edit, Tensors

SETTING = "wrong-setting"


@dataclass
class Damage:
    model_type: str
    # The cause, by the end of the name of each stage that must fail. No other may.
    causes: dict[str, str | None]
    settings: dict[str, Any] = field(default_factory=dict)
    edit: Edit | None = None
    # For the twin.
    config: dict[str, Any] = field(default_factory=dict)


def _without(*words: str) -> Edit:
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if any(word in name for word in words)]


def _zero_the_experts(tensors: Tensors) -> None:
    for name in (name for name in tensors if "_exps" in name):
        tensors[name][:] = 0


def _forget_in_one_layer(tensors: Tensors) -> None:
    """The other layers show what the layout is."""
    tensors["blk.1.attn_norm.weight"] -= 1
    tensors["blk.2.attn_gate.weight"][5] = 0
    tensors["blk.4.ssm_out.weight"] *= 2
    del tensors["blk.0.ssm_dt.bias"]


def _turn_the_experts(tensors: Tensors) -> None:
    for name in (name for name in tensors if name.endswith("down_exps.weight")):
        tensors[name] = tensors[name][::-1]


def _settings(*keys: str) -> dict[str, str | None]:
    return dict.fromkeys((f"config.{key}" for key in keys), SETTING)


_FACTORS = {"short_factor": [1 + at / 100 for at in range(48)], "long_factor": [1.0 + at for at in range(48)]}
_LONGROPE = {
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 4096} | _FACTORS
}
_SCALES = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")

DAMAGE = {
    "GraniteMoE's experts and scales": Damage(
        "granitemoe",
        {"input_linear.weight": "constant-weight", "output_linear.weight": "constant-weight"} | _settings(*_SCALES),
        {"embedding_scale": None, "residual_scale": None, "attention.scale": None, "logit_scale": 0.125},
        _zero_the_experts,
        {"attention_multiplier": 0.03},
    ),
    "Llama's RoPE and epsilon": Damage(
        "llama",
        _settings("frequency_divisors", "rms_norm_eps", "rope_theta"),
        {"attention.layer_norm_rms_epsilon": None, "rope.freq_base": None},
        _without("rope_freqs"),
    ),
    "Phi-3's RoPE": Damage(
        "phi3",
        _settings("long_factor", "short_factor", "attention_factor", "rotary_dim"),
        {"rope.scaling.attn_factor": None, "rope.dimension_count": 16},
        _without("rope_factors"),
        _LONGROPE | {"max_position_embeddings": 131072},
    ),
    "Gemma 3's window, soft cap and RoPE": Damage(
        "gemma3_text",
        _settings("sliding_window", "final_logit_softcapping", "sliding_attention.rope_theta", "rope_type"),
        {
            "attention.sliding_window": None,
            "final_logit_softcapping": None,
            "rope.freq_base_swa": 1e6,
            "rope.scaling.type": "yarn",
        },
        config={"final_logit_softcapping": 30.0},
    ),
    "single layers of Qwen3.5": Damage(
        "qwen3_5_text",
        {
            "1.input_layernorm.weight": "offset-weight",
            "2.linear_attn.in_proj_z.weight": "zeroed-part",
            "4.linear_attn.out_proj.weight": "scaled-weight",
            "0.linear_attn.dt_bias": "missing-weight",
        },
        edit=_forget_in_one_layer,
    ),
    "gpt-oss's experts in another order": Damage("gpt_oss", {"experts.down_proj": None}, edit=_turn_the_experts),
}


def is_named(damage: Damage, report: dict[str, Any]) -> bool:
    """Whether the report has just this damage's breaches, each with its cause."""
    found = set()
    for breach in filter(None, (report["first_breach"], *report["later_breaches"])):
        cause = breach["cause"]["name"] if breach["cause"] and breach["cause"]["confirmed"] else None
        found.add((next((end for end in damage.causes if breach["stage"].endswith(end)), breach["stage"]), cause))
    return found == set(damage.causes.items())
