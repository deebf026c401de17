"""Runs an encoder's ONNX file on OpenVINO, and dumps its layers under OpenVINO's names. Usage: FILE OUT [PRECISION]."""

import importlib
import re
import sys

import numpy as np

LAYER_END = re.compile(r".*layer\.\d+/output/LayerNorm/Add_1_output_0")
TOKENS = 96


def main(file: str, out: str, precision: str = "") -> None:
    core = importlib.import_module("openvino").Core()
    model = core.read_model(file)
    names = (name for node in model.get_ordered_ops() for output in node.outputs() for name in output.get_names())
    model.add_outputs([name for name in names if LAYER_END.fullmatch(name)])
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": precision} if precision else {})
    ids = np.random.default_rng(0).integers(1000, 20000, (1, TOKENS))
    results = compiled({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    np.savez(out, prompt=ids, **{port.any_name.replace("/", "_"): array for port, array in results.items()})
    print(compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())


if __name__ == "__main__":
    main(*sys.argv[1:])
