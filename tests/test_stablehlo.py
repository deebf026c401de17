"""`--port stablehlo`: modules that JAX exports or that people write, judged one operation at a time."""

import inspect
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from helpers import assert_passes, assert_refused, breach, shallow, stages
from hlo_sweep import honest
from hlo_sweep.exporting import command, export, save_inputs
from hlo_sweep.gpt2 import Gpt2

TOOLS = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
FOR_THE_HOST = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def written(folder, text, *arguments):
    (folder / "module.mlir").write_text(text)
    inputs = save_inputs(folder / "inputs.safetensors", {f"arg{at}": array for at, array in enumerate(arguments)})
    return command(folder / "module.mlir", inputs)


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getsourcefile(function)}:{first + next(at for at, line in enumerate(lines) if words in line)}"


def cause(found):
    assert found["cause"], found
    assert found["cause"]["confirmed"], found
    return found["cause"]["name"]


def assert_reproduces(result):
    """Gives the reproducer's module, once IREE's own tools have shown the fault with it."""
    folder = result.out / result.report["first_breach"]["reproducer"]
    done = subprocess.run(["sh", folder / "run.sh"], env=TOOLS, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "does not match" in done.stdout + done.stderr, done
    (module,) = folder.glob("*.mlir")
    return module.read_text()


def planted(folder, pattern):
    """Flags that put a wrong rewrite into IREE's own pipeline."""
    (folder / "bug.mlir").write_text(f"pdl.pattern : benefit(1) {{ %type = pdl.type %a = pdl.operand {pattern} }}")
    passes = f"iree-preprocessing-apply-pdl-patterns{{patterns-file={folder}/bug.mlir}}"
    pipeline = f"builtin.module({passes},iree-stablehlo-input-transformation-pipeline)"
    return ["--iree-flag=--iree-input-type=none", f"--iree-flag=--iree-preprocessing-pass-pipeline={pipeline}"]


def replacing(old, new, operands="%a", more=""):
    """A pattern that replaces one operation, with its attributes, by another."""
    (old_name, _, old_attributes), (new_name, _, new_attributes) = old.partition(" "), new.partition(" ")
    listed = f"({operands} : {', '.join('!pdl.value' for _ in operands.split(','))})"
    return f"""{more}
        %old = pdl.operation "{old_name}"{listed} {old_attributes} -> (%type : !pdl.type)
        pdl.rewrite %old {{
            %new = pdl.operation "{new_name}"{listed} {new_attributes} -> (%type : !pdl.type)
            pdl.replace %old with %new
        }}"""


@pytest.mark.parametrize(
    ("dtype", "names", "operations"),
    [
        (jnp.float32, ["recurrence", "branches", "softmax_slope"], {"dot_general", "reduce", "tanh"}),
        (jnp.bfloat16, ["experts"], {"dot_general", "gather", "top_k"}),
    ],
    ids=["f32", "bf16"],
)
def test_honest_functions_pass(parity, tmp_path, dtype, names, operations):
    """`./dev sweep-operations` has the rest, each by itself."""
    chosen = [honest.FUNCTIONS[name] for name in names]

    def all_of_them(*groups):
        return [function(*group) for (function, _), group in zip(chosen, groups, strict=True)]

    result = parity(*export(tmp_path, all_of_them, *(honest.arguments(drawn, dtype) for _, drawn in chosen)))
    assert_passes(result)
    assert operations <= {name.rpartition(".")[2] for name in stages(result)}
    assert any("inputs do not enter" in note for note in result.report["notes"]) == ("branches" in names)


def test_a_cosine_that_loses_digits_in_a_late_round_of_a_loop_is_named(parity, tmp_path):
    def rotate(angles):
        def step(x, _):
            return x * 100, jnp.cos(x)

        return jax.lax.scan(step, angles, length=4)[1]

    result = parity(*export(tmp_path, rotate, np.linspace(1, 3, 2048, dtype=np.float32).reshape(32, 64)))
    found = breach(result)
    assert (found["operation"], found["source"]) == ("stablehlo.cosine", line_of(rotate, "jnp.cos"))
    assert "round 2" in found["message"]
    assert cause(found) == "large-arguments"
    assert "tensor<1x1xf32>" in assert_reproduces(result)


def test_a_product_that_sums_in_bf16_is_named_with_a_flag_that_mends_it(parity, tmp_path):
    def project(x, weight):
        return jnp.tanh(x) @ weight

    result = parity(
        *export(tmp_path, project, normal(48, 512, dtype=jnp.bfloat16), normal(512, 96, dtype=jnp.bfloat16))
    )
    found = breach(result)
    assert (found["operation"], found["source"]) == ("stablehlo.dot_general", line_of(project, "@"))
    assert (cause(found), found["kind"]) == ("sums-in-16-bits", "precision")
    assert any(remark.startswith("It passes with --iree-flag=") for remark in found["pattern"])
    assert "48x" not in assert_reproduces(result)


def test_a_fault_that_needs_a_fusion_is_cut_down_to_its_two_operations(parity, tmp_path):
    def blend(x, y):
        gated = jnp.tanh(x) + y
        return jnp.abs(gated * y - x) + 1

    product = """%b = pdl.operand %c = pdl.operand
        %multiply = pdl.operation "stablehlo.multiply"(%a, %b : !pdl.value, !pdl.value) -> (%type : !pdl.type)
        %product = pdl.result 0 of %multiply"""
    flags = planted(tmp_path, replacing("stablehlo.subtract", "stablehlo.add", "%product, %c", product))
    result = parity(*export(tmp_path, blend, normal(8, 32), normal(8, 32)[::-1]), *flags, "--diagnosis-seconds", 3000)
    found = breach(result, "result.0")
    assert list(stages(result, "fail")) == ["result.0"]
    assert (found["operation"], found["source"]) == ("stablehlo.subtract", line_of(blend, "- x"))
    assert re.findall(r"stablehlo\.\w+", assert_reproduces(result)) == ["stablehlo.multiply", "stablehlo.subtract"]


def test_a_wrong_axis_is_confirmed(parity, tmp_path):
    axes = "%asked = pdl.attribute = array<i64: 1, 0, 2> %taken = pdl.attribute = array<i64: 0, 2, 1>"
    old, new = (f'stablehlo.transpose {{"permutation" = %{name}}}' for name in ("asked", "taken"))
    words = export(tmp_path, lambda x: x.swapaxes(0, 1), normal(2, 2, 2))
    found = breach(parity(*words, *planted(tmp_path, replacing(old, new, more=axes))))
    assert (found["operation"], cause(found)) == ("stablehlo.transpose", "wrong-axis")
    assert "must equal the reference" in found["message"]


def test_flushed_denormals_are_confirmed(parity, tmp_path):
    found = breach(parity(*export(tmp_path, lambda x: x * 1e30, np.array([1e-40], np.float32))))
    assert cause(found) == "denormals-flushed"


def test_equal_keys_may_change_places_only_if_they_are_floats(parity, tmp_path):
    keys = np.random.default_rng(0).integers(0, 4, 15, np.int32)
    result = parity(*export(tmp_path, lambda x: (jnp.argsort(x * 1.0), jnp.argsort(x)), keys))
    assert cause(breach(result)) == "unstable-sort"
    assert sum("sort" in name for name in stages(result, "pass")) == 3
    assert any("equal keys" in note for note in result.report["notes"])


def test_a_dropped_rounding_is_confirmed(parity, tmp_path):
    pattern = """%narrow = pdl.type
        %down = pdl.operation "stablehlo.convert"(%a : !pdl.value) -> (%narrow : !pdl.type)
        %rounded = pdl.result 0 of %down
        %up = pdl.operation "stablehlo.convert"(%rounded : !pdl.value) -> (%type : !pdl.type)
        pdl.rewrite %up { pdl.replace %up with (%a : !pdl.value) }"""
    words = export(tmp_path, lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), normal(4))
    assert cause(breach(parity(*words, *planted(tmp_path, pattern)), "result.0")) == "rounding-dropped"


