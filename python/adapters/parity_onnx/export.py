"""The graphs of an export, and the part that each plays. Their inputs tell, and not their files' names."""

from dataclasses import dataclass
from pathlib import Path

from parity_child import InputError

from .graph import BRANCH_SWITCH, Graph, dims

ENCODED, EMBEDDED = "encoder_hidden_states", "inputs_embeds"


def cache_inputs(graph: Graph) -> list[str]:
    is_state = {name: name.startswith("past") or len(dims(value)) == 4 for name, value in graph.inputs.items()}
    return [name for name in graph.inputs if is_state[name] and "pixel" not in name and "mask" not in name]


@dataclass
class Export:
    # What runs the prompt, and what runs each later step, if anything does.
    first: Graph
    later: Graph | None = None
    # What comes before the decoder, where that is a file of its own.
    encoder: Graph | None = None
    tower: Graph | None = None
    embedder: Graph | None = None

    @classmethod
    def read(cls, paths: list[Path]) -> "Export":
        graphs = [graph for path in paths for graph in Graph.all_in(path)]
        takes = {graph: graph.inputs.keys() & {ENCODED, EMBEDDED, BRANCH_SWITCH} for graph in graphs}
        decoders = [
            graph for graph in graphs if takes[graph] or cache_inputs(graph) or "logits" in graph.outputs
        ] or graphs[:1]
        cached = [graph for graph in decoders if graph.uses_cache is not False and cache_inputs(graph)]
        export = cls(next((graph for graph in decoders if graph not in cached), decoders[0]), next(iter(cached), None))
        for graph in (graph for graph in graphs if graph not in decoders):
            if EMBEDDED not in export.first.inputs:
                export.encoder = graph
            elif "input_ids" in graph.inputs:
                export.embedder = graph
            else:
                export.tower = graph
        needs = {ENCODED: (export.encoder, "encoder_model.onnx"), EMBEDDED: (export.embedder, "embed_tokens.onnx")}
        for name, (part, file) in needs.items():
            if name in export.first.inputs and part is None:
                raise InputError(f"{export.first.path.name} takes `{name}`. Keep the export's {file} beside it.")
        return export

    def graphs(self) -> list[Graph]:
        return list(dict.fromkeys(filter(None, (self.encoder, self.tower, self.embedder, self.first, self.later))))
