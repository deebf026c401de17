"""mlx-lm as the system under test. Runs in a child process and leaves a trace."""

import json
import sys
from pathlib import Path
from typing import Any

from parity_child import leaving_on_error, needing
from parity_live.port import Port

PACKAGES = "'mlx[cpu]' mlx-lm"


def _leave_out_torch() -> None:
    # mlx-lm imports transformers, which would spend seconds on a torch that nothing here uses.
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None


def open_port(job: dict[str, Any]) -> Port:
    _leave_out_torch()
    with needing(PACKAGES):
        from .live import port_of
        from .run import Job
    return port_of(Job(**job))


def main(job_path: str) -> None:
    _leave_out_torch()
    with leaving_on_error():
        with needing(PACKAGES):
            from .run import Job, run
        run(Job(**json.loads(Path(job_path).read_text(encoding="utf-8"))))
