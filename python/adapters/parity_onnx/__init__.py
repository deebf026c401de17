"""ONNX Runtime as the system under test. Runs in a child process and leaves a trace."""

from parity_child import leaving_on_error, needing
from parity_child.job import Job


def main(job_path: str) -> None:
    with leaving_on_error():
        with needing("onnx onnxruntime"):
            from .run import run
        run(Job.read(job_path))
