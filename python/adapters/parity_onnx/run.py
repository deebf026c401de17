"""A job from its ONNX files to its traces."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as failures
from parity_child import InputError, RuntimeFailedError
from parity_child.job import Job, Result, save_trace
from safetensors.numpy import load_file

from .export import Export
from .feeding import Feeder, Step, results
from .graph import Graph
from .inputs import Tensors, drawn, padded_batch, with_decoder_prompt
from .layers import layer_outputs

# Every position's logits can be larger than the model.
LOGIT_ROWS = 32
FIELDS = ("logits", "last_hidden_state", "pooler_output", "start_logits", "end_logits", "pred_boxes")
_REFUSALS = (failures.InvalidArgument, failures.InvalidGraph, failures.InvalidProtobuf, failures.NotImplemented)
_SILENT = 4

# For each graph, the value that each of the trace's names stands for.
Names = dict[Graph, dict[str, str]]


class Sessions:
    """Runs each graph's file as it is, or with `watched` values as further outputs."""

    def __init__(self, threads: int, watched: Names | None = None, **entries: str) -> None:
        self._threads, self._watched, self._entries = threads, watched, entries
        self._open: dict[Path | Graph, Any] = {}
        # ONNX Runtime may go on reading from these.
        self._data: list[Any] = []

    def _session(self, graph: Graph) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, _SILENT
        for key, value in self._entries.items():
            options.add_session_config_entry(f"session.{key}", value)
        model = str(graph.path)
        if self._watched is not None:
            outputs = graph.model.graph.output
            added = set(self._watched[graph].values()) - {value.name for value in outputs}
            outputs.extend(onnx.ValueInfoProto(name=name) for name in sorted(added))
            model = graph.model.SerializeToString()
            if files := {location: graph.data_file(location) for location in graph.data_locations()}:
                self._data.append(files)
                options.add_external_initializers_from_files_in_memory(
                    list(files), list(files.values()), list(map(len, files.values()))
                )
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, graph: Graph, feed: Tensors) -> Tensors:
        key = graph.path if self._watched is None else graph
        try:
            session = self._open[key] = self._open.get(key) or self._session(graph)
            return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))
        except _REFUSALS as error:
            raise InputError(
                f"it refuses the file or its inputs: {error} Export it again, with dynamic lengths."
            ) from error
        except (failures.Fail, failures.RuntimeException) as error:
            raise RuntimeFailedError(f"the runtime failed, and said: {error}") from error


def fields_of(graph: Graph, export: Export, config: dict[str, Any], changes: list[str]) -> dict[str, str]:
    """The name in the trace of each of the graph's results."""
    own = results(graph)
    if graph not in (export.first, export.later):
        return {"output.encoder_last_hidden_state": own[0]} if graph is export.encoder else {}
    fields = {name: name for name in own if name in FIELDS}
    if own[0] not in fields:
        has_head = any("For" in name or "Head" in name for name in config.get("architectures") or ())
        fields[own[0]] = "logits" if has_head else "last_hidden_state"
        changes.append(f"The graph's first output, {own[0]}, was taken to be the model's {fields[own[0]]}.")
    if left := [name for name in own if name not in fields]:
        changes.append(f"The model has no output like {', '.join(left)}, so that was not compared.")
    return {f"output.{field}": name for name, field in fields.items()}


def layers_of(graph: Graph, job: Job, listing: dict[str, Any], changes: list[str]) -> dict[str, str]:
    places = listing["facts"]["users"][graph.label].items()
    layers = layer_outputs(
        graph, {job.parameters[name]: at for name, at in places if name in job.parameters}, results(graph)[0]
    )
    found = "; ".join(f"{layer} is {value}" for layer, value in layers.items())
    changes.append(f"In {graph.label}, layers were found from where their weights are used: {found or 'none'}.")
    return layers


