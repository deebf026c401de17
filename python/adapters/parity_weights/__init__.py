"""Reads a GGUF, ONNX or safetensors file into the checkpoint's names and layouts. It judges nothing."""

import json
from pathlib import Path

from parity_child import leaving_on_error, needing

from .folder_settings import read_folder_settings
from .listing import Listing
from .source import Source


def main(job_path: str) -> None:
    job = json.loads(Path(job_path).read_text(encoding="utf-8"))
    with leaving_on_error():
        source = Source(Path(job["checkpoint"]))
        listing = Listing(Path(job["out"]), source)
        paths = [Path(path) for path in job["files"]]
        if job["kind"] == "gguf":
            with needing("gguf"):
                from .gguf_file import read_gguf
            read_gguf(paths, source, listing)
        elif job["kind"] == "onnx":
            with needing("onnx onnxruntime"):
                from .onnx_file import read_onnx
            read_onnx(paths, source, listing)
        else:
            from .safetensors_file import read_safetensors

            read_safetensors(paths, job["config"], source, listing, is_partial=job["is_partial"])
        if job["config"]:
            read_folder_settings(job["config"], source, listing)
        listing.write()
