"""ONNX Runtime as the system under test. Runs in a child process and leaves a trace."""

from typing import Any

from parity_child import leaving_on_error, needing
from parity_child.job import Job
from parity_live.port import Port


def open_port(job: dict[str, Any]) -> Port:
    with needing("onnx onnxruntime"):
        from .live import LiveExport
    return LiveExport(Job(**job)).port


def main(job_path: str) -> None:
    with leaving_on_error():
        with needing("onnx onnxruntime"):
            from .run import run
        run(Job.read(job_path))
