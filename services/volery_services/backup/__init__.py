"""Saves a whole cluster to one file, and restores it. Only the command line imports this."""
