"""Feeds a graph the prompt, and then its own greedy tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from parity_child import InputError

from .graph import Graph

Tensors = dict[str, NDArray[Any]]
_DERIVED = ("attention_mask", "token_type_ids", "position_ids", "cache_position")


def _dims(value: Any) -> list[int | None]:
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in value.type.tensor_type.shape.dim]


@dataclass
class Step:
    # The arguments of the model's `forward`.
    arguments: Tensors
    values: Tensors


class Feeder:
    def __init__(self, graph: Graph, processed: Tensors, config: dict[str, Any]) -> None:
        stored = {tensor.name for tensor in graph.model.graph.initializer}
        self._inputs = {value.name: value for value in graph.model.graph.input if value.name not in stored}
        self._processed, self._config = processed, config
        others = [name for name in self._inputs if name not in (*processed, *_DERIVED)]
        unknown = [name for name in others if len(_dims(self._inputs[name])) != 4 or "pixel" in name]
        if unknown:
            raise InputError(
                f"the graph takes `{unknown[0]}`, and the model's processor makes only {', '.join(processed)}. "
                "Export it with the names of `forward`'s arguments, or give the --image that it needs."
            )
        outputs = [value.name for value in graph.model.graph.output]
        presents = [name.replace("past_key_values", "present").replace("past", "present") for name in others]
        if not set(presents) <= set(outputs):
            # Caches with other names come last, in the order that they went in.
            presents = outputs[len(outputs) - len(others) :]
        if len(outputs) <= len(others):
            raise InputError("the graph takes a cache and gives none back. Export it with its `present.*` outputs.")
        self.caches = dict(zip(others, presents, strict=True))
        self.results = [name for name in outputs if name not in presents and not name.startswith("present")]

    def _empty_cache(self, name: str) -> NDArray[Any]:
        _, heads, tokens, width = _dims(self._inputs[name])
        if tokens:
            raise InputError(f"`{name}` always has {tokens} tokens. Export it with a dynamic length.")
        config = self._config
        all_heads = config.get("num_attention_heads") or config.get("n_head", 1)
        width = width or config.get("head_dim") or config.get("hidden_size", config.get("n_embd", 0)) // all_heads
        return np.zeros((1, heads or config.get("num_key_value_heads", all_heads), 0, width))

    def _feed(self, given: Tensors, cache: Tensors, seen: int) -> Tensors:
        count = given["input_ids"].shape[1] if "input_ids" in given else 0
        positions = np.arange(seen, seen + count)
        derived = {
            "attention_mask": np.ones((1, seen + count)),
            "token_type_ids": np.zeros((1, count)),
            "position_ids": positions[None],
            "cache_position": positions,
        }
        known = derived | given | cache
        dtypes = {name: value.type.tensor_type.elem_type for name, value in self._inputs.items()}
        return {name: known[name].astype(onnx.helper.tensor_dtype_to_np_dtype(dtypes[name])) for name in dtypes}

    def run(self, session: Any, new_tokens: int) -> list[Step]:
        names = [output.name for output in session.get_outputs()]
        given, cache = self._processed, {name: self._empty_cache(name) for name in self.caches}
        steps, seen = [], 0
        for _ in range(new_tokens if self.caches else 1):
            values = dict(zip(names, session.run(None, self._feed(given, cache, seen)), strict=True))
            cache = {past: values.pop(present) for past, present in self.caches.items()}
            steps.append(Step(given, values))
            if self.caches:
                seen += given["input_ids"].shape[1]
                given = {
                    "input_ids": values[self.results[0]]
                    .reshape(1, -1, values[self.results[0]].shape[-1])[:, -1:]
                    .argmax(-1)
                }
        return steps
