"""A made-up machine, for the demo and the tests."""
