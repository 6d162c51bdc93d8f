"""Judges a run from scalars alone."""
