"""A GGUF file's tensors and settings, with the changes of llama.cpp's converter undone."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from parity_child import InputError
from parity_child.job import HEAD

from .formats import Array, Float, Grid, Rounding, narrowest_float
from .listing import Listing, Weight
from .settings import rope_type
from .source import Source

# A codebook is held to the even grid that has about its error.
_SYMMETRIC = {"Q4_0": (16, 32), "Q5_0": (32, 32), "Q8_0": (254, 32), "Q3_K": (8, 16), "Q6_K": (64, 16)}
_SYMMETRIC |= {"IQ4_NL": (16, 32), "IQ4_XS": (16, 32), "MXFP4": (10, 32), "NVFP4": (12, 16)}
_SYMMETRIC |= {"IQ3_S": (7, 32), "IQ3_XXS": (6, 32), "IQ2_S": (4, 32), "IQ2_XS": (4, 32), "IQ2_XXS": (4, 32)}
_SYMMETRIC |= {"IQ1_S": (2, 32), "IQ1_M": (2, 32), "TQ1_0": (2, 256), "TQ2_0": (2, 256)}
_AFFINE = {"Q4_1": (15, 32), "Q5_1": (31, 32), "Q2_K": (3, 16), "Q4_K": (15, 32), "Q5_K": (31, 32)}
GRIDS = {name: Grid(steps, True, block) for name, (steps, block) in _SYMMETRIC.items()}
GRIDS |= {name: Grid(steps, False, block) for name, (steps, block) in _AFFINE.items()}

# What ggml's CPU backend rounds a product's activations to. For every other grid it is Q8_K.
_INPUTS: dict[str, str | None] = {"F32": None, "F16": "f16_inputs", "BF16": "bf16_inputs", "Q4_1": "q8_1"}
_INPUTS |= {"Q5_1": "q8_1"} | dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4"), "q8_0")

# The converter interleaves the halves of each head of q and k for these.
_INTERLEAVED = {"llama", "llama-embed", "granite", "granitemoe", "smollm3", "mistral3", "olmo", "minicpm", "arcee"}
_INTERLEAVED |= {"baichuan", "deci", "deepseek", "internlm2", "xverse"}
_NORMS_PLUS_ONE = {"gemma", "gemma2", "gemma3", "gemma-embedding", "nemotron"}
_QKV_BY_HEAD = {"gptneox", "bloom"}

_SETTINGS = {
    "block_count": "layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "heads",
    "attention.head_count_kv": "key_value_heads",
    "attention.layer_norm_rms_epsilon": "epsilon",
    "attention.layer_norm_epsilon": "epsilon",
    "attention.sliding_window": "window",
    "attention.scale": "attention_scale",
    "rope.freq_base": "theta",
    "rope.scaling.factor": "rope_factor",
    "attn_logit_softcapping": "attention_softcap",
    "final_logit_softcapping": "logit_softcap",
    "embedding_scale": "embedding_scale",
    "residual_scale": "residual_scale",
    "expert_used_count": "experts_per_token",
}
DEFAULT_THETA = 10000.0
_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)(\..*)")
_SPLIT = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf")


class GgufFile:
    def __init__(self, path: Path) -> None:
        split = _SPLIT.fullmatch(path.name)
        parts = [path]
        if split:
            parts = [path.with_name(f"{split[1]}-{at + 1:05}-of-{split[2]}.gguf") for at in range(int(split[2]))]
        try:
            readers = [gguf.GGUFReader(part) for part in parts]
        except (ValueError, IndexError, KeyError, OSError, OverflowError) as error:
            raise InputError(f"the file is cut off or damaged ({error}). Convert or download it again.") from error
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture = self.get("general.architecture")
        self.is_projector = self.architecture == "clip"
        self.prefix = "clip.vision" if self.is_projector else self.architecture

    def get(self, key: str, index: int | slice = slice(None)) -> Any:
        return self._fields[key].contents(index) if key in self._fields else None

    def name_map(self, layers: int) -> Any:
        known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        if self.architecture not in known:
            raise InputError(f"the gguf package has no architecture `{self.architecture}`. Try: pip install -U gguf")
        return gguf.get_tensor_name_map(known[self.architecture], layers)


def _stored_name(name_map: Any, name: str) -> str | None:
    """The converter drops the prefixes that a wrapping model adds."""
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    bare = name.replace("language_model.", "").replace("text_model.", "")
    for candidate in (name, bare, f"model.{bare}", f"transformer.{bare}", bare.partition(".")[2]):
        if found := name_map.get_name(candidate, try_suffixes=(".weight", ".bias")):
            return found
    return None


def _decode(tensor: Any, expert: int | None) -> tuple[Array, Rounding]:
    kind, data = tensor.tensor_type.name, np.asarray(tensor.data if expert is None else tensor.data[expert])
    if kind not in GRIDS and kind not in ("F32", "F16", "BF16"):
        raise InputError(f"`{tensor.name}` is {kind}, whose error parity does not know. Use another type.")
    values = data if kind in ("F32", "F16") else gguf.dequantize(data, tensor.tensor_type)
    return values, GRIDS.get(kind) or narrowest_float(values)


def _regroup(values: Array, groups: tuple[int, int, int]) -> Array:
    """Splits the rows into three axes, and swaps the last two."""
    if len(values) != np.prod(groups):
        return values
    return values.reshape(*groups, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _undo_conversion(file: GgufFile, source: Source, weight: Weight, values: Array) -> Array:
    role, config = weight.stored_as.split(".")[-2], source.text_config
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    if file.architecture in _INTERLEAVED and role in ("attn_q", "attn_k"):
        heads = heads if role == "attn_q" else config.get("num_key_value_heads") or heads
        values = _regroup(values, (heads, len(values) // heads // 2, 2))
    elif file.architecture in _QKV_BY_HEAD and role == "attn_qkv" and len(values) % (3 * heads) == 0:
        values = values.reshape(3, heads, -1, *values.shape[1:]).swapaxes(0, 1).reshape(values.shape)
    elif file.architecture in _NORMS_PLUS_ONE and weight.name.endswith("norm.weight"):
        values, weight.rounding = values - 1, Float("f32", offset=1.0)
    elif source.is_input_major(weight.name):
        values = values.T
        if isinstance(weight.rounding, Grid):
            weight.rounding = replace(weight.rounding, down_columns=True)
    wanted = source.tensors[weight.tied_to or weight.name].shape
    return values.reshape(wanted) if values.squeeze().shape == tuple(size for size in wanted if size != 1) else values


def _read_tensors(file: GgufFile, source: Source, listing: Listing) -> None:
    numbers = [int(part) for name in source.tensors for part in name.split(".") if part.isdigit()]
    name_map, used = file.name_map(max(numbers, default=0) + 1), set()

    def add(name: str, stored: str, expert: int | None = None, tied_to: str | None = None) -> None:
        tensor = file.tensors[stored]
        kind = tensor.tensor_type.name
        values, rounding = _decode(tensor, expert)
        inputs = _INPUTS.get(kind, "q8_k") if values.ndim > 1 else None
        weight = Weight(name, stored, kind, rounding, inputs, tied_to)
        listing.add(weight, _undo_conversion(file, source, weight, values))
        used.add(stored)

    for name in source.tensors:
        expert = _EXPERT.fullmatch(name)
        stored = _stored_name(name_map, expert[1] + expert[3] if expert else name)
        if stored is None or name in listing or ("vision" in name and not file.is_projector):
            continue
        if stored == "output.weight" and stored not in file.tensors:
            # llama.cpp then multiplies by the embedding.
            stored = "token_embd.weight"
        if stored not in file.tensors or (expert and int(expert[2]) >= len(file.tensors[stored].data)):
            listing.missing.append(name)
        else:
            add(name, stored, int(expert[2]) if expert else None)
    if (embedding := source.tied_to()) and "output.weight" in file.tensors:
        add(HEAD, "output.weight", tied_to=embedding)
    listing.extra += [stored for stored in file.tensors if stored not in used]


def _read_settings(file: GgufFile, source: Source, listing: Listing) -> None:
    defaults = {}
    if not file.is_projector and "position_embd.weight" not in file.tensors:
        defaults["theta"] = DEFAULT_THETA
        if rope_type(source.config) in ("linear", "yarn"):
            defaults["rope_factor"] = 1.0
    for key, setting in _SETTINGS.items():
        stored_as = f"{file.prefix}.{key}"
        value = file.get(stored_as)
        if value is None and setting in defaults:
            value, stored_as = defaults[setting], f"{stored_as} (absent, so llama.cpp's default)"
        # A list has a value for each layer, which config.json gives in no one way.
        if isinstance(value, int | float):
            listing.add_setting(setting, stored_as, value, is_vision=file.is_projector)


def read_gguf(paths: list[Path], source: Source, listing: Listing) -> None:
    """`paths` are a model's file, a projector's, or both."""
    for file in map(GgufFile, paths):
        _read_tensors(file, source, listing)
        _read_settings(file, source, listing)
        if not file.is_projector:
            listing.facts["chat_template"] = file.get("tokenizer.chat_template")
            for token in ("bos", "eos"):
                at = file.get(f"tokenizer.ggml.{token}_token_id")
                listing.facts[f"{token}_token"] = "" if at is None else file.get("tokenizer.ggml.tokens", at)
