#!/bin/sh
# Runs the failing stage with IREE's own tools. Rows 0 to 0 of actual.output.bin, a raw array,
# are what expected.safetensors should match; the other rows are padding.
set -e
cd "$(dirname "$0")"
iree-compile stage.mlir -o stage.vmfb --iree-input-type=stablehlo --iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu --iree-llvmcpu-target-cpu=host --iree-global-opt-data-tiling --iree-llvmcpu-matmul-tile-bytes=4194304
iree-run-module --module=stage.vmfb --device=local-task --function=main \
  --input=64x64xf32=@arguments/hidden.bin \
  --input=1xi32=@arguments/picks.bin \
  --input=64xbf16=@arguments/model.norm.weight.bin \
  --input=64x64x8x1xbf16=@arguments/model.embed_tokens.weight.bin \
  --output=@actual.output.bin
