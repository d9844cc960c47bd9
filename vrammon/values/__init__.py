"""Frozen records that the other parts pass around."""
