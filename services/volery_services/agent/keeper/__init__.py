"""The keeper is a small process that is the parent of one rank and survives an agent restart.

Start at `core` (its decisions) and `main` (its I/O). It imports little more than C modules, because
every running rank pays for its start-up time and memory.
"""
