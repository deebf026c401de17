"""One file for each source of hypotheses. `sources.py` lists them in the order that they are tried."""
