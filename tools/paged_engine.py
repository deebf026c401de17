"""A small serving engine for Llama checkpoints, with a paged cache and flat batches. It shares no code with the oracle.

The caller is its scheduler. Tests plant faults in it by changing its pages and tables between steps.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from parity import Recorder


@dataclass
class Sequence:
    pages: list[int] = field(default_factory=list)
    length: int = 0
    # Attention reads this many slots more than it should.
    overread: int = 0


class PagedEngine:
    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32, page: int = 4, pages: int = 128) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.weights = {name: tensor.to(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
        self.layers, self.epsilon, self.page = config["num_hidden_layers"], config["rms_norm_eps"], page
        self.width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        theta = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
        self._frequencies = theta ** -(torch.arange(0, self.width, 2) / self.width)
        self.cache = torch.zeros(self.layers, 2, pages * page, config["num_key_value_heads"], self.width, dtype=dtype)
        self.free = list(range(pages))
        self.sequences: dict[int, Sequence] = {}
        self.recorder, self._steps = Recorder(), 0
        self.records_cache = False

    def share(self, request: int, donor: int, length: int) -> None:
        """A prefix-cache hit, of whole pages."""
        self.sequences[request] = Sequence(self.sequences[donor].pages[: length // self.page], length)

    def release(self, request: int) -> None:
        self.free[:0] = self.sequences.pop(request).pages

    def _slots(self, sequence: Sequence, end: int) -> Tensor:
        while len(sequence.pages) * self.page < end:
            sequence.pages.append(self.free.pop(0))
        positions = torch.arange(end)
        return torch.tensor(sequence.pages)[positions // self.page] * self.page + positions % self.page

    def norm(self, hidden: Tensor, name: str) -> Tensor:
        normed = functional.rms_norm(hidden.float(), hidden.shape[-1:], eps=self.epsilon)
        return normed.to(hidden.dtype) * self.weights[f"{name}.weight"]

    def linear(self, hidden: Tensor, name: str) -> Tensor:
        return functional.linear(hidden.float(), self.weights[f"{name}.weight"].float()).to(hidden.dtype)

    def _turned(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self._frequencies
        turned = torch.complex(*heads.float().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1).to(heads.dtype)

    def attention(self, layer: int, hidden: Tensor, positions: Tensor, work: list[tuple[slice, Sequence]]) -> Tensor:
        name = f"model.layers.{layer}.self_attn"
        query, key, value = (self.linear(hidden, f"{name}.{one}_proj").unflatten(1, (-1, self.width)) for one in "qkv")
        query, new = self._turned(query, positions), torch.stack([self._turned(key, positions), value])
        output = torch.full_like(query, torch.nan)
        for rows, sequence in work:
            self.cache[layer][:, self._slots(sequence, sequence.length)[rows.start - rows.stop :]] = new[:, rows]
        for rows, sequence in work:
            seen = sequence.length + sequence.overread
            keys, values = self.cache[layer][:, self._slots(sequence, seen)].transpose(1, 2).float()
            mask = torch.arange(seen) <= torch.arange(seen + rows.start - rows.stop, seen)[:, None]
            heads = query[rows].transpose(0, 1).float()
            output[rows] = functional.scaled_dot_product_attention(
                heads, keys, values, mask, enable_gqa=True
            ).transpose(0, 1)
        for kind, tensor in zip(("key", "value"), new, strict=True) if self.records_cache else ():
            self.recorder.record(f"kv.{layer}.{kind}", tensor)
        return self.linear(output.flatten(1), f"{name}.o_proj")

    def mlp(self, layer: int, hidden: Tensor) -> Tensor:
        gate, up = (self.linear(hidden, f"model.layers.{layer}.mlp.{one}_proj") for one in ("gate", "up"))
        return self.linear(functional.silu(gate) * up, f"model.layers.{layer}.mlp.down_proj")

    def step(self, new: dict[int, list[int]], padding: int = 0, logits: dict[int, int] | None = None) -> Tensor:
        """`logits` has how many of each request's last rows get any, by default one."""
        if self._steps:
            self.recorder.next_step()
        self._steps += 1
        rows: list[tuple[int, int, int]] = []
        work, kept = [], list[int]()
        for request, ids in new.items():
            sequence = self.sequences.setdefault(request, Sequence())
            work.append((slice(len(rows), len(rows) + len(ids)), sequence))
            rows += [(request, token, sequence.length + at) for at, token in enumerate(ids)]
            kept += range(len(rows) - (logits or {}).get(request, 1), len(rows))
            sequence.length += len(ids)
        record, columns = self.recorder.record, torch.tensor(rows + [(-1, 0, 0)] * padding).T
        _, tokens, positions = map(record, ("input.request", "input.input_ids", "input.position_ids"), columns)
        residual = self.weights["model.embed_tokens.weight"][tokens]
        for layer in range(self.layers):
            name = f"model.layers.{layer}"
            residual = residual + self.attention(layer, self.norm(residual, f"{name}.input_layernorm"), positions, work)
            normed = self.norm(residual, f"{name}.post_attention_layernorm")
            branch = record(name, self.mlp(layer, normed))
            residual = record(f"{name}:1", residual) + branch
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        scores = self.linear(self.norm(residual[kept], "model.norm"), head)
        return record("output.logits", scores) if kept else scores
