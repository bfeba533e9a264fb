"""Watches the cluster with the services' credential, and keeps its history, alerts and metrics.

Start at `service`. Each second, `sources` gives an observation, `checks` finds what is wrong in it,
and `alerting` decides when to raise and clear alerts.
"""
