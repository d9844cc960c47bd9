"""Every decision, as pure code that is handed readings and the time."""
