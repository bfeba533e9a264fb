"""Holds the round-trip times between hosts, and answers questions about them. It loads numpy.

Start with `snapshot`, the public `Topology`. `measurements` holds the probed pairs, `table`
estimates the rest, `selection` chooses hosts for a task, and `clustering` finds racks and sites.
"""
