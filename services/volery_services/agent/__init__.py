"""The agent: offers a node to the cluster and runs the ranks that it is given."""
