"""The inputs that parity chooses for an export, beside the processor's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .export import Export
from .graph import dims

Tensors = dict[str, NDArray[Any]]
# A decoder's prompt has several tokens, so that its mask is tried.
DECODER_TOKENS, TOKENS = 8, 48
# A second of sound.
SAMPLES = 16000


def _tokens(config: dict[str, Any], count: int) -> NDArray[Any]:
    """Special tokens lie at either end of a vocabulary."""
    size = (config.get("text_config") or config).get("vocab_size", 4)
    return np.random.default_rng(0).integers(size // 4, size // 2, (1, count))


def drawn(export: Export, config: dict[str, Any]) -> Tensors:
    """Seeded inputs, for a model whose processor takes no text."""
    tower = config.get("vision_config") or config.get("encoder") or config
    side = np.broadcast_to(tower.get("image_size", 224), 2)
    shapes = {
        "input_features": (1, config.get("num_mel_bins", 80), 2 * config.get("max_source_positions", 1500)),
        "input_values": (1, SAMPLES),
        "pixel_values": (1, tower.get("num_channels", 3), *side),
    }
    inputs = {}
    for name, value in (export.encoder or export.embedder or export.first).inputs.items():
        if name == "input_ids":
            inputs[name] = _tokens(config, dims(value)[-1] or TOKENS)
        elif name in shapes and len(dims(value)) == len(shapes[name]):
            shape = [own or usual for own, usual in zip(dims(value), shapes[name], strict=True)]
            inputs[name] = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    return inputs


def with_decoder_prompt(given: Tensors, config: dict[str, Any]) -> Tensors:
    ids = _tokens(config, DECODER_TOKENS).repeat(len(next(iter(given.values()))), axis=0)
    ids[:, 0] = next(
        (config[key] for key in ("decoder_start_token_id", "bos_token_id") if config.get(key) is not None), 0
    )
    return given | {"decoder_input_ids": ids}


def padded_batch(export: Export, given: Tensors, config: dict[str, Any]) -> Tensors | None:
    """The prompt, and its first half with padding. `None` where the export takes no mask."""
    graph = export.encoder or export.first
    if "attention_mask" not in graph.inputs or "input_ids" not in given:
        return None
    ids = given["input_ids"]
    mask = np.arange(ids.shape[1]) < np.array([[ids.shape[1]], [(ids.shape[1] + 1) // 2]])
    padding = (config.get("text_config") or config).get("pad_token_id") or 0
    batch = {"input_ids": np.where(mask, ids, padding), "attention_mask": mask.astype(np.int64)}
    # Only padding on the left tries a causal mask. GroupQueryAttention takes just each row's length from the mask.
    is_causal = "position_ids" in graph.inputs and (export.later is not None or "logits" in graph.outputs)
    if is_causal and all(node.op_type != "GroupQueryAttention" for node in graph.nodes):
        batch = {name: np.stack([rows[0], np.roll(rows[1], (~mask).sum())]) for name, rows in batch.items()}
        batch["position_ids"] = np.maximum(batch["attention_mask"].cumsum(-1) - 1, 0)
    is_single = dims(graph.inputs["attention_mask"])[:1] == [1]
    return {name: rows[-1:] for name, rows in batch.items()} if is_single else batch
