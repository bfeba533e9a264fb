"""Turns messages into calls on the core, without any I/O. Read `leader.py`, then `handlers.py`."""
