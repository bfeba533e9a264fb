"""Turns an assignment into a launch spec: command, variables, limits. Start at `launch_specs`."""
