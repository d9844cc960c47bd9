"""Reads GPUs, the host and its processes under a root. What cannot be read is unknown."""
