"""Receipts and state on disk. docs/operate.md describes both formats."""
