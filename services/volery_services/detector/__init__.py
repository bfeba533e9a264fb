"""The failure detector: answers heartbeats and tells the scheduler who has fallen silent."""
