"""What a file holds, as the parent reads it: a JSON list, and one .npy file for each tensor."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from parity_child import InputError

from .formats import Array, Rounding
from .settings import path_of, value_at
from .source import Source


@dataclass
class Weight:
    # In the checkpoint.
    name: str
    stored_as: str
    format: str
    rounding: Rounding
    # What the runtime rounds the activations to, before it multiplies them by this weight.
    inputs: str | None = None
    # The checkpoint's tensor, where that has another name.
    tied_to: str | None = None


class Listing:
    def __init__(self, folder: Path, source: Source) -> None:
        self._folder = folder
        self._source = source
        self._weights: dict[str, dict[str, Any]] = {}
        self._unmatched: list[dict[str, str]] = []
        self._settings: list[dict[str, Any]] = []
        self._unstated: list[str] = []
        self._misfits: list[str] = []
        # The checkpoint's tensors that the file should hold and does not.
        self.missing: list[str] = []
        # The file's tensors that stand for none of the checkpoint's.
        self.extra: list[str] = []
        self.notes: list[str] = []
        # For the adapter that runs the file, so that it need not be parsed twice.
        self.facts: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def _save(self, values: Array) -> str:
        path = self._folder / f"weight-{len(self._weights) + len(self._unmatched)}.npy"
        np.save(path, np.asarray(values, dtype=np.float16 if values.dtype == np.float16 else np.float32, order="C"))
        return str(path)

    def add(self, weight: Weight, values: Array) -> None:
        if weight.name in self._weights:
            other = self._weights[weight.name]["stored_as"]
            raise InputError(f"`{other}` and `{weight.stored_as}` both stand for `{weight.name}`. Keep one.")
        own = self._source.tensors[weight.tied_to or weight.name]
        if values.size != own.raw.size:
            self._misfits.append(f"`{weight.stored_as}` is {list(values.shape)} for {list(own.shape)}")
        self._weights[weight.name] = {**asdict(weight), "file": self._save(values)}

    def add_unmatched(self, name: str, values: Array) -> None:
        """A tensor that the model may know by this name, though the checkpoint does not."""
        self._unmatched.append({"name": name, "file": self._save(values)})
        self.extra.append(name)

    def add_setting(self, setting: str, stored_as: str, value: float, *, is_vision: bool = False) -> None:
        path = path_of(self._source.config, setting, is_vision=is_vision)
        if path is None and setting != "attention_scale":
            self._unstated.append(stored_as)
            return
        key = ("vision_config." if is_vision else "") + (path[-1] if path else setting)
        if all(other["key"] != key for other in self._settings):
            # As text, since JSON has no NaN.
            self._settings.append({"key": key, "path": path, "stored_as": stored_as, "value": repr(float(value))})

    def add_settings(self, setting: str, copies: list[tuple[str, float]]) -> None:
        """A graph has a copy of a setting in each layer. The one furthest from the config's stands for all."""
        stated = value_at(self._source.config, path_of(self._source.config, setting, is_vision=False) or [""]) or 0
        if copies:
            self.add_setting(setting, *max(copies, key=lambda copy: (math.isnan(copy[1]), abs(copy[1] - stated))))

    def write(self) -> None:
        remedy = "Name the model that it was converted from with --model."
        if not self._weights and not self._unmatched:
            example = f", such as `{self.extra[0]}`," if self.extra else ""
            raise InputError(f"none of its tensors{example} matches one of the checkpoint's. {remedy}")
        if 2 * len(self._misfits) > len(self._weights):
            raise InputError(f"most of its tensors have another size than the model's: {self._misfits[0]}. {remedy}")
        if self._unstated:
            self.notes.append(f"config.json has nothing to compare with {', '.join(self._unstated)}")
        tensors = self._source.tensors
        listing = {
            "weights": list(self._weights.values()),
            "unmatched": self._unmatched,
            "settings": self._settings,
            # A converter may leave out a bias that is all zeros.
            "missing": [name for name in self.missing if tensors[name].raw.any()],
            "absent": [name for name in tensors if name not in self._weights and name not in self.missing],
            "extra": self.extra,
            "notes": self.notes,
            "facts": self.facts,
        }
        (self._folder / "listing.json").write_text(json.dumps(listing), encoding="utf-8")
