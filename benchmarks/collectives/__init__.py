"""Compares `volery.group` with MPI, and measures its routing across two racks."""
