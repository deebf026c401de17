"""`mlx_lm.convert`."""

import json
from pathlib import Path
from typing import Any

from parity_child import needing

from . import UnsupportedError

with needing("'mlx[cpu]' mlx-lm"):
    import mlx_lm
    from mlx_lm.utils import _get_classes


def version() -> str:
    return f"mlx-lm {mlx_lm.__version__}"


def knows(model_type: str, model_class: str) -> bool:
    try:
        _get_classes({"model_type": model_type, "architectures": [model_class]})
    except ValueError:
        return False
    except SystemExit:
        # Its module is there, and exits for want of a package. That is for the architecture's own row to say.
        return True
    return True


def convert(model: Path, out: Path, **options: Any) -> Path:
    """`options` are those of `mlx_lm.convert`, such as `quantize=True`."""
    config = json.loads((model / "config.json").read_text(encoding="utf-8"))
    if not knows(config["model_type"], (config.get("architectures") or [""])[0]):
        raise UnsupportedError(f"{version()} has no model of type {config['model_type']}")
    mlx_lm.convert(str(model), str(out / "mlx"), **{"dtype": "float32"} | options)
    return out / "mlx"
