"""The first run: finds the servers, writes the configuration, and starts the daemon."""
