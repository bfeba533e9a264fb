"""The commands that set up, run, check and back up a cluster, and manage its users and nodes."""
