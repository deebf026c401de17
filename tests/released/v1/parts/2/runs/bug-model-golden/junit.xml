<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="parity" tests="18" failures="2" errors="0" skipped="1">
  <testsuite name="custom" tests="18" failures="2" errors="0" skipped="1">
    <testcase classname="custom" name="input_ids"></testcase>
    <testcase classname="custom" name="position_ids"></testcase>
    <testcase classname="custom" name="embeddings"></testcase>
    <testcase classname="custom" name="text.layer.0"></testcase>
    <testcase classname="custom" name="kv.0.key"></testcase>
    <testcase classname="custom" name="kv.0.value"></testcase>
    <testcase classname="custom" name="text.layer.1"></testcase>
    <testcase classname="custom" name="kv.1.key"></testcase>
    <testcase classname="custom" name="kv.1.value"></testcase>
    <testcase classname="custom" name="logits"><failure message="logits is 6.2e6x its noise floor.">  case              custom
  first bad         flat index 0 at [0, 0]: actual -0.2803459, reference -0.6031723
  largest error     3.2047849
  mismatches        512 of 512
  kind              a wrong function
</failure></testcase>
    <testcase classname="custom" name="decode.0.layer.0"></testcase>
    <testcase classname="custom" name="decode.0.kv.0.key"></testcase>
    <testcase classname="custom" name="decode.0.kv.0.value"></testcase>
    <testcase classname="custom" name="decode.0.layer.1"></testcase>
    <testcase classname="custom" name="decode.0.kv.1.key"></testcase>
    <testcase classname="custom" name="decode.0.kv.1.value"></testcase>
    <testcase classname="custom" name="decode.0.logits"><failure message="decode.0.logits is 6.3e6x its noise floor.">  case              custom
  first bad         flat index 0 at [0, 0]: actual -0.5393669, reference -0.16803393
  largest error     3.418536
  mismatches        512 of 512
</failure></testcase>
    <testcase classname="custom" name="tokens"><skipped message="it depends on logits that did not pass"/></testcase>
  </testsuite>
</testsuites>
