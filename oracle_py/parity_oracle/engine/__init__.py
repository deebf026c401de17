"""Runs any torch model in several precisions, paused at its taps. It knows torch, and not transformers."""
