"""Runs Python calls on the cluster, for `Client.map` and `Executor`.

Start with `jobs`, which submits batches of pickled calls, and `runner`, which makes them in a task.
`formats` defines the files between the two. Only the submitter and its own tasks unpickle anything.
"""
