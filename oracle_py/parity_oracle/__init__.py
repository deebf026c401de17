"""The oracle: transformers' own processors and modules, paused at each stage.

It is embedded in the parity binary. Rust's calls begin at `bridge`.
"""