def test_a_portable_artifact_with_dynamic_shapes_and_named_arguments_passes(parity, tmp_path):
    def scaled(rows, gain):
        return jax.nn.relu(rows * gain).sum(0)

    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16"), np.float32), normal(16)
    (tmp_path / "module.mlirbc").write_bytes(jax.export.export(jax.jit(scaled))(*types).mlir_module_serialized)
    np.savez(tmp_path / "inputs.npz", rows=normal(5, 16), gain=normal(16))
    assert_passes(parity(*command(tmp_path / "module.mlirbc", tmp_path / "inputs.npz")))


def test_bytecode_with_a_composite_and_a_global_is_called_twice(parity, tmp_path):
    from iree.compiler import ir

    text = """
        util.global private mutable @total = dense<1.0> : tensor<4xf32>
        func.func private @double(%x: tensor<4xf32>) -> tensor<4xf32> {
          %0 = stablehlo.add %x, %x : tensor<4xf32>
          return %0 : tensor<4xf32>
        }
        func.func @reset() { return }
        func.func @step(%x: tensor<4xf32>) -> tensor<4xf32> {
          %old = util.global.load @total : tensor<4xf32>
          %twice = stablehlo.composite "my.double" %x {decomposition = @double} : (tensor<4xf32>) -> tensor<4xf32>
          %new = stablehlo.multiply %old, %twice : tensor<4xf32>
          util.global.store %new, @total : tensor<4xf32>
          return %new : tensor<4xf32>
        }"""
    words, bytecode = written(tmp_path, "", np.full(4, 3, np.float32)), io.BytesIO()
    ir.Module.parse(text, ir.Context()).operation.write_bytecode(bytecode)
    (tmp_path / "module.mlir").write_bytes(bytecode.getvalue())
    assert_refused(parity(*words), "--entry", "reset, step")
    result = parity(*words, "--entry", "step", "--keep-tensors")
    assert_passes(result)
    assert list(stages(result)) == ["op.0.add", "op.1.multiply", "result.0", "step.1.result.0"]
    assert load_file(result.out / "tensors/operations/step.1.result.0.safetensors")["actual"].tolist() == [36] * 4


