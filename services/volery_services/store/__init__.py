"""The store keeps output and files for users and agents, who have no rights in JetStream.

Start at `service`. Files are blobs: `transfers` and `handlers` answer requests, and `blob_store`
writes their `records` to a stream and their chunks to the `chunk_store`, which may use a `bucket`.
`loading` reads the `catalogue` with the help of an `index`, and `retention` and `eviction` decide
what stays. `output` keeps output, and `pager` reads it. `intake` keeps enqueued jobs until a
scheduler takes them.
"""
