"""The oracle: transformers' own processors and modules, paused at each stage.

It is embedded in the parity binary. `bridge` is all that Rust calls.
"""
