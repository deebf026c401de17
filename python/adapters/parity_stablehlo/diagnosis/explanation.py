"""Runs the searches for a failing stage, and puts what they find into sentences."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..link import Array
from ..measuring.bench import Bench, Trial
from ..measuring.stages import Stages, Suspect
from ..program import kinds
from ..program.arguments import some
from . import causes, flags, reproducer
from .grouping import Grouping
from .shrinking import shrink

_REACH = {
    True: "The untouched module's results are wrong too.",
    False: "On these inputs the untouched module's results stay within their own limits.",
}


@dataclass
class Explanation:
    """`src/operations/stages.rs` reads this."""

    operation: str | None = None
    source: str | None = None
    finding: str | None = None
    remarks: list[str] = field(default_factory=list)
    hypotheses_tried: int = 0
    evidence: list[dict[str, Any]] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)
    has_reproducer: bool = False


def _locate(found: Explanation, trial: Trial) -> None:
    body = trial.case.program.body
    # The last one that does arithmetic speaks for the group.
    leading = next((each for each in reversed(body.operations) if not kinds.moves(each)), body.operations[-1])
    found.operation, found.source = leading.name, leading.source
    members = some([f"{each.title} at {each.source}" for each in body.operations])
    if len(body.operations) > 1:
        found.finding = (
            f"Each operation is right alone, and these {len(body.operations)} go wrong when fused: {members}."
        )
    elif kinds.is_control(leading):
        found.finding = f"Each operation is right alone, and they go wrong together in {members}."
    else:
        found.finding = f"It comes from {members}, which goes wrong only when the compiler sees its constants."


def explain(
    bench: Bench, stages: Stages, suspect: Suspect, own_flags: list[str], folder: Path, seconds: float
) -> tuple[Explanation, list[Array]]:
    """Also gives the reproducer's inputs."""
    found, deadline = Explanation(), time.monotonic() + seconds

    def has_time() -> bool:
        return time.monotonic() < deadline

    if suspect.is_shipped and stages.reaches_the_results() is False:
        found.finding = (
            "The module is right when it is compiled here, so that file was compiled from another module, with other "
            "flags or by another release. Give its flags with --iree-flag to find the operation."
        )
    if suspect.is_shipped:
        return found, []
    trial = Grouping(bench, has_time).smallest(suspect.case) if suspect.is_result else bench.attempt(suspect.case)
    if not trial or not trial.fails:
        found.remarks.append(
            "It passes when it is cut out, with static shapes and no globals or calls, so it needs one of those."
            if has_time()
            else "There was no time to look for the operations at fault."
        )
        return found, []
    if suspect.is_result:
        _locate(found, trial)
    elif (reaches := stages.reaches_the_results()) is not None:
        found.remarks.append(_REACH[reaches])

    bench.say("looking for the cause")
    evidence, is_exhausted = causes.gather(bench, trial, has_time)
    found.hypotheses_tried = len(evidence)
    for each in sorted(evidence, key=lambda each: not each.holds) if is_exhausted else ():
        if each.holds or (each.ratio or 0) < (trial.results[-1].ratio or 0) / 2:
            ratio = str(each.ratio or 0.0)
            found.evidence.append({"name": each.name, "detail": each.detail, "holds": each.holds, "ratio": ratio})
            found.kinds[each.name] = "precision" if each.is_of_precision else "function"
    smallest = shrink(bench, trial, has_time)
    of_flags = flags.remark(bench, smallest.case, trial.case, own_flags, has_time)
    found.remarks.append(of_flags)
    if not has_time():
        found.remarks.append(
            "The search ran out of time, so a smaller case may fail too. --diagnosis-seconds gives it more."
        )

    holding = [f"Cause: {each['detail']}." for each in found.evidence if each["holds"]]
    operations = trial.case.program.body.operations
    name = operations[0].short_name if len(operations) == 1 else "fused"
    reproducer.write(
        bench, smallest, folder, name, [*holding[: len(holding) == 1], of_flags.replace("--iree-flag=", "")]
    )
    found.has_reproducer = True
    return found, smallest.case.inputs
