"""A job from its ONNX file to its trace."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as failures
from parity_child import InputError, RuntimeFailedError
from parity_child.job import Job, Result, save_trace
from safetensors.numpy import load_file

from .feeding import Feeder, Step, Tensors
from .graph import Graph
from .layers import layer_outputs

# Every position's logits can be larger than the model.
LOGIT_ROWS = 32
FIELDS = ("logits", "last_hidden_state", "pooler_output", "start_logits", "end_logits", "pred_boxes")
_REFUSALS = (failures.InvalidArgument, failures.InvalidGraph, failures.InvalidProtobuf, failures.NotImplemented)
_SILENT = 4


def _steps(job: Job, model: str | bytes, feeder: Feeder, entries: dict[str, str]) -> list[Step]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = job.threads, _SILENT
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return feeder.run(session, job.request["max_new_tokens"])
    except _REFUSALS as error:
        raise InputError(
            f"it refuses the file or its inputs: {error} Export it again, with dynamic lengths."
        ) from error
    except (failures.Fail, failures.RuntimeException) as error:
        raise RuntimeFailedError(f"the runtime failed, and said: {error}") from error


def _fields(feeder: Feeder, config: dict[str, Any], result: Result) -> dict[str, str]:
    """The name in the trace of each of the graph's results."""
    fields = {name: name for name in feeder.results if name in FIELDS}
    first = feeder.results[0]
    if first not in fields:
        has_head = any("For" in name or "Head" in name for name in config.get("architectures") or ())
        fields[first] = "logits" if has_head else "last_hidden_state"
        result.changes.append(f"The graph's first output, {first}, was taken to be the model's {fields[first]}.")
    if left := [name for name in feeder.results if name not in fields]:
        result.changes.append(f"The model has no output like {', '.join(left)}, so that was not compared.")
    return {f"output.{field}": name for name, field in fields.items()}


def _trace(steps: list[Step], names: dict[str, str], vocabulary: int | None) -> Tensors:
    trace: Tensors = {}
    for index, step in enumerate(steps):
        prefix = f"step.{index}." if index else ""
        trace |= {f"{prefix}input.{name}": values for name, values in step.arguments.items()}
        for name, value in names.items():
            values = step.values[value]
            is_wide = name == "output.logits" and values.ndim == 3 and values.shape[-1] == vocabulary
            trace[prefix + name] = values[:, -LOGIT_ROWS:] if is_wide else values
    return trace


def _change(steps: list[Step], others: list[Step], output: str) -> float:
    """Relative, and the largest of any step."""
    pairs = ([side.values[output].astype(np.float64) for side in both] for both in zip(steps, others, strict=True))
    return max(0.0 if np.array_equal(a, b) else float(np.linalg.norm(a - b) / np.linalg.norm(a)) for a, b in pairs)


def _describe_layers(layers: dict[str, str], result: Result) -> None:
    found = "; ".join(f"{layer} is {value}" for layer, value in layers.items())
    result.changes.append(f"Layers were found from where their weights are used: {found or 'none'}.")


def run(job: Job) -> None:
    graph, listing, config = Graph(Path(job.artifact)), job.read_listing(), job.read_config()
    if any(node.op_type in ("QuantizeLinear", "QLinearMatMul", "QLinearConv") for node in graph.nodes):
        raise InputError("parity has no baseline for statically quantised activations. Use `parity weights`.")
    feeder, result = Feeder(graph, load_file(job.inputs), config), Result({"onnxruntime": onnxruntime.__version__})
    output, fields = feeder.results[0], _fields(feeder, config, result)
    plain = _steps(job, job.artifact, feeder, {})

    users = {job.parameters[name]: at for name, at in listing["facts"]["users"].items() if name in job.parameters}
    layers = layer_outputs(graph, users, output)
    _describe_layers(layers, result)
    declared = {value.name for value in graph.model.graph.output}
    graph.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in layers.values() if name not in declared)
    folder = {"session.model_external_initializers_file_folder_path": str(graph.folder.resolve())}
    watched = _steps(job, graph.model.SerializeToString(), feeder, folder)

    if change := _change(plain, watched, output):
        save_trace(_trace(plain, fields, config.get("vocab_size")), job.unwatched)
        result.changes.append(
            f"Reading the layers moved {output} by {change:.1e}, so the file as it is was judged too, as `unwatched`."
        )
    else:
        result.changes.append(f"Reading the layers left {output} as it was, bit for bit.")

    result.dtypes = job.matmul_inputs(listing)
    result.dtype = "f16" if plain[0].values[output].dtype == np.float16 or listing["facts"]["is_f16"] else "f32"
    roundings = ", ".join(sorted(set(result.dtypes.values()))) or result.dtype
    result.changes.append(f"The baseline computes in {result.dtype}, and rounds activations to {roundings}.")
    if "uint8" in result.dtypes.values():
        precise = _steps(job, job.artifact, feeder, {"session.x64quantprecision": "1"})
        if change := _change(plain[:1], precise[:1], output):
            result.changes.append(
                f"Its 8-bit products saturate on this CPU, which moves {output} by {change:.1e}. "
                "Quantising with reduce_range avoids that, and so does session.x64quantprecision."
            )
    job.finish(_trace(watched, layers | fields, config.get("vocab_size")), result)
