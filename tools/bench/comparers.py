"""`parity compare` beside other comparers, and beside reading the files."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from polygraphy.comparator import CompareFunc, IterationResult
from polygraphy.logger import G_LOGGER

from .measure import GIB, Measured, Row, at_least, at_most, command, judged

TENSORS, WIDTH, TOLERANCE = 16, 2048, 1e-4
Dump = dict[str, Any]


def dumps(size: int) -> tuple[Dump, Dump]:
    numbers, shape = np.random.default_rng(0), (size // (4 * TENSORS * WIDTH), WIDTH)
    reference = {f"layer.{at}": numbers.standard_normal(shape, np.float32) for at in range(TENSORS)}
    return reference, {name: tensor * np.float32(1 + 1e-6) for name, tensor in reference.items()}


def with_parity(pair: tuple[Dump, Dump], files: list[Path]) -> Measured:
    for dump, file in zip(pair, files, strict=True):
        safetensors.numpy.save_file(dump, file)
    command("sync")
    return min((judged("compare", *files) for _ in range(5)), key=lambda run: run.seconds)


def with_numpy(reference: Dump, candidate: Dump) -> None:
    for name, tensor in reference.items():
        np.testing.assert_allclose(candidate[name], tensor, atol=TOLERANCE, rtol=TOLERANCE)


def with_polygraphy(reference: Dump, candidate: Dump) -> None:
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        compare = CompareFunc.simple(atol=TOLERANCE, rtol=TOLERANCE)
        assert all(compare(IterationResult(candidate), IterationResult(reference)).values())


def seconds_of(comparer: Callable[[Dump, Dump], None], pair: tuple[Dump, Dump]) -> float:
    start = time.perf_counter()
    comparer(*pair)
    return time.perf_counter() - start


def rows(folder: Path) -> Iterator[Row]:
    files = [folder / "reference.safetensors", folder / "candidate.safetensors"]
    tenth, pair = with_parity(dumps(GIB // 10), files), dumps(GIB)
    whole = with_parity(pair, files)
    cat = min(command("sh", "-c", 'cat "$@" >/dev/null', "sh", *files).seconds for _ in range(5))
    what, own = "`compare`, two 1 GiB files", f"{whole.seconds:.2f} s"
    for name, comparer, target in (("`assert_allclose`", with_numpy, 5), ("Polygraphy", with_polygraphy, 100)):
        theirs = seconds_of(comparer, pair)
        yield at_least(what, own, f"{name} {theirs:.2f} s", theirs / whole.seconds, target)
    yield at_most(what, own, f"`cat` {cat:.2f} s", whole.seconds / cat, 3)
    yield at_most(what, own, f"a tenth of the bytes {tenth.seconds:.3f} s", whole.seconds / tenth.seconds, 12)
    large, small = (run.private_bytes / (1 << 20) for run in (whole, tenth))
    yield Row(
        "`compare`, private memory",
        f"{large:.0f} MiB",
        f"a tenth of the bytes {small:.0f} MiB",
        "",
        "flat",
        large < small + 8,
    )
