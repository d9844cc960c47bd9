"""The control socket: one JSON line asks, and JSON lines answer. It is private to vrammon."""
