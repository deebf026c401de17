"""Hunts ports with planted faults, and honest ones."""
