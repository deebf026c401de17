"""Exports a checkpoint with either of torch's exporters, and converts the result as people do."""

import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import Tensor


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = (1.0 - attention_mask[:, None, None, :].to(self.model.dtype)) * torch.finfo(self.model.dtype).min
        return self.model(input_ids=input_ids, attention_mask=hidden).last_hidden_state


class Decoder(Encoder):
    """With its cache as flat inputs and outputs."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]) -> Any:  # type: ignore[override]
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
            # A traced export would otherwise take the example's cache for a constant.
            cache.layers[layer].keys, cache.layers[layer].values = past[2 * layer : 2 * layer + 2]
        places = torch.arange(past[0].shape[2] + input_ids.shape[1])
        is_hidden = (places > places[past[0].shape[2] :, None]) | (attention_mask[:, None, None, :] == 0)
        mask = is_hidden.to(self.model.dtype) * torch.finfo(self.model.dtype).min
        output = self.model(
            **{"input_ids" if input_ids.ndim == 2 else "inputs_embeds": input_ids},
            attention_mask=mask,
            position_ids=position_ids,
            past_key_values=cache,
        )
        return output.logits, *(state for layer in cache.layers for state in (layer.keys, layer.values))


def load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return model_class.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def export(model: Any, out: Path, *, dynamo: bool = False, from_embeddings: bool = False) -> Path:
    config, ids, anything = model.config.get_text_config(), torch.tensor([[5, 6, 7]]), torch.export.Dim.DYNAMIC
    wrapper: Encoder
    arguments: tuple[Any, ...]
    if model.can_generate():
        states = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        ids = model.get_input_embeddings()(ids) if from_embeddings else ids
        past = [torch.zeros(1, heads, 2, getattr(config, "head_dim", 64), dtype=model.dtype) for _ in states]
        wrapper, arguments = Decoder(model), (ids, torch.ones(1, 5, dtype=torch.long), torch.tensor([[2, 3, 4]]), past)
        inputs = [
            "inputs_embeds" if from_embeddings else "input_ids",
            "attention_mask",
            "position_ids",
            *(f"past_key_values.{state}" for state in states),
        ]
        outputs = ["logits", *(f"present.{state}" for state in states)]
        shapes: list[Any] = [*[{1: anything}] * 3, [{2: anything}] * len(past)]
    else:
        wrapper, arguments, shapes = Encoder(model), (ids, torch.ones_like(ids)), [{1: anything}] * 2
        inputs, outputs = ["input_ids", "attention_mask"], ["last_hidden_state"]
    axes = {name: {2: f"{name} length"} if "." in name else {1: f"{name} tokens"} for name in (*inputs, *outputs)}
    options: dict[str, Any] = {"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            wrapper.eval(), arguments, out, input_names=inputs, output_names=outputs, dynamo=dynamo, **options
        )
    return out


def export_in_parts(model: Any, out: Path, pixels: Tensor) -> Path:
    """A vision-language model in three files, as transformers.js takes it. optimum has no such export."""

    class Tower(Encoder):
        def forward(self, pixel_values: Tensor) -> Tensor:  # type: ignore[override]
            return torch.cat(list(self.model.get_image_features(pixel_values).pooler_output))

    class Embedder(Encoder):
        def forward(self, input_ids: Tensor) -> Tensor:  # type: ignore[override]
            return self.model.get_input_embeddings()(input_ids)

    out.mkdir()
    ids = torch.tensor([[5, 6, 7]])
    parts = [(Tower, pixels, "vision_encoder", "pixel_values", "image_features")]
    for part, example, file, given, output in [*parts, (Embedder, ids, "embed_tokens", "input_ids", "inputs_embeds")]:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            names: dict[str, Any] = {"input_names": [given], "output_names": [output], "dynamic_axes": {given: [0, 1]}}
            torch.onnx.export(part(model).eval(), (example,), out / f"{file}.onnx", dynamo=False, **names)
    export(model, out / "decoder_model_merged.onnx", from_embeddings=True)
    return out


def to_bitsandbytes(path: Path, out: Path) -> Path:
    quantiser = MatMulBnb4Quantizer(onnx.load(path), MatMulBnb4Quantizer.NF4, block_size=64)
    quantiser.process()
    onnx.save(quantiser.model.model, out)
    return out


def to_int8(path: Path, out: Path, **options: Any) -> Path:
    quantize_dynamic(path, out, **{"weight_type": QuantType.QInt8, "reduce_range": True, **options})
    return out


def to_four_bits(path: Path, out: Path, **options: Any) -> Path:
    quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=32, **options)
    quantiser.process()
    onnx.save(quantiser.model.model, out)
    return out


def without_names(path: Path, out: Path) -> Path:
    """As an optimiser or an obfuscator leaves a graph: only its inputs and outputs keep their names."""
    model = onnx.load(path)
    graph = model.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}
    del graph.value_info[:]
    for tensor in graph.initializer:
        tensor.name = names.setdefault(tensor.name, f"v{len(names)}")
    for at, node in enumerate(graph.node):
        node.name = f"n{at}"
        del node.metadata_props[:]
        for values in (node.input, node.output):
            values[:] = [names.setdefault(name, f"v{len(names)}") for name in values]
    onnx.save(model, out)
    return out
