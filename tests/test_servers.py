"""`--port openai`: a server is judged from its logprobs, in each dialect."""

import json
import shutil

import pytest
from PIL import ImageOps
from safetensors.torch import save_file

from helpers import PICTURES, assert_passes, assert_refused, breach, stages
from runtimes.to_gguf import write_gguf
from servers.faults import FAULTS, gain, hook, quantised
from servers.llama_server import llama_server, speak_only_text
from servers.stand_in import Engine, listening, serving

SMALL = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
# It has no room for the long case, which saves time.
SHORT = SMALL | {"max_position_embeddings": 128}


@pytest.fixture
def judge(parity):
    def call(model, server, *words):
        with serving(server) if isinstance(server, Engine) else server as url:
            return parity("run", "--model", model, "--port", "openai", "--url", url, *words)

    return call


@pytest.fixture
def llama(seeded):
    return seeded("llama", **SHORT)


def edited(engine, edit):
    edit(engine)
    return engine


def case_names(result):
    return [case["name"] for case in result.report["cases"]]


def assert_all_pass(result):
    assert_passes(result)
    assert {stage["status"] for case in result.report["cases"] for stage in case["stages"]} == {"pass"}


def reason_of_incomplete(result):
    assert (result.code, result.report["verdict"]) == (2, "incomplete"), result
    cases = result.report["cases"]
    return next(stage["reason"] for case in cases for stage in case["stages"] if stage["status"] == "not_run")


@pytest.mark.parametrize(
    ("dialect", "dtype", "bits", "scores_prompts"),
    [
        ("llama", "f16", 16, False),
        ("vllm", "bf16", 16, True),
        ("sglang", "f32", 32, True),
        ("hosted", "bf16", 16, False),
    ],
)
def test_an_honest_server_passes_and_is_told_its_precision(judge, llama, dialect, dtype, bits, scores_prompts):
    result = judge(llama, Engine(llama, dialect, dtype))
    assert_all_pass(result)
    port = result.report["provenance"]["port"]
    assert (port["name"], port["bits"], port["arithmetic"]["dtype"]) == ("openai", bits, dtype)
    assert {"alone", "together", "shared_prefix", "tokenisation", "chat_template"} <= set(case_names(result))
    assert ("prompts" in case_names(result)) == scores_prompts
    ruled_out = {fault["name"] for fault in result.report["below_floor"]["ruled_out"]}
    assert {"module-gain", "rope-theta", "attention-scale", "activation"} <= ruled_out


def test_a_routers_near_ties_are_no_alarm(judge, seeded):
    model = seeded("mixtral", **SHORT, num_local_experts=4)
    assert_all_pass(judge(model, Engine(model, "vllm", "bf16")))


@pytest.mark.parametrize(
    ("name", "dialect", "dtype"),
    [
        ("theta", "llama", "bf16"),
        ("theta 10% low", "vllm", "f32"),
        ("one MLP's gain", "hosted", "f32"),
        ("one activation", "llama", "bf16"),
        ("temperature", "sglang", "f32"),
        ("decode position", "vllm", "bf16"),
        ("leak", "llama", "f32"),
        ("template", "llama", "f32"),
        ("tokenisation", "vllm", "f32"),
    ],
)
def test_a_fault_is_caught_and_named(judge, llama, name, dialect, dtype):
    fault = FAULTS[name]
    result = judge(llama, edited(Engine(llama, dialect, dtype, **fault.config), fault.edit))
    assert fault.is_found_in({"first_breach": breach(result)}), result


def take_every_pass_as_dear():
    from parity_oracle.diagnosis.served import context

    context.MOST_FOR_EVERY_LAYER = 0


@pytest.mark.parametrize("name", ["theta", "one attention's gain"])
def test_the_shorter_search_of_a_large_model_names_a_cause_too(parity, llama, name):
    fault = FAULTS[name]
    with serving(edited(Engine(llama, "llama", "bf16", **fault.config), fault.edit)) as url:
        result = parity("run", "--model", llama, "--port", "openai", "--url", url, before=take_every_pass_as_dear)
    assert fault.is_found_in({"first_breach": breach(result)}), result


def test_a_gain_within_the_floor_of_bf16_is_a_breach(judge, llama):
    engine = edited(Engine(llama, "vllm", "bf16"), gain("model.layers.1.mlp", 1.03))
    first = breach(judge(llama, engine, "--dtype", "bf16", "--no-diagnosis"), "logprobs")
    assert "within its noise floor" in first["message"]
    assert "`model.layers.1.mlp`" in first["cause"]["detail"]


def test_a_window_is_passed_however_long_it_is(judge, seeded):
    model = seeded("mistral", **SMALL, sliding_window=700)
    first = breach(judge(model, Engine(model, "llama", sliding_window=None)), "logprobs")
    assert (first["case"], first["cause"]["name"], first["cause"]["confirmed"]) == (
        "past_window",
        "attention-window",
        True,
    )


