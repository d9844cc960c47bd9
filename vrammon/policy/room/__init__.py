"""Decides how much memory can be granted, which models give way, and who is served first."""
