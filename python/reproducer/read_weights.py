"""Reads the weights that weights.json names from their checkpoint, as the failing stage takes them.

    python read_weights.py OUT [CHECKPOINT]

CHECKPOINT is a folder, by default the one in checkpoint.txt. The folder OUT gets weights.safetensors or,
for run.sh, a raw array for each weight. It needs torch and safetensors, and transformers for the weights
that it renames or fuses as it loads them.
"""

import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

HERE = Path(__file__).parent


def candidates(checkpoint: Path, names: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """As they are stored, and then, for a caller that reads on, as transformers loads them."""
    for path in sorted(checkpoint.glob("[!.]*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in set(names).intersection(file.keys()))
    import transformers

    config = json.loads((checkpoint / "config.json").read_bytes())
    model_class = getattr(transformers, (config.get("architectures") or ["AutoModel"])[0], transformers.AutoModel)
    loaded = model_class.from_pretrained(checkpoint, dtype=torch.float32, trust_remote_code=False).state_dict()
    yield from ((name, loaded[name]) for name in names if name in loaded)


def as_taken(weight: torch.Tensor, entry: dict[str, Any]) -> torch.Tensor:
    """A program takes a matrix in tiles: [tiles down, tiles across, rows, columns], filled up with zeros."""
    weight, shape = weight.to(getattr(torch, entry["dtype"])), entry["shape"]
    if entry["file"] and len(shape) == 4 and list(weight.shape) != shape:
        down, across, rows, columns = shape
        matrix = torch.nn.functional.pad(weight.flatten(1), (0, 0, 0, down * rows - len(weight)))
        weight = matrix.reshape(down, rows, -1, columns).transpose(1, 2)[:, :across]
    return weight.contiguous()


def raw(weight: torch.Tensor) -> bytes:
    return weight.flatten().view(torch.uint8).numpy().tobytes()


def read(checkpoint: Path, entries: dict[str, Any]) -> dict[str, torch.Tensor]:
    found = {}
    for name, stored in candidates(checkpoint, list(entries)):
        weight = as_taken(stored, entries[name])
        if hashlib.sha256(raw(weight)).hexdigest() == entries[name]["sha256"]:
            found[name] = weight.clone()
        if len(found) == len(entries):
            return found
    sys.exit(
        f"{min(entries.keys() - found.keys())} in {checkpoint} is not the weight that was judged. Name the same "
        "checkpoint or, if the run had weights of its own, repeat it with --reproducer-weights."
    )


def main(out: str, checkpoint: str | None = None) -> None:
    folder = Path(checkpoint or (HERE / "checkpoint.txt").read_text(encoding="utf-8").removesuffix("\n"))
    if not (folder / "config.json").exists():
        sys.exit(f"There is no checkpoint in {folder}. Give its folder as the last argument.")
    entries = {entry["name"]: entry for entry in json.loads((HERE / "weights.json").read_bytes())["weights"]}
    weights = read(folder, entries)
    Path(out).mkdir(parents=True, exist_ok=True)
    if all(entry["file"] for entry in entries.values()):
        for name, weight in weights.items():
            Path(out, entries[name]["file"]).write_bytes(raw(weight))
    else:
        save_file(weights, Path(out, "weights.safetensors"))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
