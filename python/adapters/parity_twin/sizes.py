"""The smaller sizes for one section of a config. Depths, kinds of layer and switches are never among them.

A size that the config ties to another stays tied to it, since runtimes often work one out from the other.
"""

from collections.abc import Iterable
from typing import Any

Settings = dict[str, Any]

HEADS = 4
EXPERTS, EXPERT_GROUPS, CHOSEN_GROUPS, CHOSEN_EXPERTS = 8, 4, 2, 3
# A prompt of a sentence or two is longer than these.
WINDOW, ROPE_SWITCH = 16, 32
STATE = 32

_WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "hidden_dim")
_INNER_WIDTHS = (
    *("intermediate_size", "intermediate_size_mlp", "dense_intermediate_size", "prefix_dense_intermediate_size"),
    *("shared_expert_intermediate_size", "shared_experts_intermediate_size", "shared_intermediate_size"),
    *("moe_shared_expert_intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"),
    *("n_inner", "d_ff", "dff", "block_ff_dim", "hidden_dim", "mlp_dim", "ff_intermediate_size"),
)
_NARROW_WIDTHS = (
    *("moe_intermediate_size", "expert_ffn_hidden_size", "expert_intermediate_size", "moe_latent_size"),
    *("kv_lora_rank", "q_lora_rank", "o_lora_rank", "hidden_size_per_layer_input", "word_embed_proj_dim"),
    *("out_hidden_size", "projection_dim", "projector_hidden_size", "vision_output_dim", "projector_input_dim"),
    *("projector_output_dim", "encoder_hidden_size", "lru_width", "attention_hidden_size", "embedding_size"),
    *("pooler_hidden_size", "pooler_output_size", "block_dim", "conv_dim_out", "output_dim", "ple_embed_dim"),
)
_HEAD_COUNTS = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "num_attention_heads_per_layer"),
    *("encoder_attention_heads", "decoder_attention_heads"),
)
_KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "kv_n_heads", "n_head_kv", "num_global_key_value_heads")
_HEAD_WIDTHS = ("head_dim", "d_kv", "kv_channels")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "zero_expert_num")
_CHOSEN_COUNTS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k", "top_k_experts")
_REACHES = (
    *("sliding_window", "attention_chunk_size", "attention_window_size", "local_attention", "floor_scale"),
    *("index_topk", "chunk_size", "mamba_chunk_size", "block_size"),
)
_STATES = ("state_size", "mamba_d_state", "ssm_state_size")
_LINEAR_HEAD_WIDTHS = ("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim")


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


class _Section:
    def __init__(self, old: Settings, width: int) -> None:
        self.old, self.width = old, width
        self.new: Settings = {}

    def first(self, keys: Iterable[str]) -> int:
        """The old value of the first of these that is a size, or 0."""
        return next((self.old[key] for key in keys if _is_size(self.old.get(key))), 0)

    def set(self, keys: Iterable[str], size: Any) -> None:
        """`size` is a number, or a function of the old one. A list has a size for each layer."""

        def resized(value: Any) -> Any:
            if isinstance(value, list):
                return [resized(each) for each in value]
            return value if not _is_size(value) else size(value) if callable(size) else size

        self.new |= {key: resized(self.old[key]) for key in keys if key in self.old and key not in self.new}

    def cap(self, keys: Iterable[str], most: int) -> None:
        self.set(keys, lambda value: min(value, most))


