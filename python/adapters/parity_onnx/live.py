"""An export whose sessions stay open, for one forward call at a time."""

from typing import Any

import numpy as np
import onnxruntime
from parity_child import InputError, RuntimeFailedError
from parity_child.job import Job, Result
from parity_live.port import Facts, Port, StepFailedError

from .export import EMBEDDED
from .feeding import Feeder, State, Step
from .graph import Graph, dims
from .inputs import Tensors, with_decoder_prompt
from .run import Sessions, change_of, fields_of, layers_of, read_export, state_arithmetic


def _token_axes(graph: Graph) -> list[int | None]:
    """The batch and the length that a graph takes, where they are fixed."""
    name = next((name for name in ("input_ids", EMBEDDED) if name in graph.inputs), None)
    if name is None:
        raise InputError("the export takes no tokens, so there is nothing to vary. Judge it with `parity run`.")
    return dims(graph.inputs[name])[:2]


class LiveExport:
    def __init__(self, job: Job) -> None:
        export, listing, config = read_export(job), job.read_listing(), job.read_config()
        self._export, result = export, Result({"onnxruntime": onnxruntime.__version__})
        if _token_axes(export.encoder or export.first)[1]:
            raise InputError("the export takes one length only. Export it with dynamic lengths, or use `parity run`.")
        fields = {graph: fields_of(graph, export, config, result.changes) for graph in export.graphs()}
        names = {graph: layers_of(graph, job, listing, result.changes) | fields[graph] for graph in export.graphs()}
        given = {"input_ids": np.arange(8)[None]}
        given = with_decoder_prompt(given, config) if export.encoder else given
        plain, watching = (Feeder(export, config, Sessions(job.threads, own)) for own in (None, names))
        steps = plain.run(given, 2)
        # Reading a layer can undo the fusion that holds a fault.
        is_moved = change_of(steps, watching.run(given, 2)) != 0
        self._feeder, self._names = (plain, fields) if is_moved else (watching, names)
        result.changes += ["Reading the layers moves the output, so the file ran as it is."] if is_moved else []
        state_arithmetic(job, listing, steps[0], result)
        changes = list(dict.fromkeys(result.changes))
        self.port = Port(self._step, Facts(result.versions, changes, result.dtype, result.as_map(), self._without()))

    def _without(self) -> list[str]:
        export, later = self._export, self._export.later
        graph = export.encoder or export.first
        # It takes only each row's length from the mask.
        is_grouped = any(node.op_type == "GroupQueryAttention" for node in graph.nodes)
        lacks = {
            "batches": _token_axes(graph)[0] is not None,
            "padding": "attention_mask" not in graph.inputs or is_grouped,
            "decode": later is None,
            "chunks": later is not None and _token_axes(later)[1] is not None,
            "pictures": export.tower is None and "pixel_values" not in graph.inputs,
        }
        return [kind for kind, is_lacking in lacks.items() if is_lacking]

    def _step(self, inputs: Tensors, state: State | None) -> tuple[dict[str, Any], State]:
        state, mask = state or State(), inputs["attention_mask"]
        if self._export.encoder is None and mask[:, -1].all():
            inputs["position_ids"] = (mask.cumsum(-1) - 1).clip(min=0)[:, -inputs["input_ids"].shape[1] :]
        try:
            self._feeder.feed(step := Step(inputs), state)
        except (InputError, RuntimeFailedError) as error:
            raise StepFailedError(f"stopped: {error}".rstrip(".")) from error
        return {
            name: own[value] for graph, own in step.values.items() for name, value in self._names[graph].items()
        }, state
