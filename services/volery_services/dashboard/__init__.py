"""The dashboard: a web page, metrics and alerts."""
