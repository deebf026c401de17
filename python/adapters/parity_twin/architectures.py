"""A config for a model type, written as a published checkpoint's would be, where no checkpoint is named."""

from typing import Any, NamedTuple

import transformers
from parity_child import InputError
from transformers.models.auto import modeling_auto

from .config import as_read, load
from .published import PUBLISHED
from .sizes import Settings
from .tokenizer import IDS, VOCABULARY

# Every pattern of layers in transformers' defaults has come round by then.
DEPTH = 6
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "depth")
# They stand for a type that has a name of its own.
_OTHER_NAMES = ("gpt-sw3",)
# Their tower is timm's, and has no smaller size. Their decoder has a type of its own.
_FIXED_TOWERS = ("gemma3n",)
_ROPE_AT_THE_ROOT = ("rope_theta", "partial_rotary_factor")


class Architecture(NamedTuple):
    model_class: str
    # `decoder`, `encoder`, `pair` for an encoder with a decoder, or `multimodal`.
    kind: str


def architectures() -> dict[str, Architecture]:
    """Each type that reads text. An encoder is its body, with no head."""
    auto = modeling_auto
    causal, seeing = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    by_kind = {
        "multimodal": seeing,
        "decoder": {name: seeing.get(name, causal[name]) for name in causal if name not in _FIXED_TOWERS},
        "encoder": {name: auto.MODEL_MAPPING_NAMES.get(name) for name in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES},
        "pair": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    return {
        name: Architecture(model_class, kind)
        for kind, classes in by_kind.items()
        for name, model_class in classes.items()
        if isinstance(model_class, str) and name not in _OTHER_NAMES
    }


def _small_and_shallow(defaults: Settings, published: Settings) -> Settings:
    """What to give the config's class, which then works out its lists for that depth."""
    given: Settings = {key: DEPTH for key in _DEPTHS if isinstance(defaults.get(key), int)}
    given |= {key: VOCABULARY for key in ("vocab_size", "vocab_size_per_layer_input") if key in defaults}
    for key, value in defaults.items():
        if isinstance(value, dict) and value.get("model_type"):
            inner = PUBLISHED.get(value["model_type"], {}) | published.get(key, {})
            given[key] = {"model_type": value["model_type"]} | _small_and_shallow(value, inner)
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            given[key] = IDS.get(key, VOCABULARY - 1 - len(given))
    return given | {key: value for key, value in published.items() if not isinstance(given.get(key), dict)}


def _as_published(written: Settings, config: Any) -> None:
    """Nearly every published checkpoint has transformers 4's keys, and runtimes read those."""
    # A class rewrites some keys, and drops those that it has turned into others.
    published = PUBLISHED.get(written.get("model_type", ""), {})
    written |= {key: value for key, value in published.items() if key not in config.sub_configs}
    if "global_head_dim" in published:
        del written["per_layer_config"]
    written |= {alias: written[key] for alias, key in config.attribute_map.items() if key in written}
    rope = written.get("rope_parameters") or {}
    if "rope_theta" in rope:
        written |= {key: rope[key] for key in _ROPE_AT_THE_ROOT if key in rope}
        scaling = {key: value for key, value in rope.items() if key not in _ROPE_AT_THE_ROOT}
        written["rope_scaling"] = (
            None if scaling["rope_type"] == "default" else scaling | {"type": scaling["rope_type"]}
        )
    for key in config.sub_configs:
        if written.get(key):
            _as_published(written[key], getattr(config, key))


def config_of(model_type: str) -> Settings:
    known = architectures()
    if model_type not in known:
        raise InputError(
            f"transformers {transformers.__version__} has no text model of type `{model_type}`. "
            "Give a config.json's `model_type`, or name a checkpoint with --model."
        )
    given = _small_and_shallow(as_read(load({"model_type": model_type})), PUBLISHED.get(model_type, {}))
    config = load({"model_type": model_type} | given)
    written = as_read(config) | {"architectures": [known[model_type].model_class], "dtype": "bfloat16"}
    _as_published(written, config)
    return written | {"torch_dtype": written["dtype"]}
