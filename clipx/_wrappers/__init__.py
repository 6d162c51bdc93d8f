"""Transformations that watch a gradient, or decide whether an optimizer gets it."""
