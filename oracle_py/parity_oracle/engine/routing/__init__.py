"""Discrete choices, such as a router's among experts, where rounding can flip a near-tie."""
