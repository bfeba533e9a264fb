"""The failure detector answers heartbeats, and tells the scheduler how long nodes have been silent.

`core` decides which nodes are late, and `service` connects it to the bus.
"""
