"""Wheels that need no compiler: one for each system, for every Python from 3.11 on."""
