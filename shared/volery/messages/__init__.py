"""The pydantic models that travel on the bus, and the subjects that they travel on.

Start with `verbs`, the table of requests. `spec` is what users submit, `status` is what they get
back, and `protocol` is what agents and services exchange. Field names are on the wire and must not
change. The docstrings become docs/bus-reference.md, so write them for users.
"""
