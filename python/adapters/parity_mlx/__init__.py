"""mlx-vlm as the system under test. Runs in a child process and leaves every stage in a file."""

import sys
from typing import NoReturn

from .job import InputError, Job

BAD_INPUT = 2
BAD_ENVIRONMENT = 3


def _leave(code: int, message: str) -> NoReturn:
    """The parent shows the last line of stderr, so the message is one line."""
    print(" ".join(message.split()), file=sys.stderr)
    sys.exit(code)


def main(job_path: str) -> None:
    try:
        from .run import run
    except ImportError as error:
        _leave(BAD_ENVIRONMENT, f"{error}. Install MLX with: pip install 'mlx[cpu]' mlx-vlm==0.8.6")
    try:
        run(Job.read(job_path))
    except InputError as error:
        _leave(BAD_INPUT, str(error))
