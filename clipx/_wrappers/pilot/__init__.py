"""`check_health`, `rewind` and `autopilot`, and the parts that they are made of."""
