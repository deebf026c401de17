"""Servers to judge from outside: a stand-in for each dialect, and the real llama-server."""
