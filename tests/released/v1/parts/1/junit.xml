<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="parity" tests="3" failures="0" errors="0" skipped="0">
  <testsuite name="mine-model-f32-renamed.npz/trace" tests="2" failures="0" errors="0" skipped="0">
    <testcase classname="mine-model-f32-renamed.npz/trace" name="model.layers.0"></testcase>
    <testcase classname="mine-model-f32-renamed.npz/trace" name="model.layers.1"></testcase>
  </testsuite>
  <testsuite name="mine-model-f32-renamed.npz" tests="1" failures="0" errors="0" skipped="0">
    <testcase classname="mine-model-f32-renamed.npz" name="gate"></testcase>
  </testsuite>
</testsuites>
