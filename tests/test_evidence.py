"""No pass without evidence: what a trace leaves out, or gives wrongly, never counts as passed."""

import random

import pytest
import torch

from helpers import PICTURES, assert_passes, assert_refused, breach, stages
from tracing import IDS, load, picture_inputs, prompt_and_steps, record_calls, tensors_of

QUICK = "--no-diagnosis"


@pytest.fixture
def llama_trace(tiny, tmp_path):
    return tensors_of(record_calls(load(tiny("llama")), prompt_and_steps()), tmp_path)


def without(tensors, *parts):
    return {name: tensor for name, tensor in tensors.items() if not any(part in name for part in parts)}


def test_a_mask_that_hides_every_row_is_refused_by_name(judge_trace, tiny, llama_trace):
    noise = {name: torch.randn_like(t) if "layers" in name else t for name, t in without(llama_trace, "step").items()}
    result = judge_trace(tiny("llama"), noise | {"input.attention_mask": torch.zeros_like(IDS)})
    assert_refused(result, "`input.attention_mask` marks every token as padding")


def test_a_step_whose_only_token_is_padding_is_not_judged(judge_trace, tiny, llama_trace):
    mask = torch.nn.functional.pad(torch.ones_like(IDS), (0, 1))
    result = judge_trace(tiny("llama"), llama_trace | {"step.1.input.attention_mask": mask})
    assert (result.code, result.report["verdict"]) == (2, "incomplete")
    assert "mask" in stages(result)["step.1.model.layers.0"]["reason"]


def test_a_port_that_died_in_a_later_step_is_incomplete(judge_trace, tiny, llama_trace):
    result = judge_trace(tiny("llama"), without(llama_trace, "step.1.model", "step.1.lm_head", "step.1.output"))
    assert (result.code, result.report["verdict"]) == (2, "incomplete")
    assert sorted(stages(result, "not_run")) == [
        f"step.1.{name}" for name in ("lm_head", "model.layers.0", "model.layers.1", "output.logits")
    ]


def test_positions_are_checked_unless_a_map_trusts_them(judge_trace, shared_checkpoint):
    folder = shared_checkpoint("qwen2_5_vl")
    inputs = picture_inputs(folder, PICTURES / "wide.png")
    trace = record_calls(load(folder), [inputs | {"position_ids": torch.arange(inputs["input_ids"].shape[1])[None]}])
    result = judge_trace(folder, trace, "--keep-going", QUICK)
    breach(result, "input.position_ids")
    assert list(stages(result, "fail")) == ["input.position_ids"]
    assert "model.visual.blocks.0" in stages(result, "pass")
    assert "model.language_model.layers.0" in stages(result, "not_run")

    trusting = judge_trace(folder, trace, map='trust = ["input.position_ids"]')
    assert_passes(trusting)
    assert "input.position_ids" in trusting.report["trusted"]


@pytest.mark.parametrize(("first", "is_right"), [(2, True), (0, False)])
def test_positions_start_where_the_models_own_do(judge_trace, tiny, first, is_right):
    inputs = {"input_ids": IDS, "position_ids": torch.arange(IDS.shape[1])[None] + first}
    result = judge_trace(tiny("roberta"), record_calls(load(tiny("roberta")), [inputs]), QUICK)
    assert stages(result)["input.position_ids"]["status"] == ("pass" if is_right else "fail")
    assert result.code == (0 if is_right else 1)


def test_packed_sequences_pass_once_their_positions_are_trusted(judge_trace, tiny):
    packed = {"input_ids": IDS, "position_ids": torch.arange(IDS.shape[1])[None] % 12, "use_cache": False}
    trace = record_calls(load(tiny("llama")), [packed])
    breach(judge_trace(tiny("llama"), trace, QUICK), "input.position_ids")
    assert_passes(judge_trace(tiny("llama"), trace, map='trust = ["input.position_ids"]'))


def test_embeddings_that_come_with_their_ids_are_checked(judge_trace, tiny, llama_trace):
    embeddings = load(tiny("llama")).get_input_embeddings()(IDS).detach()
    result = judge_trace(tiny("llama"), llama_trace | {"input.inputs_embeds": embeddings})
    assert_passes(result)
    assert "input.inputs_embeds" not in result.report["trusted"]
    breach(
        judge_trace(tiny("llama"), llama_trace | {"input.inputs_embeds": embeddings * 2}, QUICK), "input.inputs_embeds"
    )


def test_a_picture_that_the_trace_never_saw_is_no_pass(judge_trace, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("qwen2_5_vl")
    trace = tensors_of(record_calls(load(folder), [{"input_ids": IDS}]), tmp_path)
    asking = ("--image", PICTURES / "wide.png", "--prompt", "Hi", QUICK)
    breach(judge_trace(folder, trace, *asking), "input.input_ids")
    masked_only = without(trace, "input_ids") | {"input.attention_mask": torch.ones_like(IDS)}
    embedded = masked_only | {"input.inputs_embeds": load(folder).get_input_embeddings()(IDS).detach()}
    assert_refused(judge_trace(folder, embedded, *asking), "no `input.input_ids`")


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("granite", lambda model: setattr(model.config, "logits_scaling", 1.0)),
        ("gemma2", lambda model: setattr(model.config, "final_logit_softcapping", None)),
        ("bert", lambda model: setattr(model.cls.predictions.transform, "transform_act_fn", torch.nn.ReLU())),
    ],
)
def test_what_follows_the_last_module_is_judged(judge_trace, tiny, tmp_path, name, spoil):
    model = load(tiny(name))
    spoil(model)
    trace = tensors_of(record_calls(model, [{"input_ids": IDS}]), tmp_path)
    breach(judge_trace(tiny(name), trace, QUICK), "output.logits")
    assert judge_trace(tiny(name), without(trace, "output.")).code == 2


