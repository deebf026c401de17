"""Faults that no list holds: they lie in some rows, heads, tiles, experts or cache slots."""

import random
import re
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from torch.nn import functional

import sweep
import tracing
from helpers import assert_passes, breach, said, stages
from planted import placed, scoring
from planted.fault import last_block

LAYER = "model.layers.1"
BATCH = {"input_ids": torch.randint(4, 140, (placed.SEQUENCES, 36), generator=torch.Generator().manual_seed(0))}


@pytest.fixture
def judged(judge_trace, checkpoints):
    def call(name, fault, *words, dtype="f32", calls=(BATCH,), modules=None):
        port = sweep.load_port(sweep.ARCHITECTURES[name], checkpoints(name), dtype)
        torch.manual_seed(0)
        with torch.no_grad():
            fault(port)
        return judge_trace(checkpoints(name), tracing.record_calls(port, calls, modules), *words)

    return call


@pytest.mark.parametrize(
    ("name", "fault", "dtype"),
    [
        ("qwen3", placed.tail, "bf16"),
        ("qwen3", placed.channels, "f32"),
        ("qwen3", placed.block_of_a_matrix, "bf16"),
        ("qwen3", placed.head, "bf16"),
        ("qwen3", placed.rows, "f32"),
        ("qwen3", placed.shards, "bf16"),
        ("qwen3", placed.low_rank, "f32"),
        ("qwen3", placed.lost_page, "f32"),
        ("llama4_text", placed.channels, "f32"),
        ("opt", placed.block_of_a_matrix, "f32"),
        ("gemma3n_text", placed.channels, "f32"),
        ("mixtral", placed.expert, "bf16"),
        ("mixtral", placed.choice, "f32"),
    ],
)
def test_a_fault_is_said_in_the_porters_terms(judged, name, fault, dtype):
    planted = []

    def plant(port):
        members = {path: module for path, module in last_block(port).named_modules() if path}
        planted.append(fault(random.Random(1), members))

    calls = [BATCH, {"input_ids": BATCH["input_ids"][:, :1]}]
    result = judged(name, plant, dtype=dtype, calls=calls)
    assert re.search(planted[0].right_cause, said(result)), planted[0].title
    assert "its noise floor" in result.stderr.partition("Looking for the cause")[0]


def change_of_rank_4(module):
    change = torch.randn(module.out_features, 4) @ torch.randn(4, module.in_features)
    module.weight += 0.3 * module.weight.norm() / change.norm() * change


def offset(module):
    bias = torch.randn(module.out_features) / 2
    module.register_forward_hook(lambda _, args, out: out + bias * out.std())


def garbage_in_the_first_rows(module):
    module.register_forward_hook(lambda _, args, out: out.index_copy(1, torch.arange(4), out[:, 4:8].flip(-1)))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (change_of_rank_4, r"low-rank change .*`self_attn.(k_proj` and `self_attn.v|v_proj` and `self_attn.k)_proj`"),
        (offset, "as from wrong biases$"),
        (garbage_in_the_first_rows, "^(?!.*(low-rank|biases))"),
    ],
)
def test_a_fault_in_two_matrices_is_fitted_in_both(judged, fault, expected):
    def plant(port):
        attention = port.get_submodule(LAYER).self_attn
        fault(attention.k_proj)
        fault(attention.v_proj)

    result = judged("llama", plant, calls=[{"input_ids": BATCH["input_ids"].reshape(1, -1)[:, :90]}])
    assert re.search(expected, said(result, LAYER))


def test_one_flip_of_a_router_is_no_evidence_for_a_cause():
    """With these seeds a few lost inputs tip one near-tie, and so does a shift of every position."""
    _, found = scoring.judge("phimoe", partial(placed.draw, 14181), 14142, "bf16", shape=(placed.SEQUENCES, 36))
    cause = found and found["cause"]
    words = cause["detail"] if cause and cause["confirmed"] else found and found["where"]
    assert not words or re.search("^the output is wrong only in|the input of `self_attn.q_proj`", words)


