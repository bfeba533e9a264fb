"""The topology service turns the agents' round-trip samples into distances and clusters.

Start at `core.recompute`: `survey` merges the reports in the `roster`, `naming` names the clusters,
and `planning` chooses the next probes. `service` connects that to the bus.
"""
