"""The rules for jobs, attempts, nodes and users. They act only by recording facts in the ledger.

Start at `admission.py` for a new job, and at `outcomes.py` for when a task is requeued.
`attempts.py` also quarantines nodes, and `membership.py` has the other rules for nodes.
"""