def _widths(section: _Section, hidden: int) -> None:
    width = section.width
    # A tower may have a `hidden_size` that is the decoder's, beside a width of its own.
    section.set([key for key in _WIDTHS if key != "hidden_dim" or section.old.get(key) == hidden], width)
    section.set(_INNER_WIDTHS, lambda inner: width * (inner // hidden if inner in range(0, 5 * hidden, hidden) else 2))
    section.cap(_NARROW_WIDTHS, width)
    section.set(["time_step_rank", "mamba_dt_rank"], width // 16)
    section.set(["dim_model_base"], lambda base: max(1, base * width // hidden))


def _state_space(section: _Section) -> None:
    old = section.old
    has_attention = any(key in old for key in _KV_HEAD_COUNTS)
    is_pure = "state_size" in old and not has_attention
    counts = ["mamba_n_heads", "mamba_num_heads", "n_mamba_heads", *["num_heads"] * is_pure]
    widths = ["mamba_d_head", "mamba_head_dim", "mamba_headdim", *["head_dim"] * is_pure]
    inner = section.width * (section.first(["mamba_expand", "expand"]) or 2)
    section.set(["mamba_d_ssm"], inner)
    section.set(counts, inner // STATE)
    section.set(widths, STATE)
    section.cap(_STATES, STATE)
    section.cap(["mamba_n_groups", "n_groups"], 2)

    keys, values = section.first(["linear_num_key_heads"]), section.first(["linear_num_value_heads"])
    section.set(["linear_num_key_heads"], HEADS // 2 if values > keys else HEADS)
    section.set(["linear_num_value_heads", "linear_num_heads"], HEADS)
    narrowest = min((old[key] for key in _LINEAR_HEAD_WIDTHS if _is_size(old.get(key))), default=1)
    section.set(_LINEAR_HEAD_WIDTHS, lambda head: section.width // HEADS * (1 if head == narrowest else 2))


def _attention(section: _Section, hidden: int) -> float:
    """Gives the factor by which the part of a head that RoPE sees has changed."""
    heads, share = section.first(_HEAD_COUNTS), section.width // HEADS
    if not heads:
        return 1
    section.set(_HEAD_COUNTS, HEADS)
    section.set(_KV_HEAD_COUNTS, lambda count: HEADS if count >= heads else min(count, HEADS // 2))
    section.cap(["o_groups"], HEADS)
    # An indexer sums its heads' rectified scores. With few heads, many sums would tie at 0.
    section.cap(["index_n_heads"], 8 * HEADS)
    # llama.cpp rotates an indexer's keys in blocks of 64.
    section.cap(["index_head_dim"], max(share, 64))
    head = section.first(_HEAD_WIDTHS) or hidden // heads
    if (rotated := section.first(["qk_rope_head_dim"])) and "qk_nope_head_dim" in section.old:
        section.set(["qk_nope_head_dim", "v_head_dim"], share)
        section.set(["qk_rope_head_dim"], share // 2)
        section.set(["qk_head_dim"], share + share // 2)
        section.set(_HEAD_WIDTHS, share // 2 if head == rotated else share + share // 2)
        return share / 2 / rotated
    new_head = share if head * heads == hidden else 2 * share
    section.set(_HEAD_WIDTHS, new_head)
    section.set(["v_head_dim"], lambda values: new_head if values == head else share)
    section.set(["global_head_dim"], lambda wider: new_head * max(1, wider // head))
    section.set(
        ["rotary_dim", "attn_rotary_emb", "qk_rope_head_dim"], lambda rotary: max(2, rotary * new_head // head // 2 * 2)
    )
    tied = {hidden // heads: share, head: new_head}
    section.set(["query_pre_attn_scalar"], lambda scalar: tied.get(scalar, max(1, scalar * new_head // head)))
    return new_head / head


def _experts(section: _Section) -> None:
    if section.first(_EXPERT_COUNTS) <= EXPERTS:
        return
    section.cap(_EXPERT_COUNTS, EXPERTS)
    section.cap(_CHOSEN_COUNTS, CHOSEN_EXPERTS)
    section.cap(["n_group", "num_expert_group"], EXPERT_GROUPS)
    is_limited = section.first(["topk_group"]) < section.first(["n_group", "num_expert_group"])
    section.cap(["topk_group"], CHOSEN_GROUPS if is_limited else EXPERT_GROUPS)


def _ropes(settings: Settings) -> list[Settings]:
    """Published configs keep RoPE's settings at their root, in a table, or in a table for each kind of layer."""
    tables = [table for key in ("rope_parameters", "rope_scaling") if isinstance(table := settings.get(key), dict)]
    return [settings, *tables, *(inner for table in tables for inner in table.values() if isinstance(inner, dict))]


def _resampled(values: list[Any], count: int) -> list[Any]:
    return [values[at * len(values) // count] for at in range(count)]


def _fit_rope(rope: Settings, head: int, factor: float) -> None:
    for key in ("partial_rotary_factor", "rotary_pct", "rope_pct"):
        if isinstance(rope.get(key), float) and int(head * rope[key]) % 2:
            rope[key] = (int(head * rope[key]) - 1) / head
    for key in ("short_factor", "long_factor"):
        if rope.get(key):
            rope[key] = _resampled(rope[key], int(len(rope[key]) * factor))
    if sections := rope.get("mrope_section"):
        later = [max(1, int(size * factor)) for size in sections[1:]]
        rope["mrope_section"] = [int(sum(sections) * factor) - sum(later), *later]


def _bring_switch_near(ropes: list[Settings]) -> None:
    """The length at which RoPE changes, and the longest context with it, since their ratio sets a scale."""
    kinds = {rope.get("rope_type") or rope.get("type") for rope in ropes[1:]}
    longest, original = "max_position_embeddings", "original_max_position_embeddings"
    has_switch = kinds & {"longrope", "su"} or any(rope.get("llama_4_scaling_beta") for rope in ropes)
    key = original if has_switch else longest if "dynamic" in kinds else None
    switch = next((rope[key] for rope in ropes if key and _is_size(rope.get(key))), 0)
    for rope in ropes if switch > ROPE_SWITCH else ():
        rope |= {key: rope[key] * ROPE_SWITCH // switch for key in (longest, original) if _is_size(rope.get(key))}


def _reaches(section: _Section) -> None:
    # A window that is as long as the context is one that is switched off.
    context = section.first(["max_position_embeddings"])
    keys = [*_REACHES, *["window_size"] * ("patch_size" not in section.old)]
    is_off = context and section.first(["sliding_window"]) >= context
    section.cap([key for key in keys if key != "sliding_window" or not is_off], WINDOW)


def smaller(settings: Settings, width: int, outer: Settings | None = None) -> Settings:
    """All of `settings`, made smaller. It changes their tables in place.

    `outer` is the section that this one refines, as a table of attention's or of one layer's settings does.
    """
    section = _Section((outer or {}) | settings, width)
    hidden = section.first(("embed_dim", *_WIDTHS))
    factor = 1.0
    if hidden > width:
        _state_space(section)
        if outer and "head_dim" in settings and _is_size(outer.get("head_dim")):
            section.old |= {"head_dim": outer["head_dim"], "global_head_dim": settings["head_dim"]}
        factor = _attention(section, hidden)
        _widths(section, hidden)
        if outer and "head_dim" in settings and "global_head_dim" in section.new:
            section.new["head_dim"] = section.new["global_head_dim"]
    _experts(section)
    _reaches(section)
    result = {key: section.new.get(key, value) for key, value in settings.items()}
    ropes = _ropes(result)
    for rope in ropes if factor != 1 else ():
        _fit_rope(rope, section.new.get("head_dim") or width // HEADS, factor)
    _bring_switch_near(ropes)
    return result
