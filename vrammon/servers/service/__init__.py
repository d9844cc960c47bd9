"""A systemd unit, a container or a command that frees its memory only by stopping."""
