"""Finds the servers that run here and are not configured, and writes their entries. `setup` and `doctor` share it."""