NEGATE = """func.func @main(%x: tensor<4xf32> loc("weights['first']")) -> tensor<4xf32> {
  %0 = stablehlo.negate %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}"""


def test_a_custom_call_is_named_and_leaves_the_run_incomplete(parity, tmp_path):
    text = NEGATE.replace(
        "return %0", "%1 = stablehlo.custom_call @mine(%0) : (tensor<4xf32>) -> tensor<4xf32> return %1"
    )
    result = parity(*written(tmp_path, text.replace(" return", ' loc("no file") return'), normal(4)))
    assert (result.code, result.report["verdict"]) == (2, "incomplete")
    assert list(stages(result, "pass")) == ["op.0.negate"]
    assert "stablehlo.custom_call @mine at " in result.stdout
    assert "module.mlir:3" in result.stdout


def test_a_vmfb_of_another_module_fails_where_the_module_passes(parity, tmp_path):
    words = written(tmp_path, NEGATE, normal(4))
    other = NEGATE.replace("negate", "abs").encode()
    subprocess.run(
        ["iree-compile", "-", *FOR_THE_HOST, "-o", tmp_path / "module.vmfb"], input=other, env=TOOLS, check=True
    )
    result = parity(*words)
    assert "module.vmfb" in breach(result, "vmfb.0")["message"]
    assert list(stages(result, "pass")) == ["op.0.negate", "result.0"]


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (NEGATE.replace("negate %x", "negate %y"), [normal(4)], ["module.mlir:2:"]),
        (NEGATE, [normal(5)], ["arg0 (`weights['first']`) is tensor<4xf32>", "tensor<5xf32>"]),
        (NEGATE, [normal(4, dtype=np.float64)], ["tensor<4xf64>. Save it as f32"]),
        (NEGATE, [normal(4), normal(4)], ["takes 1 argument", "`arg1`"]),
    ],
    ids=["syntax", "shape", "type", "count"],
)
def test_a_bad_module_or_input_is_refused_with_its_line_or_argument(parity, tmp_path, text, arguments, words):
    assert_refused(parity(*written(tmp_path, text, *arguments)), *words)


