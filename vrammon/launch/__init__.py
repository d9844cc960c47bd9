"""Counts and picks devices, and starts a command on them."""
