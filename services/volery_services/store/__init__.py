"""The store keeps output and files in JetStream for users and agents, who have no rights there.

Start at `service`. Files are blobs: `handlers` answers requests, `blob_store` writes the streams,
and `catalogue` and `eviction` decide what stays. `output` keeps output, and `pager` reads it.
`intake` keeps enqueued jobs until a scheduler takes them.
"""
