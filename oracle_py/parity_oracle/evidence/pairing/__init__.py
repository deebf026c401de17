"""Finds by value which of the model's tensors each of a dump's is. The result is a map, and the judge does the rest."""
