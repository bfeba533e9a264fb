"""The scheduler: the only writer of job and node state. Start reading at `core.py`.

From the top down: `shell` does the I/O, `api` handles requests, `placement` chooses nodes,
`lifecycle` decides what happens to jobs and nodes, and `state` holds what the log says.
"""
