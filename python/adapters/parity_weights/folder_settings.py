"""Compares a converted folder's config.json with the checkpoint's, key by key."""

import json
import re
from collections.abc import Iterator
from typing import Any

from parity_child.job import HEAD

from .config import Config, as_transformers_reads
from .listing import Listing
from .source import Source

# These say how the model is stored, trained or called, and nothing of what it computes.
_INERT = re.compile(
    r"_.*|(torch_)?dtype|.*_version|(quantization|compression)(_config)?|architectures|auto_map|use_cache|return_dict"
    r"|output_\w+s|.*(dropout|pdrop).*|initializer_.*|id2label|label2id|eos_token_id|gradient_checkpointing|unsloth_.*"
)
_ABSENT = "absent"


def _flat(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and not _INERT.fullmatch(key):
            yield from _flat(value, f"{prefix}{key}.")
        # transformers keeps RoPE's older `type` beside the `rope_type` that it makes of it.
        elif not _INERT.fullmatch(key) and value is not None and (key, value) != ("type", config.get("rope_type")):
            yield prefix + key, value


def read_folder_settings(text: str, source: Source, listing: Listing) -> None:
    written, original = json.loads(text), source.config
    # A tower that the folder has no config for is not in it.
    written |= {
        key: section
        for key, section in original.items()
        if key in ("vision_config", "audio_config") and key not in written
    }
    if HEAD in listing and not written.get("tie_word_embeddings"):
        written["tie_word_embeddings"] = original.get("tie_word_embeddings")
    sides = [dict(_flat(config)) for config in (written, original)]
    if json.dumps(sides[0], sort_keys=True) != json.dumps(sides[1], sort_keys=True):
        # A key may be left to its default, or have an older name.
        present = (
            {key: value for key, value in config.items() if (key, value) != ("tie_word_embeddings", None)}
            for config in (written, original)
        )
        sides = [dict(_flat(as_transformers_reads(config))) for config in present]
    own, expected = sides
    known = _known_keys(original) if own.keys() != expected.keys() else set()
    for key in expected | own:
        if (key in own and key in expected) or known.intersection(key.split(".")[-2:]):
            listing.add_setting(key, f"the folder's {key}", own.get(key, _ABSENT), expected.get(key, _ABSENT))
        else:
            side = "folder's" if key in own else "checkpoint's"
            reason = f"only the {side} config.json has it, and transformers has no default for it"
            listing.add_unread(key, reason, is_setting=True)


def _known_keys(config: Config) -> set[str]:
    """Those of the config's class, whose absence means that they are off."""
    defaults = as_transformers_reads({"model_type": config.get("model_type")})
    sections = [
        defaults,
        *(section for key, section in defaults.items() if key.endswith("_config") and isinstance(section, dict)),
    ]
    return {key for section in sections for key in section if not key.endswith("_config")}
