"""Seeded faults of kernels, caches, routers and shards: each lies in some rows, heads, tiles or experts."""

import random
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .drawn import Members, is_linear, is_norm, pick
from .fault import Planted, last_block

SEQUENCES = 3


def _on_output(module: nn.Module, edit: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda _, args, output: edit(output.float()).to(output.dtype))


def _on_input(module: nn.Module, edit: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_pre_hook(lambda _, args: (edit(args[0].float()).to(args[0].dtype),))


def _wide_linear(chance: random.Random, members: Members) -> tuple[str, Any]:
    return pick(chance, members, lambda one: is_linear(one) and min(one.weight.shape) >= 32)


def _gain(chance: random.Random) -> float:
    return chance.choice([0.0, 0.0, chance.uniform(1.3, 2)])


def _flagged(count: int, members: Any) -> Tensor:
    return torch.zeros(count, dtype=torch.bool).index_fill(0, torch.tensor(list(members)), True)


def tail(chance: random.Random, members: Members) -> Planted:
    path, module = _wide_linear(chance, members)
    width, count = module.in_features, chance.choice([4, 8, 16])
    _on_input(module, lambda x: x * ~_flagged(width, range(width - count, width)))
    return Planted(f"{path} loses its last {count} inputs", rf"last {count} of {width}|{width - count} to {width - 1}")


def channels(chance: random.Random, members: Members) -> Planted:
    path, module = _wide_linear(chance, members)
    chosen, gain = sorted(chance.sample(range(module.out_features), chance.randint(1, 4))), _gain(chance)
    _on_output(module, lambda y: torch.where(_flagged(module.out_features, chosen), gain * y, y))
    spelt = r"\D+".join(map(str, chosen)) + (rf"|{chosen[0]} to {chosen[-1]}" * (chosen[-1] - chosen[0] < len(chosen)))
    among_others = "^(?=.*some of channels)" + "".join(rf"(?=.*\b{channel}\b)" for channel in chosen)
    return Planted(f"outputs {chosen} of {path} times {gain:.2f}", rf"channels? ({spelt})\b|{among_others}")


def block_of_a_matrix(chance: random.Random, members: Members) -> Planted:
    path, module = _wide_linear(chance, members)
    row, column = (16 * chance.randrange(size // 16) for size in module.weight.shape)
    module.weight[row : row + 16, column : column + 16] = 0
    return Planted(f"{path} loses the tile at {row}, {column}", rf"\b({row} to {row + 15}|{column} to {column + 15})\b")


def head(chance: random.Random, members: Members) -> Planted:
    path, attention = pick(chance, members, lambda one: hasattr(one, "head_dim") and hasattr(one, "o_proj"))
    width, gain = attention.head_dim, _gain(chance)
    chosen, is_garbage = chance.randrange(attention.o_proj.in_features // width), chance.random() < 0.4
    flags = _flagged(attention.o_proj.in_features, range(chosen * width, (chosen + 1) * width))
    _on_input(
        attention.o_proj, lambda x: torch.where(flags, x.std() * torch.randn_like(x) if is_garbage else gain * x, x)
    )
    return Planted(
        f"head {chosen} of {path} is {'garbage' if is_garbage else f'times {gain:.2f}'}", rf"head {chosen}\b"
    )


def rows(chance: random.Random, members: Members) -> Planted:
    path, module = _wide_linear(chance, members)
    start, sequence, gain = chance.choice([8, 11, 16]), chance.randrange(SEQUENCES), _gain(chance)
    rules: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        f"from (position|row) {start} on": lambda _, position: position >= start,
        f"index {sequence} of": lambda batch, _: batch == sequence,
        "every sequence of the batch but the first": lambda batch, _: batch > 0,
    }
    words = chance.choice(list(rules))

    def edit(y: Tensor) -> Tensor:
        if y.ndim != 3 or len(y) != SEQUENCES:
            return y
        is_wrong = rules[words](torch.arange(len(y))[:, None], torch.arange(y.shape[1])[None])
        return torch.where(is_wrong[..., None], gain * y, y)

    _on_output(module, edit)
    return Planted(f"{path} times {gain:.2f}: {words}", words)


def shards(chance: random.Random, members: Members) -> Planted:
    path, module = pick(
        chance, members, lambda one: is_norm(one) and getattr(one, "weight", torch.zeros(0)).numel() >= 32
    )
    count, is_drawn = chance.choice([2, 4]), chance.random() < 0.5

    def edit(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if args[0].shape[-1] % count:
            return output
        parts = args[0].float().unflatten(-1, (count, -1)).square().mean(-1, keepdim=True)
        scales = 1 + 0.3 * torch.randn_like(parts) if is_drawn else (parts.mean(-2, keepdim=True) / parts).sqrt()
        return (output.float().unflatten(-1, (count, -1)) * scales).flatten(-2).to(output.dtype)

    module.register_forward_hook(edit)
    pattern = f"sharded ({count}|{'two' if count == 2 else 'four'}) ways"
    if getattr(members.get(path.rpartition(".")[0]), "head_dim", 0) * count == module.weight.numel():
        pattern += rf"|each head .*`{re.escape(path)}`|`{re.escape(path)}` .*each head"
    return Planted(f"{path} has {count} scales in each row", pattern)


def low_rank(chance: random.Random, members: Members) -> Planted:
    path, module = _wide_linear(chance, members)
    rank = chance.choice([1, 2, 4])
    change = torch.randn(module.out_features, rank) @ torch.randn(rank, module.in_features)
    module.weight += (0.3 * module.weight.float().norm() / change.norm() * change).to(module.weight.dtype)
    bounds = "|".join(map(str, range(max(1, rank - 1), 17)))
    return Planted(f"{path} has a change of rank {rank}", rf"{re.escape(path)}`.* rank is about ({bounds}),")


def _has_stacked_experts(module: Any) -> bool:
    return getattr(getattr(module, "down_proj", None), "ndim", 0) == 3


def expert(chance: random.Random, members: Members) -> Planted:
    path, module = pick(chance, members, _has_stacked_experts)
    chosen, is_lost = chance.randrange(len(module.down_proj)), chance.random() < 0.5
    module.down_proj[chosen] = 0 if is_lost else module.down_proj[chosen].flip(0)
    return Planted(f"expert {chosen} of {path} is {'lost' if is_lost else 'scrambled'}", rf"expert {chosen}\b")


def choice(chance: random.Random, members: Members) -> Planted:
    path, module = pick(chance, members, _has_stacked_experts)

    def shifted(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        is_moved = torch.rand(len(args[1]), 1) < 0.3
        return args[0], (args[1] + is_moved) % len(module.down_proj), *args[2:]

    module.register_forward_pre_hook(shifted)
    return Planted(f"some rows go to the next experts of {path}", "other experts")


def lost_page(chance: random.Random, members: Members) -> Planted:
    path, attention = pick(chance, members, lambda one: hasattr(one, "head_dim") and hasattr(one, "layer_idx"))
    start = chance.choice([0, 8, 16])

    def zeroed(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        layers = getattr(kwargs.get("cache"), "layers", [])
        layer: Any = layers[attention.layer_idx] if attention.layer_idx < len(layers) else None
        if getattr(layer, "keys", None) is not None and not layer.is_sliding and layer.keys.ndim == 4:
            layer.keys[:, :, start : start + 8] = layer.values[:, :, start : start + 8] = 0

    attention.register_forward_pre_hook(zeroed, with_kwargs=True)
    return Planted(f"the cache of {path} loses positions {start} to {start + 7}", f"positions {start} to {start + 7}")


FAULTS = [tail, channels, block_of_a_matrix, head, rows, shards, low_rank, expert, choice, lost_page]


def draw(seed: int, port: Any) -> Planted:
    chance = random.Random(f"{seed} {type(port).__name__}")
    torch.manual_seed(seed)
    members = {path: module for path, module in last_block(port).named_modules() if path}
    for fault in chance.sample(FAULTS, len(FAULTS)):
        try:
            return fault(chance, members)
        except IndexError:
            continue  # The block has nothing that this fault suits.
    return Planted("nothing", None)
