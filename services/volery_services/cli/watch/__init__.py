"""The commands that show jobs, nodes, events, usage and the network, and that drain nodes."""
