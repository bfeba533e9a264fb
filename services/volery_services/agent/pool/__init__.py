"""Starts, reuses and cleans up after keeper processes. Start at `keeper_pool`."""
