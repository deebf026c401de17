"""A GGUF file's tensors and settings."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from parity_child import InputError
from parity_child.job import HEAD

from .formats import Array, Decoded, FileTensor, Float, Grid, Index, narrowest_float
from .gguf_settings import ROPE_TENSORS, Settings
from .layouts import PLUS_ONE
from .listing import Listing
from .packing import MXFP4, NVFP4
from .pairing import role_of
from .settings import HEADS, KEY_VALUE_HEADS, Section
from .source import TOWER, Source

_K = 256
GRIDS = {"Q4_0": Grid(16, True, 32), "Q5_0": Grid(32, True, 32), "Q8_0": Grid(254, True, 32)}
GRIDS |= {"Q4_1": Grid(15, False, 32), "Q5_1": Grid(31, False, 32), "MXFP4": MXFP4, "NVFP4": NVFP4}
GRIDS |= {"TQ1_0": Grid(2, True, _K), "TQ2_0": Grid(2, True, _K), "IQ4_NL": Grid(16, True, 32, is_codebook=True)}
_K_GRIDS = {
    "Q2_K": (3, False, 16),
    "Q3_K": (8, True, 16),
    "Q4_K": (15, False, 32),
    "Q5_K": (31, False, 32),
    "Q6_K": (64, True, 16),
}
GRIDS |= {name: Grid(*grid, super_block=_K) for name, grid in _K_GRIDS.items()}
# A codebook is held to the even grid that has about its error.
_CODEBOOKS = {"IQ4_XS": 16, "IQ3_S": 7, "IQ3_XXS": 6, "IQ2_S": 4, "IQ2_XS": 4, "IQ2_XXS": 4, "IQ1_S": 2, "IQ1_M": 2}
GRIDS |= {name: Grid(steps, True, 32, super_block=_K, is_codebook=True) for name, steps in _CODEBOOKS.items()}
_FLOATS = ("F32", "F16", "BF16")

# What ggml's CPU backend rounds a product's activations to. For every other grid it is Q8_K.
_INPUTS: dict[str, str | None] = {"F32": None, "F16": "f16_inputs", "BF16": "bf16_inputs", "Q4_1": "q8_1"}
_INPUTS |= {"Q5_1": "q8_1"} | dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4"), "q8_0")

# The values cannot tell a change that llama.cpp expects from the same change made by mistake. For these
# architectures parity knows which it expects, so any other is a fault. The rest are paired by value.
_INTERLEAVED = {"llama", "llama-embed", "granite", "granitemoe", "granitehybrid", "smollm3", "mistral3", "olmo"}
_INTERLEAVED |= {"minicpm", "arcee", "baichuan", "deci", "deepseek", "internlm2", "xverse"}
_NORMS_PLUS_ONE = {"gemma", "gemma2", "gemma3", "gemma-embedding", "nemotron"}
_QKV_BY_HEAD = {"gptneox", "bloom"}
_UNCHANGED = {"qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "phi2", "phi3", "gpt2", "bert", "olmo2"}
_UNCHANGED |= {"olmoe", "starcoder", "starcoder2", "stablelm", "command-r", "cohere2", "exaone4", "gemma3n", "gemma4"}
KNOWN_LAYOUTS = (_INTERLEAVED | _NORMS_PLUS_ONE | _QKV_BY_HEAD | _UNCHANGED) - {"granitehybrid"}
# Falcon-H1's converter folds these numbers of its config into the weights.
_FALCON_H1_FACTORS = {"token_embd": ["embedding_multiplier"], "output": ["lm_head_multiplier"]}
_FALCON_H1_FACTORS |= {"ffn_gate": ["mlp_multipliers:0"], "ffn_down": ["mlp_multipliers:1"]}
_FALCON_H1_FACTORS |= {"attn_q": ["attention_in_multiplier"], "attn_v": ["attention_in_multiplier"]}
_FALCON_H1_FACTORS |= {"attn_k": ["attention_in_multiplier", "key_multiplier"], "ssm_in": ["ssm_in_multiplier"]}
_FALCON_H1_FACTORS |= {"attn_output": ["attention_out_multiplier"], "ssm_out": ["ssm_out_multiplier"]}

_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)(\..*)")
_SPLIT = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf")
# llama.cpp pools an encoder's output by itself, and has no head for masked words.
_UNUSED_HEAD = re.compile(
    r"(.*\.)?(pooler|cls\.(predictions|seq_relationship)|lm_head\.(dense|layer_norm|bias))(\..*)?"
)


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
        if not isinstance(self.architecture, str):
            raise InputError("it names no architecture in `general.architecture`. Convert it again.")
        self.is_projector = self.architecture == "clip"

    def get(self, key: str, index: int | slice = slice(None)) -> Any:
        return self._fields[key].contents(index) if key in self._fields else None

    def settings(self, prefix: str) -> dict[str, Any]:
        return {key.removeprefix(f"{prefix}."): self.get(key) for key in self._fields if key.startswith(f"{prefix}.")}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, self.tensors[name].shape[::-1]))

    def decode(self, name: str, index: Index) -> Decoded:
        tensor = self.tensors[name]
        kind, data = tensor.tensor_type.name, np.asarray(tensor.data[index])
        values = data if kind in ("F32", "F16") else gguf.dequantize(data, tensor.tensor_type)
        if self.is_scale(scale := f"{name.removesuffix('.weight')}.scale") and scale in self.tensors:
            # NVFP4 has a scale for the tensor, or for each expert.
            scales = self.tensors[scale].data.reshape(-1)
            values = values * (scales.item() if scales.size == 1 else scales[index][..., None, None])
        if kind in _FLOATS:
            return Decoded(values, kind, narrowest_float(values))
        return Decoded(
            values,
            kind,
            replace(GRIDS[kind], is_weighted=any(key.startswith("quantize.imatrix") for key in self._fields)),
        )

    def is_scale(self, name: str) -> bool:
        weight = self.tensors.get(f"{name.removesuffix('.scale')}.weight")
        return weight is not None and weight.tensor_type.name == "NVFP4"


def _spellings(name: str) -> list[str]:
    """The converter drops the prefixes that a wrapping model adds."""
    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
    # A stack of experts is a parameter of its own, with no `.weight`.
    name = re.sub(r"(\.experts\.\w+_proj)_bias$", r"\1.bias", re.sub(r"(\.experts\.\w+_proj)$", r"\1.weight", name))
    bare = name.replace("language_model.", "").replace("text_model.", "")
    return [name, bare, f"model.{bare}", f"transformer.{bare}", bare.partition(".")[2]]


def _stored_names(file: GgufFile, names: list[str]) -> dict[str, str]:
    """By the gguf package's table. For an architecture that is newer than the package, by all its tables together."""
    layers = 1 + max((int(part) for name in names for part in name.split(".") if part.isdigit()), default=0)
    known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture in known:
        table = gguf.get_tensor_name_map(known[file.architecture], layers)
        found = {
            name: [table.get_name(spelling, try_suffixes=(".weight", ".bias")) for spelling in _spellings(name)]
            for name in names
        }
        return {name: next(filter(None, stored)) for name, stored in found.items() if any(stored)}
    meanings = defaultdict(set)
    for kind, patterns in (*gguf.TensorNameMap.mappings_cfg.items(), *gguf.TensorNameMap.block_mappings_cfg.items()):
        for pattern, layer in ((pattern, layer) for pattern in patterns for layer in range(layers)):
            meanings[pattern.format(bid=layer)].add(gguf.TENSOR_NAMES.get(kind, "").format(bid=layer))
    options = {}
    for name in names:
        split = (spelling.rpartition(".") for spelling in _spellings(name))
        options[name] = {
            f"{stored}.{leaf}" for module, _, leaf in split for stored in meanings[module]
        } & file.tensors.keys()
    claims = Counter(stored for own in options.values() for stored in own)
    return {name: stored for name, own in options.items() for stored in own if len(own) == claims[stored] == 1}


