"""What kernels, caches and loaders get wrong inside one block: a wrong index, a saturated type, a wrong join."""

import re

import pytest
import torch
import transformers
from torch.nn import functional

import sweep
import tracing
from helpers import said

IDS = torch.randint(4, 140, (1, 80), generator=torch.Generator().manual_seed(0))
LAYER = "model.layers.1"


def attending(operands=lambda key, value: (key, value), sees=lambda query, key: key <= query, weigh=None):
    def attend(module, query, key, value, mask, scaling, **options):
        is_faulty, places = module.layer_idx == 1, torch.arange(key.shape[2])
        key, value = operands(key.clone(), value.clone()) if is_faulty else (key, value)
        key, value = (one.repeat_interleave(module.num_key_value_groups, 1) for one in (key, value))
        seen = sees(places[:, None], places) if is_faulty else places <= places[:, None]
        scores = (query @ key.mT * scaling).masked_fill(~seen, -1e30)
        return ((weigh(scores) if is_faulty and weigh else scores.softmax(-1)) @ value).transpose(1, 2), None

    def plant(port):
        transformers.AttentionInterface.register("faulty", attend)
        port.config._attn_implementation = "faulty"

    return plant


def page_read_twice(key, value):
    key[:, :, 32:48], value[:, :, 32:48] = key[:, :, 16:32], value[:, :, 16:32]
    return key, value


def stale_values(key, value):
    value[:, :, 16:32] = torch.randn_like(value[:, :, 16:32])
    return key, value


def splits_averaged(scores):
    splits = functional.pad(scores, (0, 16), value=-1e30).unflatten(-1, (-1, 32))
    is_used = splits.amax(-1, keepdim=True) > -1e29
    return (splits.softmax(-1) * is_used / is_used.sum(-2, keepdim=True)).flatten(-2)[..., :-16]


def late_mlp(port):
    port.get_submodule(LAYER).mlp.register_forward_hook(lambda _, args, out: out.roll(1, 1))


def saturated_activations(port):
    port.get_submodule(LAYER).mlp.down_proj.register_forward_pre_hook(lambda _, args: args[0].clamp(-1, 1))


def norms_without_a_tail(port):
    def without_a_tail(_, args, out):
        return out * (args[0].square().sum(-1, keepdim=True) / args[0][..., :32].square().sum(-1, keepdim=True)).sqrt()

    port.get_submodule(LAYER).input_layernorm.register_forward_hook(without_a_tail)
    port.get_submodule(LAYER).post_attention_layernorm.register_forward_hook(without_a_tail)


def alternating_gate_and_up(port):
    gate, up = (port.get_submodule(f"{LAYER}.mlp.{name}_proj").weight for name in ("gate", "up"))
    fused = torch.cat([gate, up])
    gate.copy_(fused[0::2])
    up.copy_(fused[1::2])


def normed_residual(port):
    layer = port.get_submodule(LAYER)

    def forward(hidden, **arguments):
        hidden = layer.input_layernorm(hidden)
        hidden = hidden + layer.self_attn(hidden_states=hidden, **arguments)[0]
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    layer.forward = forward


def short_table(port):
    forward = port.model.rotary_emb.forward
    port.model.rotary_emb.forward = lambda hidden, position_ids: forward(hidden, position_ids % 64)


def bias_on_two_ranks(port):
    for name in "qkv":
        port.get_submodule(f"{LAYER}.self_attn.{name}_proj").bias *= 2


def one_shard_of_the_vocabulary(port):
    port.model.embed_tokens.weight[70:] = torch.randn_like(port.model.embed_tokens.weight[70:])


def unbiased_variance(port):
    def forward(norm, x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + norm.eps).sqrt() * norm.weight + norm.bias

    for norm in (port.bert.encoder.layer[1].attention.output.LayerNorm, port.bert.encoder.layer[1].output.LayerNorm):
        norm.forward = lambda x, norm=norm: forward(norm, x.float()).to(x.dtype)


def positions_after_padding(port):
    table = port.bert.embeddings.position_embeddings
    table.register_forward_pre_hook(lambda _, args: args[0] + 2)


def expert_capacity(port):
    def dropping(_, args):
        hidden, picks, weights = args
        rows_so_far = [[int((picks[: row + 1] == pick).sum()) for pick in own] for row, own in enumerate(picks)]
        return hidden, picks, weights * (torch.tensor(rows_so_far) <= 12)

    port.get_submodule(LAYER).mlp.experts.register_forward_pre_hook(dropping)


FAULTS = {
    "page": (attending(page_read_twice), "keys and values .* positions 32 to 47 .* from 16 positions earlier"),
    "one KV head": (
        attending(lambda *both: [one[:, :1].expand_as(one) for one in both]),
        "keys and values .* from the first KV head",
    ),
    "stale": (attending(stale_values), "comes through the values .* positions 16 to 31"),
    "diagonal": (attending(sees=lambda query, key: key // 16 <= query // 16), "diagonal's tiles of 16"),
    "chunks": (attending(sees=lambda query, key: (key <= query) & (key // 24 == query // 24)), "each chunk of 24"),
    "splits": (attending(weigh=splits_averaged), "each tile of (16|32) keys.* joins its partial results wrongly"),
    "rows": (late_mlp, "`mlp.* from 1 position earlier"),
    "clamp": (saturated_activations, "clamps the input of `mlp.down_proj` at a size of 1$"),
    "norms": (norms_without_a_tail, "own wrong scale in the outputs of `.*layernorm` and `.*layernorm`"),
    "fused": (alternating_gate_and_up, "read as alternating rows"),
    "residual": (normed_residual, "taken after `input_layernorm`"),
    "table": (short_table, "start again after 64 tokens"),
    "bias": (bias_on_two_ranks, "added 2 times"),
    "vocabulary": (one_shard_of_the_vocabulary, r"tokens with an id of 7\d or more, and none of 6\d or less"),
}


@pytest.fixture
def judged(judge_trace, checkpoints):
    def call(name, plant, ids=IDS, dtype="f32", modules=None):
        port = sweep.load_port(sweep.ARCHITECTURES[name], checkpoints(name), dtype)
        torch.manual_seed(0)
        with torch.no_grad():
            plant(port)
        return judge_trace(checkpoints(name), tracing.record_calls(port, [{"input_ids": ids}], modules))

    return call


@pytest.mark.parametrize(("plant", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_decoders_fault_is_said(judged, plant, expected):
    result = judged("qwen2", plant, modules=["model.embed_tokens", "model.layers.*", "output.*"])
    assert re.search(expected, said(result))


@pytest.mark.parametrize(
    ("name", "plant", "dtype", "expected"),
    [
        ("bert", unbiased_variance, "bf16", "the variance by n - 1"),
        ("bert", positions_after_padding, "f32", "position_embeddings` are 2 too high"),
        ("mixtral", expert_capacity, "f32", "takes only its first 12 rows"),
    ],
)
def test_another_familys_fault_is_said(judged, name, plant, dtype, expected):
    assert expected in said(judged(name, plant, IDS[:, :56], dtype))