def test_a_bad_flag_is_the_environments_fault(parity, tmp_path):
    assert_refused(parity(*written(tmp_path, NEGATE, normal(4)), "--iree-flag=--no-such"), "--no-such", code=3)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=200, n_positions=32, n_embd=32, n_layer=2, n_head=2, initializer_range=0.2
    )
    model, folder = transformers.GPT2LMHeadModel(config), tmp_path_factory.mktemp("gpt2")
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 10
    model.save_pretrained(folder)
    return folder


def test_a_wrong_graph_is_blamed_at_its_block_with_weights_bound_by_name(parity, tmp_path, gpt2):
    ids, weights = np.arange(16, dtype=np.int32)[None], load_file(gpt2 / "model.safetensors")
    module = jax.jit(Gpt2(2, 2, unscaled_layer=1).__call__).lower(weights, ids).as_text(debug_info=True)
    (tmp_path / "module.mlir").write_text(module)
    inputs = save_inputs(tmp_path / "ids.safetensors", {"input_ids": ids})
    found = breach(
        parity(*command(tmp_path / "module.mlir", inputs), "--model", gpt2, "--no-diagnosis"), "transformer.h.1"
    )
    assert "Your graph is another function, from this block on" in found["message"]


def test_a_right_graph_is_cleared_with_weights_bound_by_value(parity, tmp_path, gpt2):
    ids, weights = np.arange(16, dtype=np.int32)[None], load_file(gpt2 / "model.safetensors")
    words = export(
        tmp_path, lambda *given: Gpt2(2, 2)(dict(zip(weights, given, strict=False)), given[-1]), *weights.values(), ids
    )
    flags = planted(tmp_path, replacing("stablehlo.rsqrt", "stablehlo.sqrt"))
    result = parity(*words, "--model", gpt2, *flags, "--no-diagnosis")
    found = breach(result)
    assert {"transformer.h.0", "transformer.h.1", "output.logits"} <= stages(result, "pass").keys()
    assert found["operation"] == "stablehlo.rsqrt"
    assert "Your graph is right, and this device computes this operation wrongly" in found["message"]


def test_a_module_with_dynamic_shapes_is_hunted_and_its_smallest_input_replayed(parity, tmp_path, gpt2):
    def forgetful(params, input_ids):
        positions = jax.numpy.arange(input_ids.shape[1])[None]
        return Gpt2(2, 2)(params, jax.numpy.where(positions < 2, input_ids, 0))

    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, n", constraints=["n <= 32"]), np.int32)
    exported = jax.export.export(jax.jit(forgetful))(load_file(gpt2 / "model.safetensors"), ids)
    (tmp_path / "module.mlirbc").write_bytes(exported.mlir_module_serialized)
    words = ("--model", gpt2, "--port", "stablehlo", "--artifact", "module.mlirbc", "--no-diagnosis")
    result = parity("hunt", *words, "--max-tokens", 4)
    assert breach(result, "output.logits")["trigger"] == "fails from 3 tokens on; 2 passes"
    breach(parity("run", *words, "--inputs", result.out / "smallest.safetensors"), "transformer.h.0")


TEXT = ("run", *shallow("llama"), "--case", "text_only", "--max-new-tokens", 1)


def test_a_built_in_stage_that_is_right_under_xla_names_its_operation(parity, tmp_path):
    flags = planted(tmp_path, replacing("stablehlo.rsqrt", "stablehlo.sqrt"))
    result = parity(*TEXT, *flags, "--keep-graphs", "--diagnosis-seconds", 1)
    found = breach(result, "text.layer.0")
    assert found["operation"] == "stablehlo.rsqrt"
    file, line = found["source"].split(":")
    assert "rsqrt" in (result.out / file).read_text().splitlines()[int(line) - 1]
    first = result.out / "graphs/text_only.embeddings"
    assert_passes(parity(*command(first / "stage.mlir", first / "inputs.safetensors")))
