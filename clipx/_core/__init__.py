"""Numerics with no state: scopes, norms, rescaling and the gate that skips a step."""
