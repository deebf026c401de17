"""One plain run before the judging: the order of a trace's tensors, and what they leave uncovered."""

import itertools
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..instrument import Forward, Instrumented
from ..passes import Offer, Pass
from ..precision import Precision
from ..stages import PlannedStage
from ..taps import selected
from .script import TraceScript, nearest

# The largest relative error at which a tensor is proposed as a module's output.
PROPOSAL_ERROR = 0.05


def blocks_of(oracle: Instrumented) -> list[str]:
    """The repeated layers: the outermost members of module lists."""
    lists = [path for path, module in oracle.modules.items() if isinstance(module, nn.ModuleList)]
    outermost = [path for path in lists if not any(path.startswith(f"{other}.") for other in lists)]
    return [f"{path}.{at}" for path in outermost for at in range(len(oracle.modules[path]))]


@dataclass
class Survey:
    # In the order that the model runs them.
    stages: list[PlannedStage] = field(default_factory=list)
    # The most blocks that one stage spans.
    widest_span: int = 0
    # The outermost modules that ran and that no traced tensor follows from.
    uncovered: list[str] = field(default_factory=list)
    # Blocks that are judged only together with others.
    untraced_blocks: list[str] = field(default_factory=list)


class _Matching(Pass):
    """Also looks for the module whose output each unknown tensor is."""

    unknown: dict[str, Tensor]
    matches: dict[str, tuple[float, str, tuple[int, ...] | None]]

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().compute(call, forward, args, kwargs)
        own = selected(output, "output")
        if own is None or not call[0] or not own.is_floating_point():
            return output
        prefix = f"step.{self.step_index}." if self.step_index else ""
        for name, tensor in self.unknown.items():
            for order in _orders(tensor, own):
                port = (tensor.permute(order) if order else tensor).reshape(own.shape).float()
                error = float((port - own).norm() / own.float().norm())
                # A parent that passes its child's output on is no better a match than the child.
                if error < self.matches.get(name, (PROPOSAL_ERROR,))[0]:
                    self.matches[name] = (error, prefix + call[0] + (f"#{call[1]}" if call[1] else ""), order)
        return output


def _orders(port: Tensor, own: Tensor) -> list[tuple[int, ...] | None]:
    if port.numel() != own.numel():
        return []
    wanted = [size for size in own.shape if size != 1]
    orders = itertools.permutations(range(port.ndim)) if port.ndim <= 4 else ()
    return [
        None,
        *(order for order in orders if [port.shape[axis] for axis in order if port.shape[axis] != 1] == wanted),
    ]


def survey(script: TraceScript, dtype: torch.dtype, tensors: dict[str, Tensor]) -> Survey:
    """`tensors` need hold only those whose names match no module."""
    result, blocks = Survey(), set(blocks_of(script.oracle))
    covered: set[str] = set()

    def note(offer: Offer) -> None:
        result.stages.append(PlannedStage(offer.tap.stage, offer.tap.depends, offer.span))
        spanned = [path for path in offer.span if path in blocks]
        result.widest_span = max(result.widest_span, len(spanned))
        result.untraced_blocks += [path for path in spanned[:-1] if path not in result.untraced_blocks]
        covered.update(offer.span)

    run = _Matching(script, Precision(dtype), note)
    run.unknown, run.matches = tensors, {}
    try:
        run.run()
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise InputError(
            f"the model does not run on the trace's inputs ({type(error).__name__}: {error}). "
            "Compare them with those of `parity capture`."
        ) from error

    reached = {stage.id.name for stage in result.stages}
    unreached = [name for name in script.names if name.text not in reached]
    if unreached:
        raise InputError(_unmatched_message(script, unreached, run.matches))
    repeated = [
        place
        for place, count in Counter((n.step, n.cache, n.module, n.select, n.call) for n in script.names).items()
        if count > 1
    ]
    if repeated:
        raise InputError(f"the trace names one tensor of `{repeated[0][2]}` twice. Keep one.")
    is_leaf = {path: next(module.children(), None) is None for path, module in script.oracle.modules.items()}
    left = [path for path in dict.fromkeys(run.span) if path not in covered and (path in blocks or is_leaf[path])]
    result.uncovered = [path for path in left if not any(path.startswith(f"{block}.") for block in left)]
    return result


def _unmatched_message(script: TraceScript, unreached: list[Any], matches: dict[str, Any]) -> str:
    paths, lines = [path for path in script.oracle.modules if path], []
    for name in unreached[:8]:
        if name.cache:
            lines.append(f"`{name.text}`: the model caches no such layer on these inputs.")
        elif name.module in paths:
            lines.append(
                f"`{name.text}`: that module gives no such tensor on these inputs, or is not called that often."
            )
        else:
            lines.append(f"`{name.text}` matches no module. Nearest: {nearest(name.module, paths)}.")
    if len(unreached) > 8:
        lines.append(f"... and {len(unreached) - 8} more.")
    lines.append("Rename or ignore them in a map file, and pass it with --map.")
    if matches:
        lines += ["Proposed from matching values, and not applied:", "", "[rename]"]
        lines += [
            f"{json.dumps(name)} = {json.dumps(path)}  # error {error:.1e}"
            for name, (error, path, _) in matches.items()
        ]
        turned = [f"{json.dumps(path)} = {list(order)}" for _, path, order in matches.values() if order]
        lines += ["", "[permute]", *turned] if turned else []
    return "\n".join(lines)
