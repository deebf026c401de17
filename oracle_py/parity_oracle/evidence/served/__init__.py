"""Reads a server's replies, and measures their logprobs."""
