"""Takes what was seen, ordered or configured into the state."""
