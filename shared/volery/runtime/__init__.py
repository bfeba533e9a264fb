"""The I/O that every service needs around its pure core.

`requests` serves the bus, with `request_gate` and `fairness` in front of it. `leadership` runs the
pure `election` on JetStream `streams`. `service_health` feeds the probes of `health_server`.
"""
