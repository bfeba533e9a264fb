"""Runs services: `serving` in this process, and `local` as a cluster of child processes.

Both start and stop their parts through `supervisor`. `settings` is what configures them.
"""
