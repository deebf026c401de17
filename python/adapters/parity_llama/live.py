"""llama.cpp with one context that stays open, for one batch after another."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from parity_child.job import Job, Result
from parity_live.port import Facts, Port, StepFailedError

from .build import Build
from .records import Modules, Step, read_steps
from .run import described, failure, settings

# Room for the longest input that a hunt usually makes, and for its largest batch but one.
CONTEXT, SEQUENCES = 8448, 33


class Dumper:
    def __init__(self, job: Job, build: Build, context: int) -> None:
        self.printed, self.log = Path(job.scratch, "printed"), Path(job.scratch, "log")
        program = build.dumper(Path(job.cache, "llama.cpp"), with_pictures=False)
        records, far_end = os.pipe()
        arguments = settings(job, build) | {"context": context, "sequences": SEQUENCES, "out": f"/dev/fd/{far_end}"}
        with self.printed.open("wb") as printed, self.log.open("wb") as log:
            self._process = subprocess.Popen(
                [program, *(f"{key}={value}" for key, value in arguments.items())],
                stdin=subprocess.PIPE,
                stdout=printed,
                stderr=log,
                pass_fds=[far_end],
            )
        os.close(far_end)
        self._records = os.fdopen(records, "rb")

    def has_ended(self) -> bool:
        return self._process.returncode is not None

    def call(self, is_new: bool, rows: Any) -> Step:
        """Each of `rows` is a token, its position and its sequence."""
        assert self._process.stdin
        # A dumper that has died leaves its records cut off.
        with suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(" ".join(map(str, [int(is_new), len(rows), *rows.flat, "\n"])).encode())
            self._process.stdin.flush()
            if (steps := read_steps(self._records)) and "end" in steps[0]:
                return steps[0]
        raise failure(self._process.wait(), self.log.read_text(errors="replace"))


def open_port(described_job: dict[str, Any]) -> Port:
    job, build, result = Job(**described_job), Build.find(), Result({})
    listing, context = job.read_listing(), job.options["live"]["max_tokens"] or 0
    context = max(context, CONTEXT)
    dumper = Dumper(job, build, context)
    # Only a call shows which backends multiply.
    first = dumper.call(True, np.array([[0, 0, 0]]))
    modules, most_sequences = Modules(job, listing).decoder_in(first), first["end"].shape[1]
    described(job, listing, dumper.printed.read_text(), dumper.log.read_text(errors="replace"), result)
    result.changes.append(f"The build is the one in {build.root}. All sequences share one cache of {context} tokens.")

    def step(inputs: dict[str, Any], state: Any) -> tuple[dict[str, Any], Any]:
        nonlocal dumper
        dumper = Dumper(job, build, context) if dumper.has_ended() else dumper
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        real, positions = mask[:, -ids.shape[1] :] != 0, mask.cumsum(-1)[:, -ids.shape[1] :] - 1
        try:
            records = dumper.call(state is None, np.stack([ids[real], positions[real], real.nonzero()[0]], axis=1))
        except Exception as error:
            raise StepFailedError(f"stopped: {error}".rstrip(".")) from error
        tensors = {}
        for node in (node for node in records if node in modules and len(records[node]) == real.sum()):
            tensors[modules[node]] = np.zeros((*ids.shape, records[node].shape[1]), np.float32)
            tensors[modules[node]][real] = records[node]
        return tensors, True

    facts = Facts(result.versions, result.changes, result.dtype, result.as_map(), ["pictures"], context, most_sequences)
    return Port(step, facts)
