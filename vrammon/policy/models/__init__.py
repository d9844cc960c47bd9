"""Follows each model through its loads and evictions."""
