"""`--port python`, `parity hunt` and `parity.hunt`. `./dev hunts` has all the planted faults."""

import signal
import sys
import textwrap
import time

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import forked
import parity as package
import tracing
from helpers import assert_passes, assert_refused, breach, shallow, wait_for
from hunts.faults import FAULTS, SIZES
from hunts.planted import NUMPY_PORT
from servers.faults import hook
from servers.stand_in import Engine, serving
from test_page import assert_fits_a_phone, browser, opened  # noqa: F401

BY_NAME = {fault.name: fault for fault in FAULTS}


@pytest.fixture
def model(seeded):
    return seeded("llama", **SIZES)


@pytest.fixture
def port(model, tmp_path):
    """The numpy port's flags and variables: with one of its faults, or wrapped in `code`, where it is `honest`."""

    def made(fault="", code=None):
        file = NUMPY_PORT
        if code:
            file = tmp_path / "my port.py"
            file.write_text(f"from hunts.numpy_port import step as honest\n{textwrap.dedent(code)}")
        return ("--model", model, "--port", "python", "--artifact", file), {"MODEL": str(model), "FAULT": fault}

    return made


@pytest.fixture
def drive(parity, port):
    def call(command, *words, **options):
        flags, env = port(**options)
        return parity(command, *flags, *words, env=env)

    return call


@pytest.mark.parametrize("name", ["page-past-the-end", "no-graph-for-the-batch", "slot-keeps-its-length"])
def test_a_planted_fault_is_shrunk_to_its_edge_and_a_gate_replays_it(drive, parity, port, model, tmp_path, name):
    result = drive("hunt", "--no-diagnosis", "--max-inputs", 200, "--max-tokens", 48, fault=name)
    assert BY_NAME[name].trigger in breach(result)["trigger"]
    assert breach(result)["trigger"] in result.stdout
    assert result.report["hunt"]["smallest"] == BY_NAME[name].smallest

    (tmp_path / "parity.toml").write_text(
        f'[[run]]\nmodels = ["{model}"]\nport = "python"\nartifact = "{NUMPY_PORT}"\nno_diagnosis = true\n'
        f'inputs = "{result.out}/smallest.safetensors"'
    )
    assert parity("gate", env=port(name)[1]).code == 1
    assert parity("gate", env=port()[1]).code == 0


def test_the_smallest_input_is_diagnosed_and_drawn_where_a_plain_run_passes(drive, parity, model, browser):  # noqa: F811
    code = """
        import hunts.numpy_port as port
        def step(inputs, state):
            theta = 1e4 if inputs["input_ids"].shape[1] < 33 else 500.0
            port.FREQUENCIES = (theta ** -(port.np.arange(8) / 8)).astype("f")
            return honest(inputs, state)
    """
    assert_passes(drive("run", code=code))
    result = drive("hunt", "--max-inputs", 200, code=code)
    found = breach(result, "model.layers.0")
    assert found["trigger"] == "fails from 33 tokens on; 32 passes"
    assert (found["cause"]["name"], found["cause"]["confirmed"]) == ("rope-theta", True)
    smallest = result.out / "smallest.safetensors"
    assert load_file(smallest)["input.input_ids"].shape == (1, 33)
    breach(parity("run", "--model", model, "--trace", smallest, "--no-diagnosis"), "model.layers.0")
    with opened(browser, result) as page:
        tried = page.get_by_role("region", name="What the hunt tried")
        assert tried.get_by_role("listitem").filter(has_text="32 tokens").get_by_label("pass").count() == 1
        assert tried.get_by_title("failed").count() == 1
        assert tried.get_by_title("not reached").count() > 0
        assert_fits_a_phone(page)