def test_weak_evidence_is_no_pass_and_sampling_goes_on_until_it_is_enough(judge, llama):
    engine = Engine(llama, "llama", "bf16")

    def one_rough_logprob(exchange):
        request = exchange.body | {"logprobs": "messages" in exchange.body or 0, "top_logprobs": 0}
        status, body = engine.answer(exchange.path, request | {"max_tokens": min(2, request.get("max_tokens", 1))})
        exchange.send(status, json.loads(json.dumps(body), parse_float=lambda text: round(float(text), 1)))

    short = judge(llama, listening(one_rough_logprob), "--token-budget", 100)
    assert "--token-budget" in reason_of_incomplete(short)
    longer = judge(llama, listening(one_rough_logprob), "--token-budget", 30_000)
    assert ["more.1" in case_names(result) for result in (short, longer)] == [False, True]
    assert_all_pass(longer)


def test_greedy_tokens_alone_can_fail_a_server_and_cannot_pass_it(judge, llama):
    words = ("--token-budget", 1)
    assert "no logprobs" in reason_of_incomplete(judge(llama, Engine(llama, "no-logprobs", "bf16"), *words))
    faulty = edited(Engine(llama, "no-logprobs", "bf16"), gain("model.layers.0.mlp", 2))
    assert "the reference prefers" in breach(judge(llama, faulty, *words), "tokens")["message"]


def test_a_server_of_8_bits_is_told_and_fails_only_if_it_should_have_16(judge, llama):
    engine = edited(Engine(llama, "vllm"), quantised(127, 32))
    result = judge(llama, engine)
    assert_all_pass(result)
    assert "precision is 8 bits" in result.stdout
    first = breach(judge(llama, engine, "--dtype", "bf16"))
    assert (first["cause"]["name"], first["cause"]["confirmed"], first["kind"]) == (
        "quantised-weights",
        True,
        "precision",
    )


def test_a_server_of_4_bits_passes_only_on_its_own_weights(judge, llama, tmp_path):
    engine = edited(Engine(llama, "llama"), quantised(7, 32))
    result = judge(llama, engine)
    assert "--artifact" in reason_of_incomplete(result)
    assert result.report["provenance"]["port"]["bits"] == 4
    save_file(engine.model.state_dict(), tmp_path / "own.safetensors")
    assert_all_pass(judge(llama, engine, "--artifact", "own.safetensors"))


def test_a_16_bit_server_is_not_the_f32_that_was_stated(judge, llama):
    first = breach(judge(llama, Engine(llama, "llama", "bf16"), "--dtype", "f32", "--diagnosis-seconds", 1))
    assert first["kind"] == "precision"
    assert "16 bits" in first["cause"]["detail"]


def test_pictures_are_judged(judge, shared_checkpoint):
    model = shared_checkpoint("qwen2_vl")
    result = judge(model, Engine(model, "vllm"), "--image", PICTURES / "small.png", "--max-new-tokens", 8)
    assert_all_pass(result)
    assert {"one_picture", "two_pictures", "custom"} <= set(case_names(result))
    mirrored = edited(Engine(model, "llama"), hook("on_picture", ImageOps.mirror))
    assert breach(judge(model, mirrored, "--no-diagnosis"), "logprobs")["case"] == "one_picture"


def test_a_checkpoint_with_no_tokenizer_is_judged_on_ids(judge, llama, tmp_path):
    engine = Engine(llama, "llama")
    engine.model.save_pretrained(tmp_path / "bare")
    result = judge(tmp_path / "bare", engine)
    assert_all_pass(result)
    assert any("tokenizers" in gap for gap in result.report["unexercised"])


def test_the_real_llama_server(judge, seeded, llama_cpp, tmp_path):
    model = speak_only_text(shutil.copytree(seeded("llama", **SMALL, max_position_embeddings=256), tmp_path / "model"))
    file = write_gguf(model, tmp_path / "model.gguf", "Q8_0")
    result = judge(model, llama_server(llama_cpp, file), "--artifact", file)
    assert_all_pass(result)
    assert "weights.model.layers.1.mlp.up_proj.weight" in stages(result)
    cause = breach(judge(model, llama_server(llama_cpp, file, "--rope-freq-base", "100000")))["cause"]
    assert (cause["name"], cause["confirmed"]) == ("rope-theta", True)


def test_flags_of_other_runtimes_are_refused(parity, llama):
    url = ("--url", "http://127.0.0.1:9/v1")
    assert_refused(parity("run", "--model", llama, "--port", "openai"), "--url")
    assert_refused(parity("run", "--model", llama, *url), "--port openai")
    assert_refused(parity("run", "--model", llama, "--port", "openai", *url, "--no-below-floor"), "does not apply")
