"""Puts the device's tensors beside the reference's. The core says whether they are near enough."""
