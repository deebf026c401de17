import tempfile
from pathlib import Path
from typing import Any

from . import _arguments, _check, _models, _steps
from ._relay import Relay


def hunt(
    step: Any,
    model: Any,
    *,
    seconds: int | None = None,
    seed: int = 0,
    dtype: Any = None,
    map: Any = None,
    processor: Any = None,
    out: _check.PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Searches for an input that breaks a port, as `parity hunt` does, and returns the report if there is none.

    `step` is a function `step(inputs, state) -> (tensors, state)`, or a torch model that is called as transformers'
    are. Either runs in this process, with whatever has been patched in it. It may also be the path of a file for
    `--port python`, which then runs in a process of its own. `model` is the reference, as for `check`.
    `options` are the command's other flags, such as `max_inputs=200` or `without="batches"`.

    A fault raises `AssertionError` with its trigger. Anything else short of a pass raises `RuntimeError`.
    """
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="parity-") as name:
        scratch = Path(name)
        flags = list(_arguments.option_flags("hunt", {"seconds": seconds, "seed": seed, **options}, scratch))
        flags += _arguments.precision_flags(dtype, map, scratch)
        live = _steps.as_step(step) if callable(step) else None
        file = scratch / "step.py" if live else _arguments.path_of("step", step, "a function, a model or ")
        flags += ["--port=python", f"--artifact={file}", _models.model_flag(model, processor, scratch)]
        if flags[-1].startswith("--reference"):
            raise TypeError("`model` must be a checkpoint, or a model of transformers: a hunt reads its config.")
        relay = Relay(live, Path(file)) if live else None
        return _check.judged(["hunt", *flags], out, bool(options.get("python")), relay.serving if relay else None)
