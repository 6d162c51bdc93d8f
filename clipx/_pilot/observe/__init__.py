"""Turns a step, or a look at the weights, into the scalars that the policy reads."""
