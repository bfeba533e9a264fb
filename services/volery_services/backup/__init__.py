"""Saves a whole cluster to one file, and restores it. Only the command line imports this.

Start at `saving` and `restoring`. `archive` is the file format, and `checking` validates a file.
"""
