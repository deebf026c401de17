"""`--port stablehlo` beside the two plain compiles of the same module, and how it grows with the module."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .measure import GIB, PARITY, Row, at_most

IREE = [
    Path(sys.executable).with_name("iree-compile"),
    "--iree-input-type=stablehlo",
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
LAYERS = (8, 32)


@dataclass
class Cost:
    seconds: float
    processor_seconds: float
    # The most private memory that parity and its Python processes held together. IREE's compiler does not count.
    private_bytes: int = 0


def private_bytes(process: int) -> int:
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{process}/status").read_text()
        children = [
            int(child)
            for task in Path(f"/proc/{process}/task").iterdir()
            for child in (task / "children").read_text().split()
        ]
        own = 0 if "iree-compile" in status else int(status.split("RssAnon:")[1].split()[0]) << 10
        return own + sum(map(private_bytes, children))
    return 0


def processor_seconds(who: int) -> float:
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


def cost_of(*words: object) -> Cost:
    start, used, peak = time.perf_counter(), processor_seconds(resource.RUSAGE_CHILDREN), 0
    process = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, private_bytes(process.pid))
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{words} exited with {process.returncode}")
    return Cost(time.perf_counter() - start, processor_seconds(resource.RUSAGE_CHILDREN) - used, peak)


def cost_of_call(call: Callable[[], object]) -> Cost:
    start, used = time.perf_counter(), processor_seconds(resource.RUSAGE_SELF)
    call()
    return Cost(time.perf_counter() - start, processor_seconds(resource.RUSAGE_SELF) - used)


def rows(folder: Path) -> Iterator[Row]:
    import jax

    from hlo_sweep import honest
    from hlo_sweep.exporting import export

    block, drawn = honest.FUNCTIONS["decoder_block"]
    arguments, judged = honest.arguments(drawn, "float32"), []
    for layers in (1, *LAYERS):

        def model(x: Any, *weights: Any, layers: int = layers) -> Any:
            for _ in range(layers):
                x = block(x, *weights)
            return x

        here = folder / str(layers)
        cost = cost_of(PARITY, *export(here, model, *arguments), "--out", here / "report")
        stages = len(json.loads((here / "report/report.json").read_text())["cases"][0]["stages"])
        judged.append((stages, cost))
        if layers == 1:
            compiles = (
                cost_of(*IREE, here / "module.mlir", "-o", folder / "plain.vmfb"),
                cost_of_call(jax.jit(model).lower(*arguments).compile),
            )
            for kind, measure in (("", "seconds"), (", processor time", "processor_seconds")):
                own, iree, xla = (getattr(each, measure) for each in (cost, *compiles))
                against = f"{iree:.1f} s for IREE's compile and {xla:.1f} s for XLA's"
                yield at_most(
                    f"a decoder block of {stages} stages{kind}", f"{own:.1f} s", against, own / (iree + xla), 3
                )
    (few, short), (many, long) = judged[1:]
    growth = long.processor_seconds / many / (short.processor_seconds / few)
    against = f"{short.processor_seconds:.0f} s for {few}"
    yield at_most(
        f"{many} stages, processor time for each", f"{long.processor_seconds:.0f} s in all", against, growth, 1.25
    )
    memory = [f"{cost.private_bytes / GIB:.2f} GiB" for cost in (long, short)]
    yield at_most(
        f"{many} stages, memory", memory[0], f"{memory[1]} for {few}", long.private_bytes / short.private_bytes, 1.5
    )
