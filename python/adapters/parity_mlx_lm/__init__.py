"""mlx-lm as the system under test. Runs in a child process and leaves a trace."""

import json
import sys
from pathlib import Path
from typing import Any

from parity_child import leaving_on_error, needing


def main(job_path: str) -> None:
    # mlx-lm imports transformers, which would spend seconds on a torch that nothing here uses.
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None
    with leaving_on_error():
        with needing("'mlx[cpu]' mlx-lm"):
            from .run import Job, run
        run(Job(**json.loads(Path(job_path).read_text(encoding="utf-8"))))
