"""The scheduler: the only writer of job and node state."""
