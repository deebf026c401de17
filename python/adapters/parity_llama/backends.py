"""What each of ggml's backends rounds a product's activations to. The listing has the CPU's."""

from typing import Any

from parity_child.job import Job, module_of

# By the backend's name: for weights in floats, and for quantised ones. TF32, which cuBLAS uses for f32, has
# the mantissa of f16.
_METAL = ("f16_inputs", "f16_inputs")
_OTHER_GPUS = ("f16_inputs", "q8_1")
_FLOAT_INPUTS = (None, "f16_inputs")


def products(job: Job, listing: dict[str, Any]) -> list[str]:
    """The modules that hold a matrix."""
    matrices = (weight["name"] for weight in listing["weights"] if weight["is_matrix"])
    return [module_of(job.parameters[name]) for name in matrices if name in job.parameters]


def on_backends(on_cpu: dict[str, str], modules: list[str], backends: list[str]) -> dict[str, str]:
    """Where the CPU took some layers, its coarser rounding of quantised products stands for all."""
    gpus = [backend for backend in backends if backend != "CPU"]
    if not gpus:
        return on_cpu
    of_floats, of_codes = _METAL if gpus[0].startswith(("Metal", "MTL")) else _OTHER_GPUS
    rounded = {}
    for module in (*modules, *on_cpu):
        own = on_cpu.get(module)
        is_kept = own == "bf16_inputs" or "CPU" in backends
        rounded[module] = of_floats if own in _FLOAT_INPUTS else own if own and is_kept else of_codes
    return rounded
