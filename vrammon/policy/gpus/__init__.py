"""What the counters say of one GPU: its pressure, its level and its baseline."""
