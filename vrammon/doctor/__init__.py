"""Findings about the set-up, each with its remedy."""
