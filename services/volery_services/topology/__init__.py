"""The topology service: turns RTT samples into distances and clusters."""
