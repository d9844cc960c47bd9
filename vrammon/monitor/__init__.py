"""Turns the world into events for the policy, and its actions into I/O. It decides nothing."""
