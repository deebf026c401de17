<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="parity" tests="19" failures="0" errors="0" skipped="3">
  <testsuite name="bug-model-golden/custom" tests="18" failures="0" errors="0" skipped="3">
    <testcase classname="bug-model-golden/custom" name="input_ids"></testcase>
    <testcase classname="bug-model-golden/custom" name="position_ids"></testcase>
    <testcase classname="bug-model-golden/custom" name="embeddings"></testcase>
    <testcase classname="bug-model-golden/custom" name="text.layer.0"></testcase>
    <testcase classname="bug-model-golden/custom" name="kv.0.key"></testcase>
    <testcase classname="bug-model-golden/custom" name="kv.0.value"></testcase>
    <testcase classname="bug-model-golden/custom" name="text.layer.1"></testcase>
    <testcase classname="bug-model-golden/custom" name="kv.1.key"></testcase>
    <testcase classname="bug-model-golden/custom" name="kv.1.value"></testcase>
    <testcase classname="bug-model-golden/custom" name="logits"><skipped message="a known breach: logits is 6.2e6x its noise floor."/></testcase>
    <testcase classname="bug-model-golden/custom" name="decode.0.layer.0"></testcase>
    <testcase classname="bug-model-golden/custom" name="decode.0.kv.0.key"></testcase>
    <testcase classname="bug-model-golden/custom" name="decode.0.kv.0.value"></testcase>
    <testcase classname="bug-model-golden/custom" name="decode.0.layer.1"></testcase>
    <testcase classname="bug-model-golden/custom" name="decode.0.kv.1.key"></testcase>
    <testcase classname="bug-model-golden/custom" name="decode.0.kv.1.value"></testcase>
    <testcase classname="bug-model-golden/custom" name="decode.0.logits"><skipped message="a known breach: decode.0.logits is 6.3e6x its noise floor."/></testcase>
    <testcase classname="bug-model-golden/custom" name="tokens"><skipped message="it depends on logits that did not pass"/></testcase>
  </testsuite>
  <testsuite name="bug-model-golden" tests="1" failures="0" errors="0" skipped="0">
    <testcase classname="bug-model-golden" name="gate"></testcase>
  </testsuite>
</testsuites>
