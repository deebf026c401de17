<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="parity" tests="2" failures="0" errors="0" skipped="0">
  <testsuite name="trace" tests="2" failures="0" errors="0" skipped="0">
    <testcase classname="trace" name="model.layers.0"></testcase>
    <testcase classname="trace" name="model.layers.1"></testcase>
  </testsuite>
</testsuites>
