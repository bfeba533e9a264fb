"""Watches the cluster with the services' credential: figures, history, alerts and metrics."""
