"""The dashboard: `web` serves the page, and `monitor` keeps the figures, metrics and alerts.

`service` starts both.
"""
