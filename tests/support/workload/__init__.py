"""A seeded random workload against the running daemon.

The lifelike servers of the simulated world run here in real time, behind HTTP, on a simulated machine whose files the
daemon reads. The same referee judges it.
"""