def _trace(steps: list[Step], names: Names, config: dict[str, Any]) -> Tensors:
    trace: Tensors = {}
    vocabulary = (config.get("text_config") or config).get("vocab_size")
    for index, step in enumerate(steps):
        prefix = f"step.{index}." if index else ""
        trace |= {f"{prefix}input.{name}": values for name, values in step.arguments.items()}
        for graph, outputs in step.values.items():
            for name, value in names[graph].items():
                values = outputs[value]
                is_wide = name == "output.logits" and values.ndim == 3 and values.shape[-1] == vocabulary
                trace[prefix + name] = values[:, -LOGIT_ROWS:] if is_wide else values
    return trace


def _result(step: Step) -> Any:
    graph = list(step.values)[-1]
    return step.values[graph][results(graph)[0]]


def change_of(steps: list[Step], others: list[Step]) -> float:
    """In the result: relative, and the largest of any step."""
    pairs = ([_result(side).astype(np.float64) for side in both] for both in zip(steps, others, strict=True))
    return max(0.0 if np.array_equal(a, b) else float(np.linalg.norm(a - b) / np.linalg.norm(a)) for a, b in pairs)


def read_export(job: Job) -> Export:
    export = Export.read(list(map(Path, job.options["files"])))
    kinds = {node.op_type for graph in export.graphs() for node in graph.nodes}
    if kinds & {"QuantizeLinear", "QLinearMatMul", "QLinearConv"}:
        raise InputError("parity has no baseline for statically quantised activations. Use `parity weights`.")
    return export


def state_arithmetic(job: Job, listing: dict[str, Any], step: Step, result: Result) -> None:
    result.dtypes = job.matmul_inputs(listing)
    result.dtype = "f16" if _result(step).dtype == np.float16 or listing["facts"]["is_f16"] else "f32"
    roundings = ", ".join(sorted(set(result.dtypes.values()))) or result.dtype
    result.changes.append(f"The baseline computes in {result.dtype}, and rounds activations to {roundings}.")


def run(job: Job) -> None:
    export, listing, config = read_export(job), job.read_listing(), job.read_config()
    result, output = Result({"onnxruntime": onnxruntime.__version__}), results(export.first)[0]
    if not (given := load_file(job.inputs)):
        given = drawn(export, config)
        result.changes.append(
            f"The model's processor takes no text, so {' and '.join(given) or 'nothing'} was drawn at random."
        )

    def steps(sessions: Sessions, given: Tensors, new_tokens: int = job.request["max_new_tokens"]) -> list[Step]:
        has_decoder = given and (export.encoder or "decoder_input_ids" in export.first.inputs)
        return Feeder(export, config, sessions).run(
            with_decoder_prompt(given, config) if has_decoder else given, new_tokens
        )

    fields = {graph: fields_of(graph, export, config, result.changes) for graph in export.graphs()}
    plain = steps(Sessions(job.threads), given)
    names = {graph: layers_of(graph, job, listing, result.changes) | fields[graph] for graph in export.graphs()}
    watching = Sessions(job.threads, names)
    watched = steps(watching, given)
    if job.options["padded"] and (batch := padded_batch(export, given, config)):
        save_trace(_trace(steps(watching, batch), names, config), job.options["padded"])

    if change := change_of(plain, watched):
        save_trace(_trace(plain, fields, config), job.unwatched)
        result.changes.append(
            f"Reading the layers moved {output} by {change:.1e}, so the file as it is was judged too, as `unwatched`."
        )
    else:
        result.changes.append(f"Reading the layers left {output} as it was, bit for bit.")

    state_arithmetic(job, listing, plain[0], result)
    if "uint8" in result.dtypes.values():
        precise = steps(Sessions(job.threads, x64quantprecision="1"), given, 1)
        if change := change_of(plain[:1], precise):
            result.changes.append(
                f"Its 8-bit products saturate on this CPU, which moves {output} by {change:.1e}. "
                "Quantising with reduce_range avoids that, and so does session.x64quantprecision."
            )
    result.changes = list(dict.fromkeys(result.changes))
    job.finish(_trace(watched, names, config), result)
