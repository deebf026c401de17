"""StableHLO modules that JAX itself exports, and the sweep that judges them and the built-in graphs."""
