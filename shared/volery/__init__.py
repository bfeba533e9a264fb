"""Volery: a cluster job scheduler that measures its network and survives its faults."""
