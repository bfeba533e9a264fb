"""Inspects and manages this machine: capacity, GPUs, ports, disk and network probes (`probe`)."""
