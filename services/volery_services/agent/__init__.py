"""The agent offers a node to the cluster and runs the ranks that the scheduler assigns to it.

Start at `core.agent`, which decides what runs, and `service`, which connects it to the bus.
`runner` takes one rank from preparation to stored results, and a `keeper` is that rank's parent.
"""
