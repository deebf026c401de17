"""What a file holds, as the parent reads it: a JSON list, and one .npy file for each tensor."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from parity_child import InputError

from .config import is_number
from .formats import FileTensor
from .pairing import Pairing, role_of
from .source import TOWER, Source

UNPAIRED = "neither its name nor its values match one of the checkpoint's tensors"
NAMED_IN_A_NOTE = 8


def _as_text(value: Any) -> str:
    """A number is given as Python writes it, since JSON has no NaN."""
    return repr(float(value)) if is_number(value) else json.dumps(value, sort_keys=True)


def _gap(value: Any, expected: Any) -> float:
    """From 0 to 1."""
    if value != expected and is_number(value) and is_number(expected) and math.isfinite(value - expected):
        return abs(value - expected) / (abs(value) + abs(expected))
    return float(value != expected)


class Listing:
    def __init__(self, folder: Path, source: Source) -> None:
        self._folder, self._source = folder, source
        self._weights: dict[str, dict[str, Any]] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        self._unread: dict[tuple[str, bool], str] = {}
        self._misfits: list[str] = []
        self._missing: list[str] = []
        # The checkpoint's tensors that the runtime needs no copy of.
        self.needless: set[str] = set()
        self._left_to_a_run: list[str] = []
        self.notes: list[str] = []
        # For the adapter that runs the file, so that it need not be parsed twice.
        self.facts: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def add_tensors(self, tensors: list[FileTensor], *, is_known: bool) -> dict[str, list[FileTensor]]:
        """Pairs them, and gives those that hold each of the checkpoint's."""
        claims: dict[str, str] = {}
        for name, stored_as in ((name, tensor.stored_as) for tensor in tensors for name in tensor.names):
            if claims.setdefault(name, stored_as) != stored_as:
                raise InputError(f"`{claims[name]}` and `{stored_as}` both stand for `{name}`. Keep one.")
        pairing, holders = Pairing(tensors, self._source, is_known=is_known), {}
        changes: dict[str, list[str]] = {}
        for name, parts in pairing.originals.items():
            pairs = [pairing.pairs[part] for part in parts if part in pairing.pairs]
            if len(pairs) == len(parts):
                holders[name] = list(
                    dict.fromkeys(held.tensor for pair in pairs for held in pair.used() if held.tensor)
                )
                self._add(name, pairing, holders[name])
                changes |= {role_of(name): pair.changes for pair in pairs if pair.changes}
            elif pairs or pairing.cut_short.keys() & parts:
                self._missing.append(name)
        self._describe(changes)
        for stored_as in pairing.unread():
            self.add_unread(stored_as, UNPAIRED)
        return holders

    def _add(self, name: str, pairing: Pairing, holders: list[FileTensor]) -> None:
        decoded, own = pairing.decode(name), self._source.original(name)
        values, stored_as = decoded.values, " and ".join(dict.fromkeys(holder.stored_as for holder in holders))
        original = name if name in self._source.tensors else self._source.tied_to()
        if name in self._weights:
            # Several parts of an export may each hold it.
            if np.array_equal(np.load(self._weights[name]["file"], mmap_mode="r"), values.astype(np.float32)):
                return
            name = f"{name} (copy {sum(other.startswith(name) for other in self._weights) + 1})"
        if values.size != own.raw.size:
            self._misfits.append(f"`{stored_as}` is {list(values.shape)} for {list(own.shape)}")
        path = self._folder / f"weight-{len(self._weights)}.npy"
        np.save(path, np.asarray(values, dtype=np.float16 if values.dtype == np.float16 else np.float32, order="C"))
        masks = {rounding: path.with_suffix(f".{at}.npy") for at, rounding in enumerate(decoded.others)}
        for rounding, mask in masks.items():
            np.save(mask, np.ascontiguousarray(decoded.others[rounding], np.uint8))
        self._weights[name] = {
            "name": name,
            "tied_to": None if name == original else original,
            "stored_as": stored_as,
            "format": decoded.format,
            "rounding": asdict(decoded.rounding),
            "other_roundings": [(asdict(rounding), str(mask)) for rounding, mask in masks.items()],
            "row_gains": [] if decoded.gains is None else decoded.gains.tolist(),
            "is_same_vector": values.ndim < 2 and np.array_equal(values, own.values()),
            "is_matrix": values.ndim > 1,
            "inputs": holders[0].inputs,
            "file": str(path),
        }

    def _describe(self, changes: dict[str, list[str]]) -> None:
        if changes:
            self._left_to_a_run += [f"the layout of {role}" for role in changes]
            found = [f"{role} ({', '.join(words)})" for role, words in changes.items()]
            more = f", and {len(found) - NAMED_IN_A_NOTE} more" if len(found) > NAMED_IN_A_NOTE else ""
            self.notes.append(
                "these were paired by value, so only a run can show that the runtime expects them as they lie: "
                f"{'; '.join(found[:NAMED_IN_A_NOTE])}{more}"
            )

    def leave_to_a_run(self, what: str) -> None:
        self._left_to_a_run.append(what)

    def is_missing(self, name: str) -> bool:
        return name in self._missing

    def lacks_all_like(self, name: str) -> bool:
        """Whether it belongs to a tower, of which the file has nothing."""
        tower = TOWER.match(name)
        return bool(tower) and not any(other.startswith(tower[0]) for other in self._weights if tower)

    def require(self, is_due: Callable[[str], bool]) -> None:
        """Says which of the checkpoint's tensors the file should hold."""
        lacking = (name for name in self._source.tensors if name not in self and is_due(name))
        self._missing += [name for name in lacking if not self._source.is_past_the_features(name)]

    def add_unread(self, name: str, reason: str, *, is_setting: bool = False) -> None:
        self._unread.setdefault((name, is_setting), reason)

    def add_setting(self, key: str, stored_as: str, value: Any, expected: Any, dtype: str = "f32") -> None:
        """A file may have several copies of one setting. The one furthest from the config's stands for all."""
        gap = _gap(value, expected)
        if key not in self._settings or gap > self._settings[key]["gap"]:
            texts = {"value": _as_text(value), "expected": _as_text(expected)}
            self._settings[key] = {"key": key, "stored_as": stored_as, "dtype": dtype, "gap": gap, **texts}

    def _lacking(self) -> list[str]:
        """A converter may leave out a bias that is all zeros."""
        tensors = self._source.tensors
        self.needless.update(
            name for name in tensors if name not in self and "bias" in name and not tensors[name].raw.any()
        )
        return [name for name in dict.fromkeys(self._missing) if name not in self and name not in self.needless]

    def write(self) -> None:
        remedy = "Name the model that it was converted from with --model."
        unread_tensors = [name for name, is_setting in self._unread if not is_setting]
        if not self._weights:
            example = f", such as `{unread_tensors[0]}`," if unread_tensors else ""
            why = f" ({self._unread[unread_tensors[0], False]})" if unread_tensors else ""
            raise InputError(f"none of its tensors{example} matches one of the checkpoint's{why}. {remedy}")
        if 2 * len(self._misfits) > len(self._weights):
            raise InputError(f"most of its tensors have another size than the model's: {self._misfits[0]}. {remedy}")
        lacking = self._lacking()
        for name in lacking if unread_tensors else []:
            self.add_unread(name, f"it may lie in a tensor that is unread, such as {unread_tensors[0]}")
        judged = {(name, False) for name in self._weights} | {(key, True) for key in self._settings}
        unread = [
            {
                "name": f"{name} (in the file)" if (name, is_setting) in judged else name,
                "is_setting": is_setting,
                "reason": reason,
            }
            for (name, is_setting), reason in self._unread.items()
        ]
        accounted = {*self._weights, *lacking, *self.needless}
        listing = {
            "weights": list(self._weights.values()),
            "settings": list(self._settings.values()),
            "missing": [] if unread_tensors else lacking,
            "absent": [name for name in self._source.tensors if name not in accounted],
            "unread": unread,
            "left_to_a_run": list(dict.fromkeys(self._left_to_a_run)),
            "notes": self.notes,
            "facts": self.facts,
        }
        (self._folder / "listing.json").write_text(json.dumps(listing), encoding="utf-8")