def _regroup(values: Array, groups: tuple[int, int, int]) -> Array:
    """Splits the rows into three axes, and swaps the last two."""
    if len(values) != np.prod(groups):
        return values
    return values.reshape(*groups, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _falcon_h1_factors(section: Section, role: str, rows: int) -> Array:
    factors = np.full((rows, 1), 1.0)
    for key in _FALCON_H1_FACTORS[role]:
        name, _, at = key.partition(":")
        factors *= section.get(name)[int(at)] if at else section.get(name)
    if role == "ssm_in":
        inner, states = section.get("mamba_d_ssm"), section.get("mamba_n_groups") * section.get("mamba_d_state")
        parts = np.searchsorted(np.cumsum([inner, inner, states, states]), np.arange(rows), side="right")
        factors *= np.array(section.get("ssm_multipliers"))[parts, None]
    return factors


def _in_known_layout(
    file: GgufFile, source: Source, section: Section, stored_as: str, name: str, index: Index
) -> Decoded:
    decoded, role = file.decode(stored_as, index), stored_as.rpartition(".")[0].rpartition(".")[2]
    values, heads = decoded.values, section.get(*HEADS) or 1
    if file.architecture in _INTERLEAVED and role in ("attn_q", "attn_k"):
        heads = heads if role == "attn_q" else section.get(*KEY_VALUE_HEADS) or heads
        return replace(decoded, values=_regroup(values, (heads, len(values) // heads // 2, 2)))
    if file.architecture in _QKV_BY_HEAD and role == "attn_qkv" and len(values) % (3 * heads) == 0:
        return replace(
            decoded, values=values.reshape(3, heads, -1, *values.shape[1:]).swapaxes(0, 1).reshape(values.shape)
        )
    if file.architecture == "falcon-h1" and role in _FALCON_H1_FACTORS and stored_as.endswith(".weight"):
        return replace(decoded, values=values / _falcon_h1_factors(section, role, len(values)))
    is_gemmas_projector = file.is_projector and name.endswith("soft_emb_norm.weight")
    if is_gemmas_projector or (file.architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight")):
        return replace(PLUS_ONE.undone(decoded), rounding=Float("f32", PLUS_ONE.offset))
    return decoded.transposed() if source.is_input_major(name) else decoded


def _in_settings(file: GgufFile, source: Source) -> list[FileTensor]:
    """xIELU's parameters are one number in each layer, and are kept as settings."""

    def scalar(value: float, _: Index) -> Decoded:
        return Decoded(np.array([value], np.float32), "a setting", Float("f32"))

    found = []
    for key, values in file.settings("xielu").items():
        for layer, value in enumerate(np.atleast_1d(values)):
            name = source.find(f"layers.{layer}.mlp.act_fn.{key}")
            found.append(FileTensor(f"xielu.{layer}.{key}", (1,), partial(scalar, value), [name] if name else []))
    return found


def _tensors(file: GgufFile, source: Source, section: Section, listing: Listing) -> tuple[list[FileTensor], set[str]]:
    """Also the checkpoint's tensors that this architecture has a name for."""
    own = [name for name in source.tensors if file.is_projector == bool(TOWER.match(name)) and name not in listing]
    experts = {name: _EXPERT.fullmatch(name) for name in own}
    stacks = {name: expert[1] + expert[3] if expert else name for name, expert in experts.items()}
    stored_names = _stored_names(file, list(dict.fromkeys(stacks.values())))
    names: dict[str, list[str]] = defaultdict(list)
    for name in sorted(own, key=lambda name: int(expert[2]) if (expert := experts[name]) else 0):
        if (stored_as := stored_names.get(stacks[name])) and (experts[name] or not names[stored_as]):
            names[stored_as].append(name)
    uses = [(stored_as, names[stored_as]) for stored_as in file.tensors]
    if "output.weight" in file.tensors and not names["output.weight"] and source.tied_to():
        names["output.weight"].append(HEAD)
    elif "output.weight" not in file.tensors and "token_embd.weight" in file.tensors and names["output.weight"]:
        # llama.cpp then multiplies by the embedding.
        uses.append(("token_embd.weight", names["output.weight"]))

    tensors = []
    for stored_as, stands_for in uses:
        kind, shape = file.tensors[stored_as].tensor_type.name, file.shape(stored_as)
        if stored_as in ROPE_TENSORS or file.is_scale(stored_as):
            continue
        if stored_as.endswith(".input_scale") and not stands_for:
            listing.leave_to_a_run("the scales of activations")
        elif kind in GRIDS or kind in _FLOATS:
            decode: Callable[[Index], Decoded] = partial(
                _in_known_layout, file, source, section, stored_as, "".join(stands_for[:1])
            )
            shape = shape[::-1] if source.is_input_major("".join(stands_for[:1])) else shape
            tensors.append(
                FileTensor(stored_as, shape, decode, stands_for, _INPUTS.get(kind, "q8_k") if len(shape) > 1 else None)
            )
        else:
            listing.add_unread(stored_as, f"it is {kind}, whose error parity does not know. Use another type")
    return tensors, {name for name in own if stacks[name] in stored_names and not _UNUSED_HEAD.fullmatch(name)}


def _read_tensors(file: GgufFile, source: Source, section: Section, listing: Listing) -> None:
    tensors, named = _tensors(file, source, section, listing)
    is_known = file.architecture in KNOWN_LAYOUTS or file.is_projector
    holders = listing.add_tensors(tensors + _in_settings(file, source), is_known=is_known)
    if not is_known:
        listing.notes.append(
            f"the layout of `{file.architecture}` is new to parity, so only a run can show that it is llama.cpp's"
        )
    # A layer needs all its tensors, whether or not the gguf package knows their names.
    stacks = {role_of(name).partition("*")[0] for name in holders if "*" in role_of(name)}
    listing.require(
        lambda name: (name in named or role_of(name).partition("*")[0] in stacks) and not source.is_draft(name)
    )


def _read_settings(file: GgufFile, source: Source, section: Section, listing: Listing) -> None:
    if not file.is_projector:
        values = file.settings(file.architecture)
        settings = Settings(file.architecture, file.architecture, values, section, source)
        settings.compare(listing)
        settings.compare_rope_tensors(
            {name: file.tensors[name].data for name in ROPE_TENSORS if name in file.tensors}, listing
        )
        return
    shared = {key: value for key, value in file.settings("clip").items() if key.startswith("use_")}
    for tower in (tower for tower in ("vision", "audio") if file.get(f"clip.has_{tower}_encoder")):
        values = shared | file.settings(f"clip.{tower}")
        Settings("clip", f"clip.{tower}", values, Section(source, f"{tower}_config"), source).compare(listing)


def read_gguf(paths: list[Path], source: Source, listing: Listing) -> None:
    """`paths` are a model's file, a projector's, or both."""
    section = Section(source)
    for file in map(GgufFile, paths):
        _read_tensors(file, source, section, listing)
        _read_settings(file, source, section, listing)
        if not file.is_projector:
            listing.facts["chat_template"] = file.get("tokenizer.chat_template")
            for token in ("bos", "eos"):
                at = file.get(f"tokenizer.ggml.{token}_token_id")
                listing.facts[f"{token}_token"] = "" if at is None else file.get("tokenizer.ggml.tokens", at)
