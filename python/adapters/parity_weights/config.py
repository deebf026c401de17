"""A model's config as transformers reads it: with its class's defaults, and under today's names."""

import copy
import logging
import sys
from typing import Any

Config = dict[str, Any]


def _with_aliases(config: Any) -> Config:
    settings = config.to_dict()
    aliases = {alias: settings[key] for alias, key in config.attribute_map.items() if key in settings}
    sections = {
        key: _with_aliases(section)
        for key in config.sub_configs
        if hasattr(section := getattr(config, key, None), "to_dict")
    }
    return aliases | settings | sections


def as_transformers_reads(written: Config) -> Config:
    """A config that transformers has no class for stays as it is written."""
    # Config classes work without torch, which takes seconds to import.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    logging.disable(logging.WARNING)
    import transformers

    settings = {key: value for key, value in copy.deepcopy(written).items() if key not in ("dtype", "torch_dtype")}
    try:
        return _with_aliases(transformers.CONFIG_MAPPING[written["model_type"]].from_dict(settings))
    except Exception:
        # Each class refuses a config in a way of its own.
        return written


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
