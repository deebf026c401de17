"""A twin's `config.json`: the published one with other sizes, in whichever form that was written."""

import copy
import json
from collections.abc import Iterator
from typing import Any

import transformers
from parity_child import InputError

from .sizes import Settings, smaller

_QUANTISED = ("quantization_config", "quantization", "compression_config")
# Tables that refine the section that holds them, and are no model of their own.
_REFINING = ("attn_config", "ffn_config", "linear_attn_config")
_BY_LAYER = "per_layer_config"


def load(written: Settings) -> Any:
    model_type = written.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model type {model_type!r}, so there is no reference "
            "for a twin. Upgrade transformers, or choose another model."
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(written)))


def as_read(config: Any) -> Settings:
    """Every setting, with those that the file leaves to their defaults."""
    return json.loads(config.to_json_string(use_diff=False))


def _is_model(key: str, value: Any) -> bool:
    return isinstance(value, dict) and key.endswith("_config") and key not in (*_REFINING, _BY_LAYER)


def _all_smaller(settings: Settings, width: int) -> Settings:
    result = smaller(copy.deepcopy(settings), width)
    for key, value in settings.items():
        if _is_model(key, value):
            result[key] = _all_smaller(value, width)
        elif key in _REFINING and value:
            result[key] = smaller(copy.deepcopy(value), width, settings)
        elif key == _BY_LAYER and value:
            result[key] = {layer: smaller(copy.deepcopy(own), width, settings) for layer, own in value.items()}
    return result


def _merged(written: Settings, read: Settings) -> Settings:
    sections = {key: _merged(value, read.get(key) or {}) for key, value in written.items() if _is_model(key, value)}
    return read | {key: value for key, value in written.items() if value is not None} | sections


def _rewritten(written: Settings, wanted: Settings) -> Settings:
    """The keys of `written`, with their new values."""
    return {
        key: _rewritten(value, wanted[key]) if _is_model(key, value) else value if value is None else wanted[key]
        for key, value in written.items()
    }


def _add_defaults(written: Settings, before: Settings, after: Settings, wanted: Settings) -> None:
    """States each size that the file left to a default, unless that default has followed the other sizes."""
    for key, value in before.items():
        if _is_model(key, value):
            # In a flat file, the decoder's settings lie at the root.
            is_flat = key == "text_config" and key not in written and "hidden_size" in written
            inner = written if is_flat else written.get(key) or {}
            _add_defaults(inner, value, after[key], wanted[key])
            if inner and not is_flat:
                written[key] = inner
        elif written.get(key) is None and after.get(key) == value != wanted[key]:
            written[key] = wanted[key]


def _without_quantisation(written: Settings) -> Settings:
    kept = {key: value for key, value in written.items() if key not in _QUANTISED}
    return {key: _without_quantisation(value) if _is_model(key, value) else value for key, value in kept.items()}


def shrink(published: Settings, width: int) -> Settings:
    written = _without_quantisation(published)
    before = as_read(load(written))
    wanted = _all_smaller(_merged(written, before), width)
    if "text_config" in before and "text_config" not in written:
        flat = {key: written[key] for key in written if not _is_model(key, written[key])}
        wanted |= {
            key: value for key, value in _all_smaller(before["text_config"] | flat, width).items() if key in flat
        }
    twin = _rewritten(written, wanted)
    try:
        after = as_read(load(twin))
    except Exception:
        # The new sizes do not fit the defaults, so none is left to its default.
        after = before
    _add_defaults(twin, before, after, wanted)
    return twin


def differences(old: Settings, new: Settings, prefix: str = "") -> Iterator[str]:
    """A phrase for each changed key."""

    def shown(value: Any) -> str:
        text = json.dumps(value)
        return text if len(text) < 40 else f"{len(value)} values"

    for key in old | new:
        if key not in new:
            yield f"{prefix}{key}: left out"
        elif isinstance(new[key], dict):
            yield from differences(old.get(key) or {}, new[key], f"{prefix}{key}.")
        elif old.get(key) != new[key]:
            yield f"{prefix}{key}: {shown(old[key]) if key in old else 'its default'} -> {shown(new[key])}"
