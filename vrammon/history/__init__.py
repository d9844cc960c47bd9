"""Events and state on disk. docs/reference/operate.md describes the formats."""
