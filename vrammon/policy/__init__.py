"""Every decision, as pure code that is handed the time. `door.Policy` is the only way in."""
