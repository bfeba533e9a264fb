"""Distances between hosts, and what can be asked of them.

`messages` is light enough for an agent. Every other module here loads numpy.
"""
