"""Dumps under a port's own names and layouts, with no map."""

import random
import tomllib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import sweep
from helpers import assert_passes, assert_refused, breach, stages
from sweep import judging
from tracing import IDS, load, prompt_and_steps, record_calls, tensors_of


def numpy_gpt2(folder, ids, fault=None):
    """An independent port, which dumps what a porter would."""
    weights = {name.removeprefix("transformer."): value for name, value in load_file(folder / "f32").items()}
    dump = {"prompt": ids}

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        return (
            centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]
            + weights[f"{name}.bias"]
        )

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = dump["embedded"] = weights["wte.weight"][ids] + weights["wpe.weight"][: len(ids)]
    for at in range(4):
        name = f"h.{at}"
        qkv = linear(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
        q, k, v = qkv.reshape(len(ids), 3, 4, -1).transpose(1, 2, 0, 3)
        scores = dump[f"blk{at + 1}_scores"] = q @ k.mT / np.float32(q.shape[-1] ** 0.5)
        scores = np.exp(scores - scores.max(-1, keepdims=True)) * np.tri(len(ids), dtype=np.float32)
        heads = dump[f"blk{at + 1}_heads"] = scores / scores.sum(-1, keepdims=True) @ v
        x = dump[f"blk{at + 1}_mid"] = x + linear(heads.swapaxes(0, 1).reshape(x.shape), f"{name}.attn.c_proj")
        up = linear(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
        bent = (
            np.maximum(up, 0)
            if fault in (at, "all")
            else up / 2 * (1 + np.tanh(0.7978845608 * (up + 0.044715 * up**3)))
        )
        x = x + linear(bent, f"{name}.mlp.c_proj")
        dump[f"blk{at + 1}_out"] = x.T
    dump["scores"] = norm(x, "ln_f")[-1] @ weights["wte.weight"].T
    return {name: torch.tensor(value) for name, value in dump.items()}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    from safetensors.torch import load_file, save_file

    folder = tmp_path_factory.mktemp("pairing") / "gpt2"
    sweep.save_checkpoint(sweep.ARCHITECTURES["gpt2"].with_settings(num_hidden_layers=4), folder, seed=1)
    save_file({name: value.float() for name, value in load_file(folder / "model.safetensors").items()}, folder / "f32")
    return folder


def test_a_numpy_port_needs_no_map_and_its_map_gives_the_same_verdict(judge_trace, gpt2):
    dump = numpy_gpt2(gpt2, IDS[0].numpy() % 100)
    result = judge_trace(gpt2, dump, "--require-coverage")
    assert_passes(result)
    assert {"transformer.h.3", "transformer.h.0.attn.c_proj:input", "output.logits"} <= stages(result).keys()
    assert "blk1_scores" in result.stdout + result.stderr
    again = judge_trace(gpt2, dump, map=(result.out / "map.toml").read_text())
    assert stages(again).keys() == stages(result).keys()
    assert_passes(again)


@pytest.mark.parametrize(("fault", "layer"), [(0, 0), (2, 2), (3, 3), ("all", 0)])
def test_a_fault_is_put_on_its_block_with_its_cause(judge_trace, gpt2, fault, layer):
    cause = breach(judge_trace(gpt2, numpy_gpt2(gpt2, IDS[0].numpy() % 100, fault)), f"transformer.h.{layer}")["cause"]
    assert (cause["name"], cause["confirmed"]) == ("activation", True)


def merged(trace, parts):
    """As a port has them that multiplies by one fused matrix."""
    for name in [name for name in trace if name.endswith(parts[0])]:
        names = [name.removesuffix(parts[0]) + part for part in parts]
        trace[f"{name} fused"] = torch.cat([trace.pop(one) for one in names], -1)


def disguised(trace, seed):
    """Renamed, shuffled and laid out anew, with no steps marked, among junk and near-copies."""
    draw, dump, trace = random.Random(seed), [], dict(trace)
    if draw.random() < 0.7:
        merged(trace, ["q_proj", "k_proj", "v_proj"])
        merged(trace, ["gate_proj", "up_proj"])
    for name, tensor in trace.items():
        layouts = [lambda x: [x]]
        if tensor.is_floating_point() and tensor.shape[-1] == 64 and "fused" not in name:
            layouts += [
                lambda x: [x[0].T],
                lambda x: [x.unflatten(-1, (4, -1)).transpose(1, 2)],
                lambda x: [x.flatten()],
            ]
            layouts += [lambda x: [torch.cat([x, torch.randn_like(x[:, :8])], 1)]] * (tensor.shape[1] > 1)
            noise = draw.choice([0, 0.2, 100]) * torch.randn_like(tensor)
            dump += [tensor * (1 + noise)] * (draw.random() < 0.5)
        dump += draw.choice(layouts)(tensor)
    draw.shuffle(dump)
    return {f"t{at}": tensor for at, tensor in enumerate(dump)}


FAULTS = {
    "none": lambda output, is_decode: output,
    "small": lambda output, is_decode: output * 1.1,
    "gross": lambda output, is_decode: output.flip(-1) * 3,
    "in decode": lambda output, is_decode: output * (1.5 if is_decode else 1),
}
BLOCKS = ["model.layers.*", "output.*"]
INSIDE = [*BLOCKS, *(f"model.layers.*.{part}_proj" for part in ("self_attn.*", "mlp.*"))]


@pytest.mark.parametrize(("dtype", "modules"), [(torch.float32, INSIDE), (torch.bfloat16, BLOCKS)], ids=["f32", "bf16"])
@pytest.mark.parametrize(("seed", "fault"), list(enumerate(FAULTS)))
def test_a_disguised_trace_gets_the_verdict_and_stage_of_the_named_one(
    judge_trace, tiny, tmp_path, dtype, modules, seed, fault
):
    torch.manual_seed(seed)
    port = load(tiny("llama"), dtype)
    faulty = port.model.layers[seed % 2].mlp.up_proj
    faulty.register_forward_hook(lambda _, args, x: FAULTS[fault](x, x.shape[1] == 1))
    trace = tensors_of(record_calls(port, prompt_and_steps(2), modules), tmp_path)
    named, paired = (judge_trace(tiny("llama"), one, "--no-diagnosis") for one in (trace, disguised(trace, seed)))
    assert paired.code == named.code == int(fault != "none"), paired
    assert stages(paired, "pass").keys() >= stages(named, "pass").keys(), paired
    assert stages(paired, "fail").keys() == stages(named, "fail").keys(), paired


def by_ranks(trace):
    """Two ranks: columns of the MLP and of the padded vocabulary are shards, and its output is a partial sum."""
    dump = {"ids": trace["input.input_ids"]}
    for layer in range(2):
        up, down = (trace[f"model.layers.{layer}.mlp.{name}_proj"] for name in ("up", "down"))
        other = down.std() * torch.randn_like(down) / 2
        for rank, (shard, term) in enumerate(zip(up.chunk(2, -1), (down / 2 + other, down / 2 - other), strict=True)):
            dump |= {f"rank{rank}/up{layer + 1}": shard, f"rank{rank}/down{layer + 1}": term}
        dump[f"out{layer + 1}"] = trace[f"model.layers.{layer}"]
    return dump | {"scores": torch.nn.functional.pad(trace["output.logits"], (0, 64), value=-1e9)}


def test_shards_are_joined_and_partial_sums_added_by_a_short_map(judge_trace, tiny, tmp_path):
    dump = by_ranks(tensors_of(record_calls(load(tiny("llama")), prompt_and_steps(0), INSIDE), tmp_path))
    result = judge_trace(tiny("llama"), dump)
    assert_passes(result)
    assert stages(result)["model.layers.1.mlp.up_proj"]["dump_name"] == "rank0/up2, rank1/up2"
    assert stages(result)["model.layers.0.mlp.down_proj"]["dump_name"] == "rank0/down1 + rank1/down1"
    text = (result.out / "map.toml").read_text()
    assert tomllib.loads(text)["rename"]["out*"] == "model.layers.{*-1}"
    assert stages(judge_trace(tiny("llama"), dump, map=text), "pass").keys() == stages(result).keys()
    del dump["rank1/up2"]
    assert_refused(judge_trace(tiny("llama"), dump, map=text), "[join] lists for `model.layers.1.mlp.up_proj`")


def test_a_wrong_cache_fails_though_no_step_reads_it(judge_trace, tiny, tmp_path):
    trace = tensors_of(record_calls(load(tiny("llama")), prompt_and_steps(0), states=True), tmp_path)
    trace["kv.1.key"] = trace["kv.1.key"].roll(1, 2)
    result = judge_trace(tiny("llama"), {f"t{at}": one for at, one in enumerate(trace.values())}, "--no-diagnosis")
    breach(result, "kv.1.key")
    assert f"kv.1.key (`t{list(trace).index('kv.1.key')}` in the dump)" in result.stdout


def test_the_references_own_tensors_beside_a_faulty_ports_are_no_pass(judge_trace, tiny, tmp_path):
    port, dump = load(tiny("roberta")), {"ids": IDS}
    for side in ("theirs", "mine"):
        trace = tensors_of(record_calls(port, prompt_and_steps(0)), tmp_path)
        dump |= {f"{side}{layer}": trace[f"encoder.layer.{layer}"] for layer in range(2)}
        port.encoder.layer[1].output.dense.register_forward_hook(lambda _, args, output: 1.2 * output)
    assert_refused(judge_trace(tiny("roberta"), dump), "two ways", "`mine1`")


def test_a_map_that_states_only_the_precision_leaves_the_names_to_be_found(judge_trace, tiny, tmp_path):
    port = load(tiny("llama"))
    for module in port.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args: args[0].bfloat16().float())
    trace = tensors_of(record_calls(port, prompt_and_steps(1), BLOCKS), tmp_path)
    dump = {f"t{at}": tensor for at, tensor in enumerate(trace.values())}
    line = breach(judge_trace(tiny("llama"), dump), "model.layers.0")["mixture"]
    result = judge_trace(tiny("llama"), dump, map=line)
    assert_passes(result)
    assert_passes(judge_trace(tiny("llama"), dump, map=(result.out / "map.toml").read_text()))


@pytest.mark.parametrize("name", ["qwen2_vl", "t5", "whisper", "vit", "paligemma", "instructblip", "qwen2_audio"])
def test_pictures_sound_and_a_decoders_ids_are_found_too(tmp_path, name):
    # This seed puts a gross fault in the last block of an encoder, whose decoder's blocks have another size.
    seed = 36363 if name == "instructblip" else 2
    outcomes = judging.judge(name, tmp_path / name, seed, dtypes=["f32"], is_unnamed=True)
    assert {outcome.word for outcome in outcomes.values()} == {"pass"}, outcomes


def test_a_fault_in_a_block_that_nothing_reads_is_still_found(judge_trace, tmp_path):
    architecture = sweep.ARCHITECTURES["llava"]
    sweep.save_checkpoint(architecture, tmp_path / "model", seed=1)
    port = sweep.load_port(architecture, tmp_path / "model", "f32")
    port.model.vision_tower.encoder.layers[-1].mlp.register_forward_hook(lambda _, args, output: -2 * output)
    named = tensors_of(record_calls(port, [architecture.inputs(1)]), tmp_path)
    dump = {f"t{random.Random(name).getrandbits(32)}": tensor for name, tensor in named.items()}
    breach(judge_trace(tmp_path / "model", dump, "--no-diagnosis"), "model.vision_tower.encoder.layers.1")


def test_logits_that_are_dumped_twice_show_the_dtype_of_a_port_with_wide_residuals(tmp_path):
    outcomes = judging.judge("mamba", tmp_path / "mamba", seed=2, dtypes=["bf16"], is_unnamed=True)
    assert {outcome.word for outcome in outcomes.values()} == {"pass"}, outcomes


def test_stacked_hidden_states_need_no_ids_with_a_prompt(judge_trace, shared_checkpoint):
    from transformers import AutoTokenizer

    folder = shared_checkpoint("llama")
    turn = [{"role": "user", "content": "Hi"}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        turn, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        output = load(folder)(**ids, output_hidden_states=True)
    result = judge_trace(folder, {"states": torch.stack(output.hidden_states), "y": output.logits}, "--prompt", "Hi")
    assert_passes(result)
    assert {"model.embed_tokens", "model.layers.0", "model.norm"} <= stages(result).keys()


def test_logits_that_no_step_gives_are_no_pass(judge_trace, tiny, tmp_path):
    logits = tensors_of(record_calls(load(tiny("llama")), prompt_and_steps(0)), tmp_path)["output.logits"]
    dump = {"ids": IDS, "first": logits}
    assert_passes(judge_trace(tiny("llama"), dump | {"chances": logits.softmax(-1), "last": logits[:, -1]}))
    assert_refused(judge_trace(tiny("llama"), dump | {"second": torch.randn(1, 256)}), "second may be logits")
    assert judge_trace(tiny("llama"), dump | {"first": logits.flip(1)}, "--no-diagnosis").code == 1


def test_a_dump_of_another_model_is_refused(judge_trace, tiny, gpt2):
    assert_refused(judge_trace(tiny("llama"), numpy_gpt2(gpt2, IDS[0].numpy() % 100)), "Check that --model")
