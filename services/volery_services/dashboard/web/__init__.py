"""Serves the page in `static`, and relays its requests to the bus as the user who is logged in.

Start at `gateway`, which has the page's routes, and `api` the one for programs. `server` runs them,
and `sessions` tracks the logins.
"""
