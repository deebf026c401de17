"""llama.cpp as the system under test. Runs in a child process and leaves a trace."""

from parity_child import leaving_on_error
from parity_child.job import Job

from .live import open_port
from .run import run

__all__ = ["main", "open_port"]


def main(job_path: str) -> None:
    with leaving_on_error():
        run(Job.read(job_path))