def test_a_hunt_in_a_gate_says_what_it_tried_and_repeats_with_its_seed(parity, port, model, tmp_path):
    code = """
        def step(inputs, state):
            print(inputs["input_ids"].tolist())
            assert len(inputs["input_ids"]) == 1 and inputs["attention_mask"].shape[1] <= 12
            return honest(inputs, state)
    """
    flags, env = port(code=code)
    table = f'models = ["{model}"]\nport = "python"\nartifact = "{flags[-1]}"\nwithout = ["batches"]\nmax_tokens = 12\n'
    tables = [f'[[run]]\nname = "{at}"\nmax_inputs = 12\nseed = {seed}\n{table}' for at, seed in enumerate([1, 1, 2])]
    (tmp_path / "parity.toml").write_text("".join(tables))
    result = parity("gate", env=env)
    assert result.code == 0, result
    first, again, other = (log.read_text() for log in sorted(result.out.glob("runs/*/port.log")))
    assert first == again != other
    summary = min(result.out.glob("runs/*/summary.md")).read_text()
    assert "no fault in 12 inputs" in summary
    assert "no input had batches" in summary


@pytest.mark.parametrize(
    ("event", "said"),
    [
        ("signal.raise_signal(signal.SIGSEGV)", "killed by SIGSEGV at my port.py:"),
        ("time.sleep(999)", "hung at my port"),
    ],
)
def test_a_port_that_dies_or_hangs_has_failed(drive, event, said):
    code = f"""
        import signal, time
        def step(inputs, state):
            if len(inputs["input_ids"]) > 1:
                {event}
            return honest(inputs, state)
    """
    found = breach(drive("run", "--step-seconds", 5, code=code), "output.logits")
    assert (found["case"], said in found["message"]) == ("padded_batch", True), found


def test_two_answers_within_rounding_are_reported_and_pass(drive):
    code = """
        import itertools
        calls = itertools.count()
        def step(inputs, state):
            tensors, state = honest(inputs, state)
            tensors["output.logits"].view("i")[..., 0] += next(calls) % 2
            return tensors, state
    """
    result = drive("hunt", "--max-inputs", 1, code=code)
    assert_passes(result)
    assert "is not deterministic" in result.stdout


def test_a_port_cannot_choose_what_it_is_compared_with(drive):
    code = """
        def step(inputs, state):
            inputs["input_ids"][:] = 7
            tensors, state = honest(inputs, state)
            return tensors | {"input.input_ids": inputs["input_ids"]}, state
    """
    breach(drive("run", "--no-diagnosis", code=code), "model.layers.0")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("pass", ["has no function `step"]),
        ("import no_such_engine", ["no_such_engine", "--port-python"]),
        ("def step(inputs): pass", ["two arguments"]),
        ("def step(inputs, state): return honest(inputs, state)[0]", ["returned a dict", "(tensors, state)"]),
        ("def step(inputs, state): return {'logits': 0}, None", ["no `output.logits`"]),
    ],
)
def test_a_file_that_is_no_port_is_refused(drive, code, words):
    assert_refused(drive("hunt", code=code), *words)


def test_a_port_runs_in_an_environment_that_has_only_numpy(drive, tmp_path):
    import venv

    venv.create(tmp_path / "own")
    (packages,) = tmp_path.glob("own/lib/*/site-packages")
    for package_name in ("numpy", "safetensors"):
        folder = type(tmp_path)(sys.modules[package_name].__file__).parent
        for part in folder.parent.glob(f"{package_name}*"):
            (packages / part.name).symlink_to(part)
    result = drive("run", "--port-python", tmp_path / "own", code="import sys; print(sys.prefix); step = honest")
    assert_passes(result)
    assert (result.out / "port.log").read_text().strip() == str(tmp_path / "own")


