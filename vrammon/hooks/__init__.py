"""Runs the user's callbacks: commands, webhooks and Python functions."""
