"""Stages, plans and the typed messages that Rust and the oracle exchange."""
