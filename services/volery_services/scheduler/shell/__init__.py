"""The scheduler's I/O: the bus, the log on JetStream and the clock. Start at `service.py`."""
