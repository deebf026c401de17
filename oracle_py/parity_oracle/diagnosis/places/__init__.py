"""Fits where inside a failing stage its error arises. `docs/diagnosis.md` has the method."""
