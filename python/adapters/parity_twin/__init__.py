"""Makes a twin: a model's own files, with smaller sizes and seeded weights."""

import json
from pathlib import Path
from typing import Any

from parity_child import leaving_on_error, needing


def make(job: dict[str, Any], **settings: Any) -> None:
    """`src/ports/adapter/twin.rs` explains the job. `settings` go over the config's own."""
    with needing("torch transformers"):
        from .checkpoint import twin_of_architecture, twin_of_model
    out, options = Path(job["out"]), {"width": job["width"], "seed": job["seed"]}
    if job["folder"]:
        twin_of_model(Path(job["folder"]), job["label"], out, **options, **settings)
    else:
        twin_of_architecture(job["label"], out, **options, **settings)


def main(job_path: str) -> None:
    with leaving_on_error():
        make(json.loads(Path(job_path).read_text(encoding="utf-8")))
