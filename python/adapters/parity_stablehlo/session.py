"""Answers the core's requests about one module. `src/operations/` is the other half."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from . import checkpoint
from .device import runtime
from .device.compiler import Compiler
from .diagnosis.explanation import explain
from .errors import BrokenError
from .link import Array, Link, Message
from .measuring.bench import Bench
from .measuring.comparison import Comparison, coarsest, core_name, type_of
from .measuring.results import Case
from .measuring.stages import Stages, Subject, Suspect
from .program import arguments, parsing
from .program.reading import Module
from .reference import chains, xla
from .reference.allowance import Allowances

# The second call of a function that keeps state is the first to read what it has stored.
_CALLS_WITH_STATE = 2


def _group(tensors: dict[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


class Session:
    def __init__(self, link: Link, device: runtime.Runtime, opening: Message) -> None:
        job, tensors = opening.body, opening.tensors
        source = tensors["module"].tobytes()
        module = Module(job["path"], parsing.parse(job["path"], source), job["entry"], source)
        self._weights = checkpoint.Weights(_group(tensors, "weight."))
        self._arguments = module.arguments
        given = _group(tensors, "input.")
        # A trace, such as a hunt's smallest, has them under the model's names.
        if "input_ids" in (call := _group(given, "input.")):
            given = checkpoint.fed(module.arguments, call)
        inputs = arguments.bind(module.arguments, given, self._weights.for_argument)
        static = module.fixed_by(inputs) if module.is_dynamic else None
        program = (static or module).program()
        # IREE's StableHLO may be older than the artifact's, and reads its text all the same.
        source = module.text().encode() if parsing.is_portable(source) else source
        compiled = (job["compiled"], tensors["compiled"].tobytes()) if job["compiled"] else None
        case = Case(program, inputs, _CALLS_WITH_STATE if program.keeps_state else 1)
        self._subject = Subject(case, job["path"], module.entry, source, static.text() if static else None, compiled)

        compiler = Compiler(job["compiler"], tuple(job["flags"]), job["threads"])
        self._link, self._own_flags = link, job["own_flags"]
        self._bench = Bench(link, compiler, device, xla.Xla(), Allowances(**job["allowances"]))
        self._type = type_of(program)
        link.send(
            "opened", {"dtype": core_name(self._type), "versions": {"iree": runtime.VERSION, "jaxlib": xla.VERSION}}
        )

    def evaluate(self, index: int) -> None:
        self._bench.say("running the stage on XLA")
        result = self._subject.case.run(chains.where_possible(self._bench.xla.in_f64))[index]
        self._link.send("evaluated", None, {} if result is None else {"result": result})

    def trace(self, parameters: dict[str, str]) -> None:
        self._bench.say("evaluating the module in f64")
        type = self._type if self._type.element in ("bf16", "f16") else coarsest([])
        tensors, notes = checkpoint.trace(
            self._bench.xla, self._subject.case, self._arguments, self._weights, parameters, type
        )
        self._weights = checkpoint.Weights({})
        for note in notes:
            self._link.send("note", note)
        self._link.send("traced", None, tensors)

    def plan(self, _: None) -> None:
        self._stages = Stages(self._bench, self._subject)
        if unreached := self._stages.unreached:
            places = arguments.some(list(dict.fromkeys(each.source for each in unreached)))
            self._link.send(
                "note", f"{len(unreached)} operations are in branches or loops that these inputs do not enter: {places}"
            )
        if self._subject.case.calls > 1:
            self._link.send("note", "the function keeps state, so it was called twice on the same inputs")
        self._link.send("planned", self._stages.names())

    def run(self, _: None) -> None:
        self._stages.run(self._hand_over, self._skip)
        self._link.send("ended")

    def _skip(self, name: str, reason: str) -> None:
        self._link.ask("skipped", {"name": name, "reason": reason})

    def _hand_over(self, place: dict[str, Any], comparison: Comparison, suspect: Suspect) -> bool:
        answer = self._link.ask("stage", *comparison.message(**place))
        if answer.kind == "explain":
            folder, seconds = Path(answer.body["folder"]), answer.body["seconds"]
            found, inputs = explain(self._bench, self._stages, suspect, self._own_flags, folder, seconds)
            answer = self._link.ask("explained", asdict(found), {f"arg{at}": array for at, array in enumerate(inputs)})
        return bool(answer.body)


def serve(link: Link) -> None:
    # Overflow and NaN are a module's own business.
    np.seterr(all="ignore")
    if sys.argv[2] != runtime.VERSION:
        raise BrokenError(
            f"iree-base-runtime is {runtime.VERSION}, and the compiler {sys.argv[2]}. "
            f"Run `{sys.executable} -m pip install iree-base-runtime=={sys.argv[2]}`."
        )
    opening = link.receive()
    # XLA sizes its pools by this.
    os.environ["NPROC"] = str(opening.body["threads"])
    session = Session(link, runtime.Runtime(opening.body["device"], opening.body["threads"]), opening)
    del opening
    requests: dict[str, Callable[[Any], None]] = {
        "evaluate": session.evaluate,
        "trace": session.trace,
        "plan": session.plan,
        "run": session.run,
    }
    while True:
        request = link.receive()
        requests[request.kind](request.body)
