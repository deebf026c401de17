"""Ports that are wrong, or traces that show too little, under default settings. None may pass."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import parity as package
from helpers import PICTURES, assert_passes, assert_refused, breach, stages
from tracing import IDS, load, prompt_and_steps, record_calls, record_generation, tensors_of, write_trace

QUICK = "--no-diagnosis"


@torch.no_grad()
def decode(
    port, steps, prompt=None, pick=lambda logits: logits.argmax(-1), later=lambda output: {"cache": output.cache}
):
    """A plain loop. `later` gives what a later step takes besides the chosen token."""
    recorder, chosen = package.Recorder(), []
    with recorder.attach(port):
        output = port(**prompt or {"input_ids": IDS})
        for _ in range(steps):
            chosen.append(pick(output.logits[:, -1:]))
            output = port(input_ids=chosen[-1], **later(output))
    return recorder, torch.cat(chosen, 1)


def with_generation_config(folder, tmp_path, **settings):
    copy = shutil.copytree(folder, tmp_path / "configured")
    (copy / "generation_config.json").write_text(json.dumps(settings))
    return copy


def assert_incomplete(result, *words):
    assert (result.code, result.report["verdict"]) == (2, "incomplete"), result
    for word in words:
        assert word in result.stdout, result


def test_one_wrong_logit_is_not_diluted_by_a_large_vocabulary(judge_trace, tiny):
    port = load(tiny("wide_vocabulary"), torch.bfloat16)
    assert_passes(judge_trace(tiny("wide_vocabulary"), decode(port, 3)[0]))
    port.lm_head.register_forward_hook(
        lambda _, args, logits: (
            logits.index_add(-1, torch.tensor([7]), logits.new_ones(1, 1, 1)) if logits.shape[1] == 1 else None
        )
    )
    first = breach(judge_trace(tiny("wide_vocabulary"), decode(port, 3)[0], QUICK), "step.1.lm_head")
    assert (first["coordinates"], first["mismatches"]) == ([0, 0, 7], 1)


def test_tokens_must_be_the_truths_but_for_near_ties(judge_trace, tiny, tmp_path):
    """The runner-up is raised by just enough to win, which no limit on the logits notices."""
    folder, exact = tiny("wide_vocabulary"), load(tiny("wide_vocabulary"))
    port = load(folder, torch.bfloat16)
    with torch.no_grad():
        truth, rounded = exact(IDS).logits[0], port(IDS).logits[0]
    best, largest_errors = truth.topk(2), (rounded - truth).abs().amax(-1)
    margins = (best.values[:, 0] - best.values[:, 1]) / largest_errors
    row = int((margins - 4).abs().argmin())
    assert 3 < margins[row] < 5
    trace = {"input.input_ids": IDS[:, : row + 1], "output.logits": rounded[None, : row + 1].clone()}
    winner, runner_up = best.indices[row]
    trace["output.logits"][0, -1, runner_up] = rounded[row, winner] * (1 + 2**-7)
    result = judge_trace(folder, trace | {"tokens": runner_up.reshape(1, 1)}, "--no-below-floor")
    first = breach(result, "tokens")
    assert (first["actual"], first["reference"], first["cause"]) == (runner_up, winner, None)


@pytest.mark.parametrize("how", ["with tokens", "greedy", "forced", "cut short"])
def test_a_loop_that_loses_its_cache_fails_with_that_cause(judge_trace, tiny, tmp_path, how):
    def cut_short(output):
        output.cache.crop(-2)
        return {"cache": output.cache}

    forced = iter(torch.arange(20, 30).reshape(-1, 1, 1))
    options = {"pick": lambda _: next(forced)} if how == "forced" else {}
    recorder, tokens = decode(
        load(tiny("llama")), 3, later=cut_short if how == "cut short" else lambda _: {}, **options
    )
    trace = tensors_of(recorder, tmp_path) | ({"tokens": tokens} if how in ("with tokens", "cut short") else {})
    cause = breach(judge_trace(tiny("llama"), trace), "step.1.input.cache_length")["cause"]
    assert (cause["name"], cause["confirmed"]) == ("cache-lost", True)


def test_another_request_in_the_same_trace_has_lost_nothing(judge_trace, tiny):
    port, recorder = load(tiny("llama")), package.Recorder()
    with torch.no_grad(), recorder.attach(port):
        other = port(input_ids=IDS).logits[:, -1:].argmin(-1)
        port(input_ids=other)
    assert_passes(judge_trace(tiny("llama"), recorder))


@pytest.mark.parametrize(
    ("first", "later", "wrong"),
    [
        ("counted", "counted", None),
        ("indexed", "indexed", None),
        ("counted", "indexed", "step.1.input.position_ids"),
        ("indexed", "counted", "step.1.input.position_ids"),
        ("counted", "left out", "step.1.model.layers.0"),
        ("left out", "counted", "step.1.model.layers.0"),
    ],
)
def test_one_convention_for_positions_holds_for_the_life_of_a_cache(judge_trace, tiny, first, later, wrong):
    mask = (torch.arange(13) >= torch.tensor([[0], [5]])).long()
    positions = {"counted": (mask.cumsum(-1) - 1).clamp(min=0), "indexed": torch.arange(13).expand(2, -1)}
    calls = [
        {"input_ids": IDS.reshape(2, 12), "attention_mask": mask[:, :12]},
        {"input_ids": torch.tensor([[17], [18]]), "attention_mask": mask},
    ]
    for call, convention, places in zip(calls, (first, later), (slice(12), slice(12, 13)), strict=True):
        call |= {"position_ids": positions[convention][:, places]} if convention in positions else {}
    result = judge_trace(tiny("llama"), record_calls(load(tiny("llama")), calls), QUICK)
    breach(result, wrong) if wrong else assert_passes(result)


def test_a_trace_that_stops_short_is_incomplete_unless_partial_is_given(judge_trace, tiny):
    recorder = record_calls(load(tiny("llama")), prompt_and_steps(0), modules=["model.embed_tokens"])
    assert_incomplete(judge_trace(tiny("llama"), recorder), "does not reach output.logits", "--partial")
    partial = judge_trace(tiny("llama"), recorder, "--partial")
    assert_passes(partial)
    assert "The verdict is partial" in partial.stdout
    with pytest.raises(RuntimeError, match=r"does not reach output\.logits"):
        package.check(recorder, tiny("llama"), threads=1)


def test_a_pooler_is_no_output_that_a_port_must_have(judge_trace, tiny):
    recorder = record_calls(load(tiny("roberta")), prompt_and_steps(0), modules=["output.last_hidden_state"])
    result = judge_trace(tiny("roberta"), recorder)
    assert_passes(result)
    assert result.report["uncovered"]


@pytest.mark.parametrize(
    ("steps", "lost", "first"),
    [
        (1, ("model.layers.1", "lm_head", "output.logits", "kv."), "step.1.model.layers.1"),
        (2, ("kv.1.",), "step.2.kv.1.key"),
    ],
)
def test_a_port_that_died_within_a_step_is_never_excused(judge_trace, tiny, tmp_path, steps, lost, first):
    trace = tensors_of(record_calls(load(tiny("llama")), prompt_and_steps(steps), states=True), tmp_path)
    gone = tuple(f"step.{steps}.{name}" for name in lost)
    result = judge_trace(tiny("llama"), {name: trace[name] for name in trace if not name.startswith(gone)}, "--partial")
    assert_incomplete(result, "the port never gave it")
    assert first in stages(result, "not_run")


def test_errors_that_one_decode_step_may_have_add_up_over_steps(judge_trace, tiny):
    port, chance = load(tiny("llama"), torch.bfloat16), torch.Generator().manual_seed(0)

    def noisy(_, args, hidden):
        noise = torch.randn(hidden.shape, generator=chance) * hidden.float().square().mean().sqrt()
        return (hidden + 0.02 * noise).to(hidden.dtype) if hidden.shape[1] == 1 else None

    assert_passes(judge_trace(tiny("llama"), record_calls(port, prompt_and_steps(24))))
    port.model.layers[1].register_forward_hook(noisy)
    assert_passes(judge_trace(tiny("llama"), record_calls(port, prompt_and_steps(1))))
    first = breach(judge_trace(tiny("llama"), record_calls(port, prompt_and_steps(24))))
    assert first["stage"].endswith("model.layers.1")
    assert ("on average over" in first["message"], first["cause"]) == (True, None)


def test_sampling_keeps_to_the_defaults_of_generate_and_is_taken_on_trust(judge_trace, tiny, tmp_path):
    folder = with_generation_config(tiny("llama"), tmp_path, do_sample=True)
    for rank, is_right in ((49, True), (50, False)):
        recorder, tokens = decode(
            load(folder), 2, pick=lambda logits, rank=rank: logits.argsort(descending=True)[..., rank]
        )
        result = judge_trace(folder, tensors_of(recorder, tmp_path) | {"tokens": tokens}, QUICK)
        assert_passes(result) if is_right else breach(result, "tokens")
        assert "tokens" in result.report["trusted"]


def test_a_penalty_does_not_count_the_padding(judge_trace, tiny, tmp_path):
    with torch.no_grad():
        answer = int(load(tiny("llama"))(input_ids=IDS[:, :9]).logits[0, -1].argmax())
    folder = with_generation_config(tiny("llama"), tmp_path, repetition_penalty=10.0, pad_token_id=answer)
    ids = torch.cat([torch.cat([torch.full((1, 3), answer), IDS[:, :9]], 1), IDS[:, 12:]])
    mask = (torch.arange(12) >= torch.tensor([[3], [0]])).long()
    recorder, output = record_generation(load(folder), {"input_ids": ids, "attention_mask": mask})
    assert output[0, 12] == answer
    assert_passes(judge_trace(folder, tensors_of(recorder, tmp_path) | {"tokens": output[:, 12:]}))


def test_coverage_demands_every_window_and_every_expert(judge_trace, tiny):
    for name, gap in (("gemma2", "sliding window"), ("mixture", "experts (given no token)")):
        short, long = (
            record_calls(load(tiny(name)), [{"input_ids": ids}])
            for ids in (IDS[:, :2], IDS.repeat(1, 4) + torch.arange(96) % 7)
        )
        assert_passes(judge_trace(tiny(name), short))
        assert_incomplete(judge_trace(tiny(name), short, "--require-coverage"), gap)
        assert_passes(judge_trace(tiny(name), long, "--require-coverage"))


def test_a_misnamed_trace_in_a_folder_is_refused_by_name(parity, tiny, tmp_path):
    (tmp_path / "dumps").mkdir()
    recorder = record_calls(load(tiny("llama")), prompt_and_steps(0))
    recorder.save(tmp_path / "dumps/good.SafeTensors")
    (tmp_path / "dumps/notes.txt").write_text("From Tuesday's build.", encoding="utf-16")
    shutil.copy(PICTURES / "wide.png", tmp_path / "dumps")
    assert_passes(parity("run", "--model", tiny("llama"), "--trace", "dumps"))
    recorder.save(tmp_path / "dumps/other.safetensor")
    assert_refused(
        parity("run", "--model", tiny("llama"), "--trace", "dumps"), "other.safetensor", "would not be judged"
    )


def test_a_capture_is_no_ports_trace(parity, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("llama")
    assert parity("capture", "--model", folder, "--prompt", "Hi", "--out", "own.safetensors").code == 0
    assert_incomplete(parity("run", "--model", folder, "--trace", "own.safetensors"), "parity's own capture")
    inputs = {"input_ids": load_file(tmp_path / "own.safetensors")["input.input_ids"]}
    write_trace(tensors_of(record_calls(load(folder), [inputs]), tmp_path), tmp_path / "own.safetensors")
    assert_passes(parity("run", "--model", folder, "--trace", "own.safetensors"))


@pytest.mark.parametrize("how", ["wrapped", "forward"])
def test_attach_says_that_a_compiled_model_gave_it_no_block(judge_trace, tiny, how):
    port = load(tiny("llama"))
    if how == "wrapped":
        port = torch.compile(port, backend="eager")
    else:
        port.forward = torch.compile(port.forward, backend="eager")
    with torch.no_grad():
        port(input_ids=IDS)
    with pytest.raises(RuntimeError, match="compiled model"):
        record_calls(port, prompt_and_steps(0))
    assert_passes(judge_trace(tiny("llama"), record_calls(port, prompt_and_steps(0), modules=["output.*"])))
    with torch.compiler.set_stance("force_eager"):
        recorder = record_calls(port, prompt_and_steps(0))
    assert "model.layers.1" in stages(judge_trace(tiny("llama"), recorder), "pass")
