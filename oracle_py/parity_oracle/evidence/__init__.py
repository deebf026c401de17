"""Measurements for the contract to judge: numbers, and never verdicts."""
