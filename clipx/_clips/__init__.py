"""Transformations that bound a gradient."""
