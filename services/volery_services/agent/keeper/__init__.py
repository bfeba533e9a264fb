"""The keeper: a small process that is the parent of one rank and outlives the agent.

It imports little more than C modules, because each running rank pays for its start and memory.
"""
