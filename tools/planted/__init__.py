"""Faults that are not in parity's catalogue, planted in the sweep's architectures to score it out of sample."""
