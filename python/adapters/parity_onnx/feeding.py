"""Feeds an export the prompt, and then its own greedy tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from parity_child import InputError

from .export import EMBEDDED, ENCODED, Export, cache_inputs
from .graph import BRANCH_SWITCH, Graph, dims
from .inputs import Tensors

# Runs a graph, and gives all its outputs.
Runner = Callable[[Graph, Tensors], Tensors]


@dataclass
class Step:
    # The arguments of the model's `forward`.
    arguments: Tensors
    # The outputs of each graph that ran.
    values: dict[Graph, Tensors] = field(default_factory=dict)


@dataclass
class State:
    # The caches and an encoder's output, by the inputs that take them.
    carried: Tensors = field(default_factory=dict)
    seen: int = 0


def presents(graph: Graph) -> dict[str, str]:
    """The output that each cache goes on from. What an encoder's states give is only in the prompt's outputs."""
    pasts = cache_inputs(graph)
    names = [name.replace("past_key_values", "present").replace("past", "present") for name in pasts]
    if pasts and len(graph.outputs) == 1:
        raise InputError("the graph takes a cache and gives none back. Export it with its `present.*` outputs.")
    if not set(names) & set(graph.outputs):
        # Caches with other names come last, in the order that they went in.
        names = graph.outputs[len(graph.outputs) - len(pasts) :]
    return dict(zip(pasts, names, strict=True))


def results(graph: Graph) -> list[str]:
    caches = presents(graph).values()
    return [name for name in graph.outputs if name not in caches and not name.startswith("present")]


class Feeder:
    def __init__(self, export: Export, config: dict[str, Any], run: Runner) -> None:
        self._export, self._config, self._run = export, config, run

    def _empty_cache(self, graph: Graph, name: str, batch: int) -> NDArray[Any]:
        config, shape = self._config.get("text_config") or self._config, dims(graph.inputs[name])
        if len(shape) != 4 or shape[2]:
            raise InputError(f"`{name}` is no cache of keys or values that grows. Export it with a dynamic length.")
        all_heads = config.get("num_attention_heads") or config.get("n_head", 1)
        width = shape[3] or config.get("head_dim") or config.get("hidden_size", config.get("n_embd", 0)) // all_heads
        return np.zeros((batch, shape[1] or config.get("num_key_value_heads", all_heads), 0, width))

    def _call(self, graph: Graph, known: Tensors, step: Step, seen: int = 0) -> NDArray[Any]:
        """Gives its first result."""
        batch, count = known["input_ids"].shape if "input_ids" in known else (1, 0)
        positions = np.arange(seen, seen + count)
        derived = {
            "attention_mask": np.ones((batch, seen + count)),
            "token_type_ids": np.zeros((batch, count)),
            "position_ids": np.tile(positions, (batch, 1)),
            "cache_position": positions,
            BRANCH_SWITCH: np.array([bool(graph.uses_cache)]),
        }
        known = (
            {name: self._empty_cache(graph, name, batch) for name in cache_inputs(graph) if name not in known}
            | derived
            | known
        )
        if unknown := [name for name in graph.inputs if name not in known]:
            raise InputError(
                f"the graph takes `{unknown[0]}`, and the model's processor makes only {', '.join(step.arguments)}. "
                "Export it with the names of `forward`'s arguments, or give the --image that it needs."
            )
        dtypes = {name: value.type.tensor_type.elem_type for name, value in graph.inputs.items()}
        feed = {name: known[name].astype(onnx.helper.tensor_dtype_to_np_dtype(dtypes[name])) for name in dtypes}
        if "token_type_ids" in feed and self._export.later is None:
            # To XLM, zeros are not the same as none.
            step.arguments = {"token_type_ids": known["token_type_ids"].astype(np.int64)} | step.arguments
        step.values[graph] = self._run(graph, feed)
        return step.values[graph][results(graph)[0]]

    def _embedded(self, given: Tensors, step: Step) -> Tensors:
        """A picture's features take the places of its tokens."""
        export = self._export
        if export.embedder is None:
            return {}
        embeddings = self._call(export.embedder, given, step).copy()
        if "pixel_values" in given:
            if export.tower is None:
                raise InputError("the export has no tower for --image. Keep its vision_encoder.onnx beside it.")
            features = self._call(export.tower, given, step).reshape(-1, embeddings.shape[-1])
            is_picture = given["input_ids"] == self._config.get("image_token_id", self._config.get("image_token_index"))
            if len(features) != is_picture.sum():
                raise InputError(
                    f"its tower gives {len(features)} features for {is_picture.sum()} tokens. Export it again."
                )
            embeddings[is_picture] = features
        return {EMBEDDED: embeddings}

    def _next(self, arguments: Tensors, ids_name: str, logits: NDArray[Any]) -> Tensors | None:
        """`None` after padding on the right, which no token can follow."""
        tokens = logits.reshape(len(arguments[ids_name]), -1, logits.shape[-1])[:, -1:].argmax(-1)
        mask = arguments.get("attention_mask") if ids_name == "input_ids" else None
        if mask is None or mask.all():
            return {ids_name: tokens}
        if not mask[:, -1].all():
            return None
        mask = np.concatenate([mask, np.ones_like(tokens)], axis=1)
        return {ids_name: tokens, "attention_mask": mask, "position_ids": mask.sum(-1, keepdims=True) - 1}

    def feed(self, step: Step, state: State) -> NDArray[Any]:
        """Runs one step, and moves `state` on. Gives the decoder's first result."""
        export, given, is_later = self._export, step.arguments, state.seen > 0
        if export.encoder and not is_later:
            encoded = self._call(export.encoder, given, step)
            mask = given.get("attention_mask", np.ones(encoded.shape[:2]))
            state.carried = {ENCODED: encoded, "encoder_attention_mask": mask}
        graph = export.later if is_later and export.later else export.first
        own = {"input_ids": given["decoder_input_ids"]} if export.encoder else given
        first_result = self._call(graph, own | state.carried | self._embedded(own, step), step, state.seen)
        for past, present in presents(export.later).items() if export.later else ():
            if present in step.values[graph] and not (is_later and ".encoder." in past):
                state.carried[past] = step.values[graph].pop(present)
        state.seen += own["input_ids"].shape[1] if "input_ids" in own else 0
        return first_result

    def run(self, given: Tensors, new_tokens: int) -> list[Step]:
        export, steps, state = self._export, [Step(given)], State()
        ids_name = "decoder_input_ids" if export.encoder else "input_ids"
        while True:
            first_result = self.feed(steps[-1], state)
            is_last = export.later is None or len(steps) == new_tokens
            if is_last or (arguments := self._next(steps[-1].arguments, ids_name, first_result)) is None:
                return steps
            steps.append(Step(arguments))
