"""Connects to NATS. Start with `bus`; `connection` adds retries, and `home` reads credentials."""
