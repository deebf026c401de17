"""GGUF files from llama.cpp's own converter, and copies of them that are quantised or damaged."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from .converters import to_gguf

Tensors = dict[str, NDArray[Any]]
Edit = Callable[[Tensors], object]
_KEPT_IN_F32 = ("position_embd", "gate_inp")


def rewrite(
    path: Path, out: Path, kind: str = "F32", edit: Edit | None = None, settings: dict[str, Any] | None = None
) -> Path:
    """`edit` changes the tensors before they are quantised. `settings` replace the file's own, and `None` drops one."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(out, architecture)
    changed = {
        key if key.startswith("tokenizer.") else f"{architecture}.{key}": value
        for key, value in (settings or {}).items()
    }
    for key, field in reader.fields.items():
        if key not in changed and key != "general.architecture" and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[1] if field.types[1:] else None)
    adders: dict[type, Any] = {
        float: writer.add_float32,
        int: writer.add_uint32,
        str: writer.add_string,
        bool: writer.add_bool,
    }
    for key, value in changed.items():
        if value is not None:
            adders[type(value)](key, value)

    tensors = {tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in reader.tensors}
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        is_matrix = (
            values.ndim in (2, 3) and values.shape[-1] % 32 == 0 and not any(part in name for part in _KEPT_IN_F32)
        )
        own = gguf.GGMLQuantizationType[kind if is_matrix and name.endswith(".weight") else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def write_gguf(
    folder: Path, out: Path, kind: str = "F32", edit: Edit | None = None, settings: dict[str, Any] | None = None
) -> Path:
    """For a checkpoint with a fixture's tokenizer, which the converter does not know by its hash."""
    splitting = json.dumps(json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"])
    tokenizer = {"tokenizer.ggml.pre": "smollm" if "Digits" in splitting else "qwen2"}
    with tempfile.TemporaryDirectory() as scratch:
        plain = to_gguf(folder, Path(scratch, "plain.gguf"), plain_vocabulary=True)
        return rewrite(plain, out, kind, edit, tokenizer | (settings or {}))


def quantise(build: Path, path: Path, out: Path, kind: str, *flags: str | Path) -> Path:
    subprocess.run([build / "bin/llama-quantize", *flags, path, out, kind, "1"], check=True, capture_output=True)
    return out


def importance(build: Path, path: Path, text: Path, out: Path) -> Path:
    """How much each channel is used on some text."""
    words: list[str | Path] = ["-m", path, "-f", text, "-o", out, "-c", "128", "--chunks", "4", "--no-ppl", "-t", "1"]
    subprocess.run([build / "bin/llama-imatrix", *words], check=True, capture_output=True)
    return out