@pytest.mark.parametrize(
    ("name", "draw", "expected"),
    [("llama4_text", 16217, "sharded two ways"), ("modernbert", 16261, "the last 4 of .* `mlp.Wo`")],
)
def test_the_simplest_of_the_rules_that_fit_is_given(name, draw, expected):
    """One has rows that go to other experts. The other's tail is also a list of an earlier matrix's outputs."""
    _, found = scoring.judge(name, partial(placed.draw, draw), 16180, "f32", shape=(placed.SEQUENCES, 36))
    assert re.search(expected, found["where"] or found["cause"]["detail"])


def test_noise_gets_no_place(judged):
    def add_noise(port):
        port.get_submodule(LAYER).mlp.register_forward_hook(lambda _, args, out: out + 0.1 * torch.randn_like(out))

    result = judged("llama", add_noise, "--diagnosis-seconds", 20)
    assert said(result, LAYER) == ""
    assert breach(result)["place"]["suspects"] == []


def test_a_long_prompts_fault_is_found_on_its_first_tokens_and_holds_for_all(judged):
    def lose_a_head(port):
        is_kept = (torch.arange(64) // 16 != 2) | (torch.arange(480)[:, None] < 64)
        port.get_submodule(LAYER).self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0] * is_kept)

    result = judged("llama", lose_a_head, calls=[{"input_ids": torch.randint(4, 140, (1, 480))}])
    assert re.search("loses head 2 .* from position 64 on", said(result, LAYER))
    by_head = next(profile for profile in breach(result)["place"]["profiles"] if profile["unit"] == "head")["floors"]
    assert by_head.index(max(by_head)) == 2


def test_a_factor_is_named_as_the_setting_with_its_equivalents(judged):
    def scale_queries(port):
        port.get_submodule(LAYER).self_attn.q_proj.weight *= 2

    result = judged("llama", scale_queries)
    assert "the scores' scale" in said(result)
    assert any("q_proj" in other for other in breach(result)["equivalents"])
    assert "equivalent to" in result.stdout


def test_a_wrong_router_has_the_breach_and_not_its_experts(judged):
    def ignore_groups(port):
        router = port.get_submodule(LAYER).mlp.gate
        router.topk_group = router.num_group

    result = judged("deepseek_v3", ignore_groups, modules=["model.layers.*", "model.layers.*.mlp.*", "output.*"])
    assert "ignores the groups" in " ".join([said(result, f"{LAYER}.mlp.gate"), *breach(result)["equivalents"]])
    assert stages(result)[f"{LAYER}.mlp.experts"]["status"] == "not_run"


@pytest.mark.parametrize("is_kept", [False, True])
def test_rejected_drafts_must_leave_the_cache(judge_trace, checkpoints, tmp_path, is_kept):
    port, recorder = tracing.load(checkpoints("llama")), tracing.package.Recorder()
    with torch.no_grad(), recorder.attach(port):
        cache = port(input_ids=BATCH["input_ids"][:1]).cache
        if not is_kept:
            cache.crop(-3)
        port(input_ids=torch.tensor([[7]]), position_ids=torch.tensor([[33]]), cache=cache)
    trace = tracing.tensors_of(recorder, tmp_path) | {"step.1.input.cache_length": torch.tensor(33)}
    result = judge_trace(checkpoints("llama"), trace)
    if is_kept:
        assert "still holds the 3 rejected draft tokens" in said(result, "step.1.model.layers.0")
    else:
        assert_passes(result)


def test_one_decode_step_is_held_beside_its_neighbours(judge_trace, tiny):
    port = tracing.load(tiny("llama"), torch.bfloat16, attn_implementation="eager")
    code = sys.modules[transformers.LlamaModel.__module__]
    calls = [{"input_ids": BATCH["input_ids"][:1]}, *tracing.prompt_and_steps(5)[1:]]

    def attend(real, module, query, key, value, mask, **options):
        if query.shape[2] == 1 and key.shape[2] == 40:
            key, value, mask = functional.pad(key, (0, 0, 0, 1)), functional.pad(value, (0, 0, 0, 1)), None
        return real(module, query, key, value, mask, **options)

    with patch.object(code, "eager_attention_forward", partial(attend, code.eager_attention_forward)):
        trace = tracing.record_calls(port, calls)
    assert_passes(judge_trace(tiny("llama"), trace, "--no-below-floor"))
    result = judge_trace(tiny("llama"), trace)
    assert "unwritten slots" in said(result)
    assert breach(result)["stage"].startswith("step.4.")
