"""The oracle: a reference model's own processors and modules, paused at each stage.

It is embedded in the parity binary. Rust's calls begin at `rpc.root`. docs/architecture.md has its layers.
"""
