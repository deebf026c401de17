"""Published MiniLM on OpenVINO, dumped with no names and no word about its precision."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download

import forked

from .install import python_of

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FAULTY_LAYER = 3


def _with_a_gain(file: Path, out: Path) -> Path:
    model = onnx.load(file)
    product = next(node for node in model.graph.node if node.name.endswith(f"layer.{FAULTY_LAYER}/output/dense/MatMul"))
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == product.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.1, weight.name))
    onnx.save(model, out)
    return out


def _is_right(precision: str, out: Path) -> bool:
    """An imprecise port must be told the map under which it passes, and under which a gain still fails."""
    out.mkdir(parents=True)
    file = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    def dumped(source: Path, name: str) -> str:
        words = [python_of("openvino"), "-m", "runtimes.openvino_dump", source, out / f"{name}.npz", precision]
        return subprocess.run(
            list(map(str, words)), check=True, stdout=subprocess.PIPE, stderr=sys.stderr, text=True
        ).stdout.strip()

    def judged(name: str, title: str, *words: object) -> forked.Result:
        result = forked.run("run", "--model", MINILM, "--trace", out / f"{name}.npz", *words, "--out", out / title)
        lines = [line for line in result.stdout.splitlines() if line.startswith(("PASS", "FAIL", "INCOMPLETE"))]
        print(f"  {title}: {''.join(lines) or result}", flush=True)
        return result

    real = dumped(file, "honest")
    dumped(_with_a_gain(file, out / "gain.onnx"), "gain")
    print(f"OpenVINO in {real}")
    first, stated = judged("honest", "as it is"), tuple[object, ...]()
    if real != "f32":
        breach = first.report["first_breach"] if first.code == 1 else {}
        if breach.get("kind") != "precision" or real not in breach.get("mixture", ""):
            return False
        print(f"  {breach['mixture']!r}")
        (out / "map.toml").write_text(breach["mixture"], encoding="utf-8")
        stated = ("--map", out / "map.toml")
        first = judged("honest", "with that map", *stated)
    faulty = judged("gain", "with a gain", *stated)
    return first.code == 0 and faulty.code == 1 and f"layer.{FAULTY_LAYER}" in faulty.report["first_breach"]["stage"]


def openvino_trials() -> Iterator[tuple[str, Callable[[Path], bool]]]:
    for precision in ("", "f32"):
        yield f"OpenVINO {precision or 'by default'}", partial(_is_right, precision)