def test_an_interrupted_hunt_keeps_what_it_has_found(port, tmp_path):
    code = """
        import os, time
        def step(inputs, state):
            if os.path.exists("out/smallest.safetensors"):
                time.sleep(999)
            tensors, state = honest(inputs, state)
            return {"output.logits": -tensors["output.logits"]}, state
    """
    flags, env = port(code=code)
    running = forked.Running("hunt", *flags, "--step-seconds", 999, "--out", "out", cwd=tmp_path, env=env)
    wait_for((tmp_path / "out/smallest.safetensors").exists)
    running.process.terminate()
    result = running.wait()
    assert (result.code, result.report["interrupted"]) == (128 + signal.SIGINT, True)
    assert result.report["first_breach"]["stage"] == "output.logits"
    assert result.report["hunt"]["smallest"] == "24 tokens, 2 decode steps"


def test_a_built_in_port_is_hunted_and_replayed(parity):
    port = (*shallow("llama"), "--max-tokens", 63, "--no-diagnosis")
    result = parity("hunt", *port, "--fault", "padding-unmasked", "--max-inputs", 200)
    assert "only in decode" in breach(result)["trigger"]
    replay = ("run", *port, "--inputs", result.out / "smallest.safetensors")
    breach(parity(*replay, "--fault", "padding-unmasked"))
    assert_passes(parity(*replay))


def test_a_server_is_hunted_and_replayed(parity, model):
    def ask(command, engine, *words):
        with serving(engine) as url:
            return parity(command, "--model", model, "--port", "openai", "--url", url, "--no-diagnosis", *words)

    faulty = Engine(model, "vllm")
    hook("on_decode", lambda step: step | {"position_ids": step["position_ids"] % 16})(faulty)
    result = ask("hunt", faulty, "--max-inputs", 200, "--max-tokens", 24)
    assert "only in decode" in breach(result, "logprobs")["trigger"]
    assert result.report["hunt"]["smallest"] == "16 tokens, 1 decode step"
    replayed = ask("run", Engine(model, "vllm"), "--inputs", result.out / "smallest.safetensors", "--token-budget", 1)
    assert_passes(replayed)
    assert "saved" in [case["name"] for case in replayed.report["cases"]]


def test_a_model_needs_no_wrapper_and_is_hunted_as_it_is_patched(seeded):
    folder = seeded("gpt2", hidden_size=32)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert package.hunt(model, folder, max_inputs=30, max_tokens=12)["hunt"]["inputs"] == 30
    model.transformer.h[1].mlp.register_forward_hook(lambda _, __, output: output * (len(output) < 3))
    with pytest.raises(AssertionError, match=r"transformer\.h\.1 .* fails with 3 or more sequences; 2 passes"):
        package.hunt(model, folder, max_inputs=200, max_tokens=12, no_diagnosis=True)


def test_a_function_may_count_padding_in_its_positions_and_its_hang_is_interrupted(seeded):
    folder = seeded("gpt2", hidden_size=32)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def step(inputs, state):
        output = model(**{name: torch.from_numpy(array) for name, array in inputs.items()}, past_key_values=state)
        return {"output.logits": output.logits}, output.past_key_values

    def hanging(inputs, state):
        time.sleep(999)

    assert any("count padding" in note for note in package.hunt(step, folder, max_inputs=60, max_tokens=12)["notes"])
    with pytest.raises(AssertionError, match="hangs on the first input"):
        package.hunt(hanging, folder, step_seconds=1)
    with pytest.raises(TypeError, match="Did you mean `max_inputs`"):
        package.hunt(step, folder, max_input=1)


def test_pictures_are_varied_and_shrunk(shared_checkpoint):
    folder = shared_checkpoint("qwen2_vl")
    model = tracing.load(folder)

    def forget_the_second(_, arguments):
        if (grids := arguments.get("image_grid_thw")) is not None and len(grids) > 1:
            arguments["pixel_values"][int(np.prod(grids[0].tolist())) :] = 0

    model.register_forward_pre_hook(lambda _, __, arguments: forget_the_second(_, arguments), with_kwargs=True)
    with pytest.raises(AssertionError, match="fails with 2 or more pictures; 1 passes"):
        package.hunt(model, folder, max_inputs=300, without=["batches", "chunks", "special-tokens"], no_diagnosis=True)
