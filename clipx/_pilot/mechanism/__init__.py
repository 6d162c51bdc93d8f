"""Carries a decision out. It knows about buffers and XLA, and holds no threshold."""
