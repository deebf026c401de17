<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="parity" tests="11" failures="1" errors="0" skipped="1">
  <testsuite name="custom" tests="11" failures="1" errors="0" skipped="1">
    <testcase classname="custom" name="input_ids"></testcase>
    <testcase classname="custom" name="position_ids"></testcase>
    <testcase classname="custom" name="embeddings"></testcase>
    <testcase classname="custom" name="text.layer.0"></testcase>
    <testcase classname="custom" name="kv.0.key"></testcase>
    <testcase classname="custom" name="kv.0.value"></testcase>
    <testcase classname="custom" name="text.layer.1"></testcase>
    <testcase classname="custom" name="kv.1.key"></testcase>
    <testcase classname="custom" name="kv.1.value"></testcase>
    <testcase classname="custom" name="logits"><failure message="logits is 6.2e6x its noise floor. Cause (confirmed): the head is the embedding; the checkpoint has a head of its own.">  case              custom
  first bad         flat index 0 at [0, 0]: actual -0.28034562, reference -0.6031722
  largest error     3.2047853
  mismatches        512 of 512
  kind              a wrong function
</failure></testcase>
    <testcase classname="custom" name="tokens"><skipped message="the run stopped at logits"/></testcase>
  </testsuite>
</testsuites>
