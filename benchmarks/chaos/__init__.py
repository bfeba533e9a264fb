"""Runs jobs on a real three-server cluster through random faults, and checks the promises."""
