"""Faults of kernels, routers and shards, rebuilt from the descriptions in public bug reports."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .fault import Plant, Planted, last_block

Operands = tuple[Tensor, Tensor, Tensor]


def _on_operands(attention: Any, edit: Callable[[Tensor, Tensor, Tensor], Operands]) -> None:
    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
        query, key, value = edit(query, key, value)
        seen = mask if mask is None else functional.pad(mask, (0, key.shape[2] - mask.shape[-1]), value=True)
        return sdpa_attention_forward(module, query, key, value, seen, **kwargs)

    AttentionInterface.register("planted", attend)
    attention.config = copy.deepcopy(attention.config)
    attention.config._attn_implementation = "planted"


def last_tile_unmasked(port: Any) -> Planted:
    """flashinfer-ai/flashinfer#5090"""

    def filled(tensor: Tensor) -> Tensor:
        return functional.pad(tensor, (0, 0, 0, -tensor.shape[2] % 64))

    _on_operands(last_block(port).attention.self, lambda query, key, value: (query, filled(key), filled(value)))
    return Planted("the zeros that fill the last tile of keys are attended to", "beyond|unwritten|past the end")


def bias_on_every_rank(port: Any) -> Planted:
    """Wenyueh/MinivLLM#80"""
    last_block(port).mlp.c_proj.bias *= 2
    return Planted("two ranks each add the bias", r"mlp(\.c_proj)?.*(bias|offset)|(bias|offset).*mlp")


def routed_scale_twice(port: Any) -> Planted:
    """vllm-project/vllm#24119"""
    last_block(port).mlp.gate.routed_scaling_factor **= 2
    return Planted("the routed experts are scaled twice", r"routed_scaling_factor|mlp\.experts`.* 2\.5")


def shared_expert_scaled(port: Any) -> Planted:
    """sgl-project/sglang#28237"""
    mlp = last_block(port).mlp
    mlp.shared_experts.register_forward_hook(lambda _, args, output: output / mlp.gate.routed_scaling_factor)
    return Planted("the shared expert is divided by the routed scale", r"shared_experts.* 0\.4")


def one_pick_lost(port: Any) -> Planted:
    """sgl-project/sglang#36515"""
    last_block(port).mlp.gate.top_k -= 1
    return Planted("the router picks one expert too few", "top_k|num_experts_per_tok|other experts")


def norm_overruns_its_row(port: Any) -> Planted:
    """ROCm/aiter#5044"""

    def overrun(_: Any, args: Any, output: Tensor) -> Tensor:
        rows = output.flatten(0, -2).clone()
        rows[1:, 0] = rows[:-1, -1]
        return rows.reshape(output.shape)

    last_block(port).post_attention_layernorm.register_forward_hook(overrun)
    return Planted("a norm writes over the next row's first channel", r"channel 0\b")


def rope_skips_later_sequences(port: Any) -> Planted:
    """ml-explore/mlx#3949"""

    def only_the_first(query: Tensor, key: Tensor, value: Tensor) -> Operands:
        if query.shape[2] == 1:
            query, key = query.clone(), key.clone()
            query[1:], key[1:, :, -1] = 0, 0
        return query, key, value

    _on_operands(last_block(port).self_attn, only_the_first)
    return Planted("in decode, RoPE writes only the first sequence", "every sequence of the batch but the first")


def high_experts_never_picked(port: Any) -> Planted:
    """kekzl/imp#2056"""

    def capped(gate: Any, args: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, weights, _ = output
        best, picks = logits.float().softmax(-1)[:, : logits.shape[1] // 2].topk(gate.top_k)
        return logits, functional.normalize(best, p=1).to(weights.dtype), picks

    last_block(port).mlp.gate.register_forward_hook(capped)
    return Planted("the router sees only the first half of the experts", "other experts|never")


def last_expert_misaddressed(port: Any) -> Planted:
    """huggingface/kernels-community#1028"""
    experts = last_block(port).mlp.experts
    experts.gate_up_proj[-1] = experts.gate_up_proj[1]
    return Planted("the last expert reads another's weights", rf"expert {len(experts.gate_up_proj) - 1}\b")


def one_kv_head_for_all(port: Any) -> Planted:
    """PSAL-POSTECH/ONNXim#34"""

    def first(tensor: Tensor) -> Tensor:
        return tensor[:, :1].expand_as(tensor)

    _on_operands(last_block(port).self_attn, lambda query, key, value: (query, first(key), first(value)))
    return Planted("every head reads the first KV head", r"KV head|heads 2 (and|to) 3")


REPORTED: list[tuple[str, Plant]] = [
    ("bert", last_tile_unmasked),
    ("gpt2", bias_on_every_rank),
    ("deepseek_v3", routed_scale_twice),
    ("deepseek_v3", shared_expert_scaled),
    ("qwen3_moe", one_pick_lost),
    ("llama", norm_overruns_its_row),
    ("llama", rope_skips_later_sequences),
    ("mixtral", high_experts_never_picked),
    ("mixtral", last_expert_misaddressed),
    ("llama", one_kv_head_for_all),
]
