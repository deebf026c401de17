"""A job from its GGUF file to its trace."""

import re
import signal
import subprocess
from pathlib import Path
from typing import Any

from parity_child import BAD_INPUT, InputError, RuntimeFailedError
from parity_child.job import HEAD, Job, Result, module_of

from .backends import on_backends, products
from .build import Build
from .prompt import MARKER, prompt_for
from .records import TOWERS, Modules, as_trace, read_steps

# The last layer and the head run only for the rows whose logits are asked for.
OUTPUT_ROWS = 32
# ggml looks GELU up in a table of f16 values.
_ACTIVATIONS = ("*.act_fn", "*.act", "*.activation_fn", "*.gelu_impl")
_TOWER_ACTIVATIONS = ("*vision*.activation_fn", "*visual*.act", "*visual*.act_fn", "*merger.mlp.1")
_COMPLAINT = re.compile(r"error|fail|assert|requires|^parity:", re.IGNORECASE)


def _dump(program: Path, arguments: dict[str, object]) -> subprocess.CompletedProcess[str]:
    words = [f"{key}={value}" for key, value in arguments.items()]
    done = subprocess.run([program, *words], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise failure(done.returncode, done.stderr)
    return done


def failure(code: int, log: str) -> Exception:
    complaints = [line.removeprefix("parity: ") for line in log.splitlines() if _COMPLAINT.search(line)]
    said = "; ".join(dict.fromkeys(complaints[:1] + complaints[-1:])) or log[-300:]
    if code == BAD_INPUT:
        return InputError(f"{said}. Convert the model again, or change the flags.")
    how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
    return RuntimeFailedError(f"the runtime crashed with {how}. The fault is its own, and it said: {said}")


def settings(job: Job, build: Build) -> dict[str, object]:
    return {
        "model": job.artifact,
        "new_tokens": job.request["max_new_tokens"],
        "threads": job.threads,
        "cache_type": job.options["cache_type"] or "",
        "flash_attention": job.options["flash_attention"] or "",
        **{f"backends{at}": folder for at, folder in enumerate(build.backend_folders())},
    }


def described(job: Job, listing: dict[str, Any], printed: str, log: str, result: Result) -> None:
    """Adds the build and its arithmetic, from what the dumper has printed."""
    version, commit = printed.splitlines()[-2:]
    backends = re.findall(r"^backend: (.*)", printed, re.MULTILINE)
    result.versions = {"ggml": version, "ggml commit": commit, "device": ", ".join(backends)}
    _arithmetic(job, listing, log, backends, result)
    if re.search(r"^operation: (GELU|GEGLU)(_QUICK)?$", printed, re.MULTILINE):
        result.dtypes |= dict.fromkeys(_ACTIVATIONS, "f16")


def _arithmetic(job: Job, listing: dict[str, Any], log: str, backends: list[str], result: Result) -> None:
    """Works out where llama.cpp rounds, from the file's types, the flags and the backends that ran."""
    inputs = job.matmul_inputs(listing)
    weights = {weight["stored_as"]: weight for weight in listing["weights"]}
    if "output.weight" not in weights and HEAD in job.parameters and weights["token_embd.weight"]["inputs"]:
        inputs[module_of(job.parameters[HEAD])] = weights["token_embd.weight"]["inputs"]
    if patches := next((weight for name, weight in weights.items() if name.startswith("v.patch_embd.weight")), None):
        inputs[module_of(job.parameters[patches["name"]])] = "f16_inputs"
    inputs = on_backends(inputs, products(job, listing), backends)
    cache, choice = job.options["cache_type"] or "f16", job.options["flash_attention"] or "auto"
    is_flash = choice == "on" or (choice == "auto" and "set to disabled" not in log)
    result.dtypes = inputs | ({} if cache == "f32" else {"kv": cache})
    # Flash attention casts an f32 cache to f16.
    if is_flash or cache != "f32":
        result.dtypes["attention"] = "flash_f16" if is_flash else "bf16" if cache == "bf16" else "f16"
    result.dtypes |= dict.fromkeys(_TOWER_ACTIVATIONS if patches else [], "f16")
    result.changes.append(
        f"The baseline has a {cache} cache and flash attention {'on' if is_flash else 'off'}, "
        f"and rounds activations as {' and '.join(backends)} does: "
        f"{', '.join(sorted(set(inputs.values()))) or 'not at all'}."
    )


def run(job: Job) -> None:
    build, listing, config = Build.find(), job.read_listing(), job.read_config()
    pictures, scratch, result = job.request["pictures"], Path(job.scratch), Result({})
    if pictures and config.get("model_type") not in TOWERS:
        raise InputError(f"parity can follow mtmd for {', '.join(TOWERS)} only. Leave out --image and --mmproj.")
    (scratch / "prompt").write_bytes(prompt_for(job, listing["facts"], result.changes).encode())
    arguments = settings(job, build) | {
        "projector": job.options["mmproj"],
        "prompt": scratch / "prompt",
        "marker": MARKER,
        **{f"picture{at}": picture for at, picture in enumerate(pictures)},
        "outputs": OUTPUT_ROWS,
        "out": scratch / "records",
    }
    done = _dump(build.dumper(Path(job.cache, "llama.cpp"), with_pictures=bool(pictures)), arguments)
    with (scratch / "records").open("rb") as records:
        steps = read_steps(records)
    trace, result.last_rows = as_trace(steps, Modules(job, listing), config)
    described(job, listing, done.stdout, done.stderr, result)
    result.changes.append(f"The build is the one in {build.root}. Each new token is the argmax of its logits.")
    job.finish(trace, result)
