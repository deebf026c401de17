"""Tries a failing case again under other flags of the compiler."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..measuring.bench import Bench
from ..measuring.results import Case

_USUAL = (
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    "--iree-opt-level=O2",
    "--iree-dispatch-creation-fuse-multi-use=false",
    "--iree-scheduling-optimize-bindings=false",
    "--iree-stream-partitioning-favor=debug",
)
_USUAL_ON_CPU = (
    "--iree-llvmcpu-target-cpu=generic",
    "--iree-llvmcpu-enable-ukernels=none",
    "--iree-llvmcpu-reassociate-fp-reductions=false",
    "--iree-global-opt-data-tiling",
)
_FOR_TYPES = {
    "bf16": "--iree-input-promote-bf16-to-f32",
    "f16": "--iree-input-promote-f16-to-f32",
    "f64": "--iree-input-demote-f64-to-f32=false",
    "i64": "--iree-input-demote-i64-to-i32=false",
}


def _name_of(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-")


def _changes(bench: Bench, case: Case, own: list[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    flags, body = bench.compiler.flags, case.program.body
    for flag in own:
        yield f"without {flag}", tuple(other for other in flags if other != flag)
    present = {value.type.element for each in body.everything() for value in each.operands + each.results}
    usual = [flag for element, flag in _FOR_TYPES.items() if element in present]
    for flag in (*usual, *(_USUAL_ON_CPU if bench.runtime.device.startswith("local") else ()), *_USUAL):
        if flag not in flags:
            yield f"with --iree-flag={flag}", (*(other for other in flags if _name_of(other) != _name_of(flag)), flag)


def remark(bench: Bench, smallest: Case, whole: Case, own: list[str], has_time: Callable[[], bool]) -> str:
    """A flag counts only if it also mends the case as it was before it was shrunk."""
    tried = 0
    for change, flags in _changes(bench, smallest, own):
        if not has_time():
            break
        bench.say(f"trying it {change}")
        other, tried = replace(bench, compiler=replace(bench.compiler, flags=flags)), tried + 1
        if all(
            (trial := other.attempt(case)) and trial.passes for case in ([smallest, whole], [whole])[smallest is whole]
        ):
            return f"It passes {change}."
    return f"None of the {tried} other choices of compiler flags that were tried makes it pass."
