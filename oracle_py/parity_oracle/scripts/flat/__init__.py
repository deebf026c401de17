"""A serving engine's trace, whose steps hold rows of several requests."""
