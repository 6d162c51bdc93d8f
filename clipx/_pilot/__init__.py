"""The pilot: it observes a step, asks its policy, and has its mechanism carry the answer out."""
