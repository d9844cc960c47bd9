"""Events and state on disk. docs/operate.md describes the formats."""