def test_coverage_is_counted_within_each_step(judge_trace, tiny, llama_trace):
    assert_passes(judge_trace(tiny("llama"), without(llama_trace, "output."), "--require-coverage"))
    sparse = without(llama_trace, "lm_head", "output.")
    result = judge_trace(tiny("llama"), sparse, "--partial")
    assert_passes(result)
    assert result.report["uncovered"] == ["model.norm", "lm_head"]
    assert (
        "[partial; 4 stages; 2 modules not covered; taken on trust: input.input_ids, step.*.input.input_ids]"
        in result.stdout
    )
    demanding = judge_trace(tiny("llama"), sparse, "--partial", "--require-coverage")
    assert (demanding.code, demanding.report["verdict"]) == (2, "incomplete")


def test_coverage_follows_data_and_not_time(judge_trace, tiny):
    inputs = {"input_ids": IDS, "pixel_values": torch.randn(1, 3, 16, 16)}
    trace = record_calls(load(tiny("clip")), [inputs], modules=["text_model.encoder.layers.*"])
    assert "vision_model.encoder.layers.1" in judge_trace(tiny("clip"), trace).report["uncovered"]


def test_one_narrow_tensor_loosens_only_the_stages_that_it_touches(judge_trace, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("llama", "default")

    def judged(scale):
        model = load(folder)
        model.model.layers[2].register_forward_hook(lambda _, args, output: output * scale)
        trace = tensors_of(record_calls(model, prompt_and_steps()), tmp_path)
        return judge_trace(folder, trace | {"model.layers.0": trace["model.layers.0"].bfloat16()}, QUICK)

    honest = judged(1)
    assert_passes(honest)
    loose = [name for name, stage in stages(honest).items() if stage["noise_floor"] > 1e-4]
    assert loose == ["model.layers.0", "model.layers.1", "step.1.model.layers.1"]
    breach(judged(1.0005), "model.layers.2")


def test_a_narrow_port_may_dump_its_logits_in_f32(judge_trace, tiny, tmp_path):
    model = load(tiny("llama"), torch.bfloat16)
    model.lm_head.forward = lambda hidden: hidden.float() @ model.lm_head.weight.float().T
    result = judge_trace(tiny("llama"), record_calls(model, prompt_and_steps()))
    assert_passes(result)
    assert result.report["dtype"] == "bf16"


def test_the_report_says_what_the_input_was_too_small_for(judge_trace, tiny):
    short = judge_trace(tiny("gemma2"), record_calls(load(tiny("gemma2")), [{"input_ids": IDS[:, :8]}]))
    assert short.report["unexercised"] == [
        "the sliding window of 8 tokens (never passed)",
        "the cache (no decode step)",
    ]
    assert (
        judge_trace(tiny("gemma2"), record_calls(load(tiny("gemma2")), prompt_and_steps())).report["unexercised"] == []
    )


def damaged(tensors, chance):
    """Each tensor may be deleted, emptied or cut short, and each step may get a mask that hides some tokens."""
    changes = [lambda t: None, lambda t: None, lambda t: None, lambda t: t[:, :0], lambda t: t[:, -1:]]
    found = {}
    for name, tensor in tensors.items():
        # Without its input a step is not there at all, and then neither is its fault.
        is_spared = "input." in name or chance.random() < 0.6
        if (changed := tensor if is_spared else chance.choice(changes)(tensor)) is not None:
            found[name] = changed
    for prefix, tokens in (("", IDS.shape[1]), ("step.1.", IDS.shape[1] + 1)):
        if chance.random() < 0.25:
            real = chance.choice([0, 1, tokens - 1])
            found[f"{prefix}input.attention_mask"] = (torch.arange(tokens) < real).long()[None]
    return found


@pytest.mark.parametrize("fault", ["model.layers.1.mlp", "model.norm", "decode", "logits_scaling"])
def test_no_damage_to_a_faulty_trace_gets_it_a_pass(judge_trace, tiny, tmp_path, fault):
    model = load(tiny("granite"))
    if fault == "logits_scaling":
        model.config.logits_scaling = 1.0
    elif fault == "decode":
        model.model.layers[0].register_forward_hook(lambda _, args, out: out.flip(-1) if out.shape[1] == 1 else out)
    else:
        model.get_submodule(fault).register_forward_hook(lambda _, args, output: output * 1.1)
    trace, chance = tensors_of(record_calls(model, prompt_and_steps()), tmp_path), random.Random(fault)
    codes = [judge_trace(tiny("granite"), damaged(trace, chance), "--require-coverage", QUICK).code for _ in range(12)]
    assert set(codes) <= {1, 2}, codes
