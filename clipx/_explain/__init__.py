"""Replaying a bad step to find the operation, the layer and the examples behind it."""
