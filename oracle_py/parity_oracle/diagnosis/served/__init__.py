"""Tests a server's logprobs for likely faults, and looks for the cause of a breach."""
